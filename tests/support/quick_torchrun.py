"""Runs the real torchrun without the seconds that it and each worker would need to import torch.

The `torchrun` on PATH is a client script. It passes its arguments and environment to a server process that has torch
imported, and waits for the exit code. The server forks, and calls torchrun's own main function.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from torch.distributed import run as torchrun

from tests.support.topology import STATE_DIRECTORY

_CLIENT_SCRIPT = """#!/bin/sh
if [ "${{0##*/}}" = python ]; then
  [ "$1 $2" = "-m torch.distributed.run" ] || exec {python} "$@"
  shift 2
fi
request=$(mktemp -d {directory}/request.XXXXXX)
printf '%s\\0' "$@" >"$request/arguments"
env -0 >"$request/environ"
mkfifo "$request/exit_code"
: >"$request/pending"
exit "$(cat "$request/exit_code")"
"""


def start_process(target, *args):
    """Call `target(*args)` in a forked process, and return the Process."""
    process = multiprocessing.get_context("fork").Process(target=target, args=args)
    process.start()
    return process


class QuickTorchrun:
    """The server. It intercepts `torchrun` and `python -m torch.distributed.run` through this process's PATH."""

    def __init__(self):
        self._directory = Path(tempfile.mkdtemp(dir=STATE_DIRECTORY))
        self._process_by_request = {}
        for program in ("torchrun", "python"):
            script_path = self._directory / program
            script_path.write_text(_CLIENT_SCRIPT.format(python=sys.executable, directory=self._directory))
            script_path.chmod(0o755)
        os.environ["PATH"] = f"{self._directory}:{os.environ['PATH']}"

    def poll(self):
        """Start the pending requests, and send the exit codes of the finished ones. Call this in a loop."""
        for pending_path in list(self._directory.glob("request.*/pending")):
            pending_path.unlink()
            request_directory = pending_path.parent
            self._process_by_request[request_directory] = start_process(_run_torchrun, request_directory)
        for request_directory, process in list(self._process_by_request.items()):
            if not process.is_alive():
                (request_directory / "exit_code").write_text(str(process.exitcode % 256))
                del self._process_by_request[request_directory]


def _read_null_terminated(path):
    return path.read_text().split("\0")[:-1]


def _run_torchrun(request_directory):
    """Call torchrun with the arguments and environment that the client wrote to `request_directory`."""
    arguments = _read_null_terminated(request_directory / "arguments")
    assignments = _read_null_terminated(request_directory / "environ")
    os.environ.clear()
    os.environ.update(assignment.split("=", 1) for assignment in assignments)
    sys.argv = ["torchrun", "--run-path", "--start-method=fork", *arguments]
    torchrun.main(sys.argv[1:])
