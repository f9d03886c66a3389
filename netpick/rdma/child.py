"""The process that loads libibverbs, so that a crash or hang in a driver cannot affect the job.

    python -S child.py CONTROL_SOCKET_FD IBVERBS_SITE_DIRECTORY

For each socket that it receives on the control socket, it forks a worker that serves requests there. Threads would run
one after another, because connecting to an unresponsive peer holds the GIL for a second. To start quickly, this script
imports nothing from netpick.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import sys

_MAX_MESSAGE_BYTES = 4096
_MAX_ERROR_LENGTH = 200


def serve_requests(sock: socket.socket) -> None:
    """In a worker, call one `QueuePair` method for each request on `sock`, until the socket is closed."""
    queue_pair = None
    while request := sock.recv(_MAX_MESSAGE_BYTES):
        method, argument, timeout_s = json.loads(request)
        try:
            queue_pair = queue_pair or importlib.import_module("queue_pair").QueuePair()
            result = getattr(queue_pair, method)(argument, timeout_s)
        except Exception as error:
            result = {"outcome": "not-checked", "detail": str(error)[:_MAX_ERROR_LENGTH] or type(error).__name__}
        sock.send(json.dumps(result).encode())


def main(control_socket: socket.socket) -> None:
    """Fork a worker for each socket received on `control_socket`, and terminate them all when it is closed."""
    with contextlib.suppress(ImportError, OSError):  # each worker then gets the same error, and reports it
        importlib.import_module("queue_pair")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
    while descriptors := socket.recv_fds(control_socket, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as sock:
            if os.fork() == 0:
                serve_requests(sock)
                os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # with SIGCHLD ignored, this blocks until the last worker has exited


if __name__ == "__main__":
    sys.path += [os.path.dirname(__file__), sys.argv[2]]
    main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
