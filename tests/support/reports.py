"""Helpers for the tests of `doctor` and `bench`: synthetic results, and runs on an emulated cluster."""

import contextlib
import io
import itertools
import json
from pathlib import Path
from unittest import mock

from rich.console import Console

from netpick.commands.bench import terminal_report
from netpick.commands.doctor import collective
from netpick.model.doctor_report import CheckResults
from netpick.model.reports import LinkResult
from tests.support import get_return_values
from tests.support.helpers import make_cli_job, run_cli

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


def make_links(node_count, get_gbit=lambda src, dst: 9.4, network="eth0", **fields):
    """Return a LinkResult with `fields` for each ordered pair of nodes. A link is broken if `get_gbit` gives it 0."""
    return tuple(
        LinkResult(
            src, dst, network, get_gbit(src, dst), network, broken="" if get_gbit(src, dst) else "down", **fields
        )
        for src, dst in itertools.permutations(range(node_count), 2)
    )


def render_bench_report(result, width=80):
    """Return the terminal report for `result`, without colour."""
    console = Console(file=io.StringIO(), width=width)
    terminal_report.print_report(result, console)
    return console.file.getvalue()


def unwrap_text(text):
    """Return `text` without the line breaks and indentation that word wrapping adds."""
    return " ".join(text.split())


def run_on_each_host(run_cluster, cluster, job, **run_options):
    """Run `job` once on each host, without a launcher's variables, and return its results."""
    return get_return_values(run_cluster(cluster, job, set_rank_variables=False, **run_options))


def run_bench(run_cluster, cluster, *arguments):
    """Run `netpick bench ARGUMENTS` on each host, and return their CommandOutputs."""
    return run_on_each_host(run_cluster, cluster, make_cli_job("bench", *arguments))


def run_bench_json(run_cluster, cluster, *arguments):
    """Run `netpick bench --json ARGUMENTS` on each host, and return node 0's parsed result."""
    return json.loads(run_bench(run_cluster, cluster, "--json", *arguments)[0].out)


def skip_all_reduce():
    """Return a context manager in which `doctor` runs no all-reduce."""
    return mock.patch.object(collective, "check_all_reduce", return_value=CheckResults())


def run_doctor(run_cluster, cluster, *arguments, env=None, with_all_reduce=False):
    """Run `netpick doctor ARGUMENTS` on each host, and return their CommandOutputs.

    The all-reduce imports torch again on each host, which takes seconds, so it is skipped by default.
    """
    with contextlib.nullcontext() if with_all_reduce else skip_all_reduce():
        return run_on_each_host(run_cluster, cluster, make_cli_job("doctor", *arguments), env=env)


def run_single_node_doctor(run_cluster, cluster, *arguments):
    """Run `netpick doctor ARGUMENTS` without --master on the only host of `cluster`, and return its CommandOutput."""
    (output,) = run_on_each_host(run_cluster, cluster, lambda rank: run_cli("doctor", *arguments))
    return output
