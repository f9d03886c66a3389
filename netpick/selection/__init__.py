"""Network selection: probe results in, edits or a diagnosis out. Nothing here does or imports I/O.

`decider.Decider` is the entry point. For each backend, it runs these stages in order:

    candidates          which interfaces form a network, and which of them the presets allow
    search              which of those networks connect all nodes
    ranking             which plan is fastest
    baseline            whether that plan beats what the job would use without netpick
    streams             how many TCP streams fill the plan
    throughput_checks   whether a faster network was excluded, and whether `min_gbit` is met
    edits               which variables must change on each node

The step protocol
-----------------
A function that returns `ProbeSteps[T]` is a step: a generator that reads the probe results, yields a request wherever
they lack data, and returns a `T`. Nothing is ever sent into it, and the results do not change while it runs. It is
driven in one of two ways:

- In a live run, `Decider.get_next_request` takes the first request and discards the generator. The leader executes the
  request, appends the outcome to the results, and starts the step again from the top. Here `yield` means "stop", and
  the code after it runs only in a pass that no longer reaches that `yield`.
- In a replay, `Decider.make_decision` resumes the generator after every request, without executing any. Here `yield`
  means "continue without that data". Complete results yield nothing, so a saved survey gives the decision that the
  job got. Incomplete results, such as those of an older release, give a best-effort decision.

Each `yield` must therefore be guarded by a condition that executing its request eventually makes false, and the code
after it must tolerate the missing data.
"""

# No imports: every rank loads `netpick.selection.rdma.rules`, and only the leader needs the rest.
