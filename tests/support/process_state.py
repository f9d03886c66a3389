"""Snapshots of all the process state that a library might change by accident.

Run as a script, it prints the changes made by a program that imports torch only after `configure()`.
"""

import contextlib
import ctypes
import decimal
import faulthandler
import gc
import hashlib
import json
import locale
import logging
import multiprocessing
import os
import pickle
import random
import resource
import signal
import socket
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import numpy

_PROC_STATUS_FIELDS = ("Umask", "SigBlk", "SigIgn", "Cpus_allowed", "NoNewPrivs", "Name")
_THREAD_SIGNALS = 0b11 << 31  # 32 and 33, which glibc reserves when the first thread starts


def create_first_store():
    """Create a TCPStore. The first one opens a pipe that libuv never closes, with or without netpick."""
    from torch.distributed import TCPStore

    TCPStore("127.0.0.1", 0, 1, is_master=True)


def set_non_default_state(directory):
    """Change many settings, so that a reset to the default is detected too. `directory` becomes the cwd and HOME."""
    random.seed(7)
    numpy.random.seed(7)
    gc.set_threshold(1234, 11, 12)
    socket.setdefaulttimeout(77)
    sys.setswitchinterval(0.004)
    os.umask(0o027)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM, signal.SIGCHLD):
        signal.signal(signal_number, _ignore_signal)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.setitimer(signal.ITIMER_REAL, 1000, 1000)
    warnings.simplefilter("always", ResourceWarning)
    os.chdir(directory)
    os.environ.update(HOME=str(directory), TMPDIR=str(directory))
    tempfile.tempdir = str(directory)


def take_snapshot():
    """Return a string for each item of state. The strings are equal in two processes that are in the same state."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    limits = sorted(name for name in dir(resource) if name.startswith("RLIMIT_"))
    state = {
        "random": _compute_digest(random.getstate()),
        "numpy's generator": _compute_digest(numpy.random.get_state()),
        "signal handlers": [
            _get_name(signal.getsignal(signal_number)) for signal_number in sorted(signal.valid_signals())
        ],
        "caught signals": int(status["SigCgt"], 16) & ~_THREAD_SIGNALS,
        "timer": signal.getitimer(signal.ITIMER_REAL)[1],
        "faulthandler": faulthandler.is_enabled(),
        "warnings": (warnings.filters, _get_name(warnings.showwarning)),
        "logging": (
            _list_configured_loggers(),
            logging.root.manager.disable,
            _get_name(logging.getLoggerClass()),
            logging.lastResort,
        ),
        "limits": [resource.getrlimit(getattr(resource, name)) for name in limits],
        "priority": (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_debug(), gc.get_freeze_count() > 0, len(gc.callbacks)),
        "working directory": (os.getcwd(), sorted(os.listdir())),
        "socket timeout": socket.getdefaulttimeout(),
        "threads": (sorted(thread.name for thread in threading.enumerate()), _list_native_threads()),
        "thread stack": threading.stack_size(),
        "children": [path.read_text().split() for path in Path("/proc/self/task").glob(f"{os.getpid()}/children")],
        "start method": multiprocessing.get_start_method(allow_none=True),
        "open files": _list_open_files(),
        "streams": [
            (_get_name(stream), getattr(stream, "errors", None)) for stream in (sys.stdin, sys.stdout, sys.stderr)
        ],
        "interpreter": (sys.getswitchinterval(), sys.getrecursionlimit(), sys.path, sys.argv[1:2]),
        "hooks": [
            _get_name(hook) for hook in (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.gettrace())
        ],
        "locale": (locale.setlocale(locale.LC_ALL), decimal.getcontext()),
        **{name: status.get(name) for name in _PROC_STATUS_FIELDS},
        **{f"${name}": value for name, value in _read_c_environment().items()},
    }
    if torch := sys.modules.get("torch"):
        state["torch"] = (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype())
        state["torch's generator"] = _compute_digest(torch.get_rng_state().tolist())
        state["started"] = (torch.cuda.is_initialized(), torch.distributed.is_initialized())
    return {name: repr(value) for name, value in state.items()}


def diff_snapshots(before, after):
    """Return the value in `after` of each item that differs from `before`."""
    return {name: after.get(name) for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def _ignore_signal(signal_number, frame):
    pass


def _compute_digest(value):
    return hashlib.sha256(pickle.dumps(value)).hexdigest()[:16]


def _get_name(value):
    return getattr(value, "__qualname__", None) or getattr(value, "name", None) or type(value).__qualname__


def _list_configured_loggers():
    """Return the settings of the loggers that have any. A logger that was only created does not count."""
    named_loggers = [
        logger for logger in logging.root.manager.loggerDict.values() if isinstance(logger, logging.Logger)
    ]
    settings = {}
    for logger in (logging.root, *named_loggers):
        if logger.handlers or logger.level or logger.filters or logger.disabled or not logger.propagate:
            settings[logger.name] = (
                logger.level,
                logger.propagate,
                logger.disabled,
                list(map(_get_name, logger.handlers)),
            )
    return sorted(settings.items())


def _list_native_threads():
    """Return the names of the live threads. A joined thread stays in /proc for a moment, but without a VmSize."""
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if "VmSize" in (task / "status").read_text():
                names.append((task / "comm").read_text())
    return sorted(names)


def _list_open_files():
    """Return the target, blocking mode and inheritability of each file descriptor."""
    files = []
    for descriptor in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):  # the descriptor of the listing itself is already closed
            kind = os.readlink(f"/proc/self/fd/{descriptor}").partition(":[")[0]
            files.append((kind, os.get_blocking(descriptor), os.get_inheritable(descriptor)))
    return files


def _read_c_environment():
    """Return the C library's `environ`, which child processes and the backends see. `os.environ` can differ."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    environ = {}
    while entry := entries[len(environ)]:
        name, _, value = os.fsdecode(entry).partition("=")
        environ[name] = value
    return environ


def main(directory, mode):
    set_non_default_state(directory)
    before, variable_names = take_snapshot(), []
    if mode == "configure":
        import netpick

        variable_names = [*netpick.configure(backend="gloo").variables, "NETPICK_CHOICE"]
    import torch

    create_first_store()
    torch.manual_seed(7)  # its first seed differs from process to process
    print(json.dumps([diff_snapshots(before, take_snapshot()), variable_names]))


if __name__ == "__main__":
    main(*sys.argv[1:])
