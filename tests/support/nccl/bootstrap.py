"""Queries which interface NCCL's bootstrap listens on. That needs neither a GPU nor a second rank.

Run as a script with a library's path, this file reads one environment per line from stdin, and writes each result as
a line of JSON.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile


class Bootstrap:
    """A child process that has loaded the library at `path`, on the caller's host. It exits with the caller."""

    def __init__(self, path):
        command = [sys.executable, "-I", "-S", __file__, path]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env={})
        self.version = self.process.stdout.readline().strip()

    def get_listen_endpoint(self, environ):
        """Return the bootstrap's (interface, address) under `environ`, or None if NCCL fails.

        Without NCCL_COMM_ID, that is also the first of the interfaces that carry data.
        """
        print(json.dumps(dict(environ)), file=self.process.stdin, flush=True)
        response = json.loads(self.process.stdout.readline())
        return tuple(response) if response else None


def _query_endpoint(nccl, environ):
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        os.environ.update(environ, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="ALL", NCCL_DEBUG_FILE=log.name)
        if nccl.ncclGetUniqueId(ctypes.create_string_buffer(128)):
            return None
        # An alias has a colon in its name, and only IPv4 addresses.
        pattern = r"Bootstrap ?: Using (?:(\S+):(\d+(?:\.\d+){3})|([^:]+):([0-9a-f:]+)(?:%\S+)?)<"
        return list(filter(None, re.search(pattern, log.read()).groups()))


def _serve_queries(path):
    nccl, version = ctypes.CDLL(path), ctypes.c_int()
    nccl.ncclGetVersion(ctypes.byref(version))
    print(f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}", flush=True)
    for line in sys.stdin:
        if pid := os.fork():  # NCCL selects its interface once per process
            if os.waitpid(pid, 0)[1]:
                sys.exit(f"NCCL crashed on {line}")
            continue
        response_fd = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # NCCL prints its version there
        os.write(response_fd, f"{json.dumps(_query_endpoint(nccl, json.loads(line)))}\n".encode())
        os._exit(0)


if __name__ == "__main__":
    _serve_queries(sys.argv[1])
