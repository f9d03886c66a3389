"""`netpick doctor`: observes a running job, runs a job's probes, and checks the ring, DNS, loss and an all-reduce.

`runner` runs the checks, `reporting` builds the `DoctorReport` from their results, and `rendering` formats it.
A training job never imports this package.
"""
