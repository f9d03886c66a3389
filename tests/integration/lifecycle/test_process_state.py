"""`configure()` changes the variables that it documents, and nothing else about the process."""

import json
import logging
import os
import sys
from pathlib import Path

import pytest

import netpick
from tests.support import Cluster, NetworkSpec, links, process_state
from tests.support.helpers import FAST_NETWORK, SLOW_NETWORK, TWO_HOST_CLUSTER, get_return_values

CONFIGURE_DOCS = (Path(__file__).parents[3] / "docs/configure.md").read_text()
TWO_RAIL_CLUSTER = Cluster(
    3, [SLOW_NETWORK, NetworkSpec("eth1", FAST_NETWORK.address, 400), NetworkSpec("eth2", "10.2.0.{n}/24", 400)]
)


def remove_documented_variables(changes, names):
    """Return `changes` without the variables in `names`, after checking that the docs list each of them."""
    assert [name for name in names if f"`{name}`" not in CONFIGURE_DOCS] == []
    return {name: value for name, value in changes.items() if name.removeprefix("$") not in names}


@pytest.mark.parametrize(
    ("cluster", "ranks_per_host", "env", "error_prefix"),
    [
        (TWO_HOST_CLUSTER, 2, {}, None),
        (
            TWO_RAIL_CLUSTER,
            1,
            {"NETPICK_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "stale", "NCCL_COMM_ID": "node0:2345"},
            None,
        ),
        (links.make_flow_limited_cluster(), 1, {"LOG": "basicConfig"}, None),
        (Cluster(1, [SLOW_NETWORK]), 2, {}, None),
        (TWO_HOST_CLUSTER, 1, {"WORLD_SIZE": [2, 3]}, "launch-"),
    ],
    ids=["two networks", "rails and presets", "streams and logging", "one host", "error"],
)
def test_only_documented_variables_change_if_torch_is_already_imported(
    run_cluster, tmp_path, cluster, ranks_per_host, env, error_prefix
):
    def job(rank):
        if "LOG" in os.environ:
            logging.basicConfig()
        process_state.create_first_store()
        process_state.set_non_default_state(tmp_path)
        before, names = process_state.take_snapshot(), []
        try:
            names = [*netpick.configure().variables, "NETPICK_CHOICE"]
        except netpick.NetpickError as error:
            assert error_prefix and error.code.startswith(error_prefix)
        else:
            assert error_prefix is None and "MASTER_ADDR" in names
        return process_state.diff_snapshots(before, process_state.take_snapshot()), names

    for changes, names in get_return_values(run_cluster(cluster, job, ranks_per_host=ranks_per_host, env=env)):
        assert remove_documented_variables(changes, names) == {}


def test_only_documented_variables_change_if_torch_is_imported_later(run_cluster, tmp_path):
    """Importing torch changes much of the state, so the same program without netpick gives the expected changes."""

    def job(rank):
        def run_script(mode):
            process = rank.run_shell(f"{sys.executable} {process_state.__file__} {tmp_path} {mode}")
            assert process.returncode == 0, process.stderr
            return json.loads(process.stdout)

        return run_script("configure"), run_script("plain") if rank.host else None

    results = get_return_values(run_cluster(TWO_HOST_CLUSTER, job, timeout_s=120))
    expected, _ = results[1][1]
    for (changes, names), _ in results:
        assert "GLOO_SOCKET_IFNAME" in names
        actual = remove_documented_variables(changes, names)
        actual.setdefault("warnings", expected.get("warnings"))  # if netpick imports torch, it may restore the filters
        assert actual == {"warnings": None, **expected}
