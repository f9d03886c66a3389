"""The child process that `collective` starts. It verifies and times an all-reduce, and prints the results as JSON.

A backend reads its variables once per process and cannot be cancelled, so each run gets a process of its own. On
Linux that is a fork, so that torch is imported only once. This script imports nothing from netpick.
"""

import functools
import json
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

type RunResult = dict[str, Any]  # the fields of collective.WorkerResult

RESULT_PREFIX = "netpick result: "  # a sitecustomize module may print lines too
_PARENT_POLL_INTERVAL_S = 0.1
_VERIFIED_ELEMENT_COUNT = 1 << 16  # enough for many full-size frames
_FLOAT32_BYTES = 4
_SMALL_BYTES = 4 << 10
_SMALL_PASS_S = 0.05
_MAX_SMALL_COUNT = 100
_MIN_LARGE_BYTES = 16 << 10
# NCCL needs hundreds of MiB to saturate a link of 200 Gbit/s. Gloo is CPU-limited far below that.
_MAX_LARGE_BYTES = {"nccl": 256 << 20, "gloo": 64 << 20}
_MIN_LARGE_PASS_S = 0.25
_MAX_LARGE_PASS_S = 0.5
_PASS_TO_LATENCY_RATIO = 10
_MAX_GROWTH_FACTOR = 16
_MAX_PASS_COUNT = 10
_NCCL_OPERATION_COUNT = 8
_GLOO_THREADS_PER_INTERFACE = 2
# The run with the job's own variables may take this margin, plus twice the first run's time, to return its first sum.
_SETUP_MARGIN_S = 3.0


class WorkerConfig(NamedTuple):
    """The fields of `collective.AllReduceRequest`, and the timeout of each stage of a run."""

    variables: dict[str, str]
    backend: str
    rank: int
    world_size: int
    store_host: str
    store_port: int
    key_prefix: str
    is_timed: bool
    is_compared: bool
    timeout_s: float


def exit_with_parent(parent_pid: int) -> None:
    """Exit this process as soon as `parent_pid` has exited.

    A killed parent cannot terminate its child, which would otherwise hold a GPU and its ports for a minute.
    """
    try:
        if sys.platform == "win32":  # there, getppid() does not change when the parent exits
            import psutil

            psutil.Process(parent_pid).wait()
        else:
            while os.getppid() == parent_pid:
                time.sleep(_PARENT_POLL_INTERVAL_S)
    finally:
        os._exit(1)


def measure_large_message(time_pass: Callable[[int], float], pass_s: float, max_bytes: int) -> tuple[int, float]:
    """Increase the message size until a pass takes about `pass_s`, or up to `max_bytes`. Return (bytes, seconds).

    `time_pass(size_bytes)` must return the same seconds on every rank. The result is the faster of two consecutive
    passes, so that one retransmission timeout neither ends the search nor becomes the result.
    """
    size_bytes = _MIN_LARGE_BYTES
    passes: list[tuple[int, float]] = []
    long_pass_count = 0
    while long_pass_count < 2 and len(passes) < _MAX_PASS_COUNT:
        elapsed_s = time_pass(size_bytes)
        passes.append((size_bytes, elapsed_s))
        is_long = elapsed_s >= 0.6 * pass_s or size_bytes == max_bytes
        long_pass_count = long_pass_count + 1 if is_long else 0
        growth_factor = min(max(pass_s / elapsed_s, 1), _MAX_GROWTH_FACTOR)
        size_bytes = min(int(size_bytes * growth_factor) // _SMALL_BYTES * _SMALL_BYTES, max_bytes)
    return max(passes[-2:], key=lambda result: result[0] / result[1])


def time_all_reduces(device: str, size_bytes: int, count: int, is_async: bool) -> float:
    """Return the seconds that the slowest rank takes for `count` all-reduces of `size_bytes` on `device`."""
    import torch
    import torch.distributed as dist

    tensor = torch.zeros(size_bytes // _FLOAT32_BYTES, device=device)  # zeros stay zeros, so operations can share it
    elapsed_s = torch.zeros(1, device=device)
    dist.all_reduce(elapsed_s)  # a barrier
    elapsed_s.item()  # waits for the GPU
    start_time = time.perf_counter()
    for work in [dist.all_reduce(tensor, async_op=is_async) for _ in range(count)]:
        if work:
            work.wait()
    tensor[0].item()
    elapsed_s.fill_(time.perf_counter() - start_time)
    dist.all_reduce(elapsed_s, dist.ReduceOp.MAX)
    return float(elapsed_s.item())


def measure_samples(backend: str, device: str) -> list[tuple[int, float]]:
    """Return (bytes, seconds per all-reduce) for a small and a large message."""
    time_small = functools.partial(time_all_reduces, device, _SMALL_BYTES, is_async=False)
    latency_s = time_small(1)
    if small_count := min(int(_SMALL_PASS_S / latency_s), _MAX_SMALL_COUNT):
        latency_s = time_small(small_count) / small_count
    else:  # the first may include a connection's setup
        latency_s = min(latency_s, time_small(1))

    # nccl-tests and DDP queue several operations. Gloo runs each on one thread, and so on one interface of its list.
    interface_count = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
    count = _NCCL_OPERATION_COUNT if backend == "nccl" else _GLOO_THREADS_PER_INTERFACE * interface_count
    pass_s = min(max(_PASS_TO_LATENCY_RATIO * latency_s, _MIN_LARGE_PASS_S), _MAX_LARGE_PASS_S)
    time_large = functools.partial(time_all_reduces, device, count=count, is_async=True)
    size_bytes, elapsed_s = measure_large_message(time_large, pass_s, _MAX_LARGE_BYTES[backend])
    return [(_SMALL_BYTES, latency_s), (size_bytes, elapsed_s / count)]


def connect_to_store(config: WorkerConfig, namespace: str) -> Any:
    """Return a client of the rendezvous store whose keys are in `namespace`, or for a single node a local store."""
    import torch
    import torch.distributed as dist

    timeout = timedelta(seconds=2 * config.timeout_s)
    # Before 2.16, torch for Windows lacks libuv, and even a client raises unless it passes use_libuv=False.
    store_options = {"use_libuv": False} if sys.platform == "win32" and torch.__version__ < (2, 16) else {}
    if config.world_size > 1:
        store = dist.TCPStore(config.store_host, config.store_port, None, False, timeout, **store_options)
    elif sys.platform == "win32":  # torch for Windows has no HashStore
        store = dist.TCPStore("127.0.0.1", 0, 1, True, timeout, **store_options)
    else:
        store = dist.HashStore()
    return dist.PrefixStore(f"{config.key_prefix}/{namespace}", store)


def run_all_reduce(
    config: WorkerConfig, name: str, variables: Mapping[str, str], pipe: Connection, parent_pid: int
) -> None:
    """In the process of the run `name`, send None to `pipe` when all ranks have started, and when the sum is verified.

    The last message is the RunResult. `variables` are added to the environment.
    """
    threading.Thread(target=exit_with_parent, args=(parent_pid,), daemon=True).start()
    os.environ.update(variables)
    try:
        import torch
        import torch.distributed as dist

        # The time to start a process differs between nodes, and should not count against the backend's timeout.
        store = connect_to_store(config, name)
        store.set(f"loaded/{config.rank}", "")
        store.wait([f"loaded/{peer_rank}" for peer_rank in range(config.world_size)])
        pipe.send(None)

        timeout = timedelta(seconds=config.timeout_s)
        dist.init_process_group(
            config.backend, store=store, rank=config.rank, world_size=config.world_size, timeout=timeout
        )
        device = "cuda" if config.backend == "nccl" else "cpu"
        tensor = torch.full((_VERIFIED_ELEMENT_COUNT,), config.rank + 1, dtype=torch.int32, device=device)
        dist.all_reduce(tensor)
        expected_sum = config.world_size * (config.world_size + 1) // 2
        if not bool((tensor == expected_sum).all()):
            raise ArithmeticError(f"the all-reduce returned a wrong sum: expected {expected_sum} in every element")
        pipe.send(None)

        samples = measure_samples(config.backend, device) if config.is_timed else []
        # A rank that exits first would reset connections that the others still read from.
        store.set(f"done/{config.rank}", "")
        store.wait([f"done/{peer_rank}" for peer_rank in range(config.world_size)], timeout)
        pipe.send({"samples": samples})
    except Exception as error:
        pipe.send({"error": format_error(error)})
    os._exit(0)  # torch's own shutdown takes longer than the all-reduce, and can hang


def format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def supervise_run(
    config: WorkerConfig, name: str, variables: Mapping[str, str], setup_timeout_s: float
) -> tuple[RunResult, float]:
    """Call `run_all_reduce` in a new process. Return its result, and the seconds that it took to verify the sum.

    The process is killed if that takes more than `setup_timeout_s`.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=run_all_reduce, args=(config, name, variables, writer, os.getpid()))
    process.start()
    writer.close()
    stage_durations_s = []
    try:
        for timeout_s in (3 * config.timeout_s, setup_timeout_s, config.timeout_s):
            start_time = time.monotonic()
            if not reader.poll(timeout_s):
                return {"error": f"the all-reduce timed out after {timeout_s:.0f} s", "is_timeout": True}, 0.0
            result = reader.recv()
            stage_durations_s.append(time.monotonic() - start_time)
            if result:
                break
        return result, 0.0 if "error" in result else stage_durations_s[1]
    except (EOFError, BrokenPipeError):
        process.join()
        return {"error": f"the worker process exited with code {process.exitcode}"}, 0.0
    finally:
        process.kill()
        process.join()  # which frees the GPU's memory for the next run


def main() -> None:
    """Import torch, read a WorkerConfig from stdin, and run with netpick's variables and then without them.

    Prints a RunResult as a line of JSON after the import, and after each run.
    """
    threading.Thread(target=exit_with_parent, args=(int(sys.argv[1]),), daemon=True).start()
    # A backend may write to stdout, as NCCL does with NCCL_DEBUG, so the results get their own descriptor.
    results_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def print_result(result: RunResult) -> None:
        print(f"\n{RESULT_PREFIX}{json.dumps(result)}", file=results_file, flush=True)

    try:
        import torch.distributed  # noqa: F401  (takes seconds, during which exit_with_parent() must be running)

        print_result({})
        config = WorkerConfig(**json.loads(sys.stdin.readline()))
        # The setup includes CUDA's initialisation. The backend's own timeout has the better message, so it is shorter.
        result, setup_s = supervise_run(config, "netpick", config.variables, 2 * config.timeout_s)
        print_result(result)
        if config.is_compared and "error" not in result:
            result, _ = supervise_run(config, "own", {}, min(_SETUP_MARGIN_S + 2 * setup_s, 2 * config.timeout_s))
            print_result(result)
    except Exception as error:
        print_result({"error": format_error(error), "is_import_error": isinstance(error, ImportError)})
    os._exit(0)


if __name__ == "__main__":
    main()
