"""Helpers for the tests of `netpick run` and `netpick env`."""

import os
import shutil
from unittest import mock

from tests.support import get_return_values
from tests.support.helpers import run_cli


def capture_exec(*arguments):
    """Run `netpick run ARGUMENTS` in this process, and intercept its exec.

    Returns the command's argv, the environment variables that netpick added or changed, and netpick's stderr.
    """
    exec_calls = []

    def record_exec(program, argv, environ):
        exec_calls.append((argv, environ))
        raise KeyboardInterrupt

    with mock.patch.object(shutil, "which", str), mock.patch.object(os, "execvpe", record_exec):
        stderr = run_cli("run", *arguments).err
    assert exec_calls, stderr
    ((argv, environ),) = exec_calls
    return argv, {name: value for name, value in environ.items() if os.environ.get(name) != value}, stderr


def run_shell_on_hosts(run_cluster, cluster, script, **run_options):
    """Run the shell `script` on each host of `cluster`, without rank variables. Return the CompletedProcesses."""
    return run_on_hosts(run_cluster, cluster, lambda rank: rank.run_shell(script), **run_options)


def run_on_hosts(run_cluster, cluster, job, **run_options):
    """Call `job(rank)` on each host of `cluster`, without rank variables. Return the results."""
    return get_return_values(run_cluster(cluster, job, set_rank_variables=False, **run_options))
