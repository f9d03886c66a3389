"""When missing ranks are attributed to the job's size, and which source of that size is named."""

import pytest

from netpick.launch import detect_launch
from netpick.launch.torchrun_settings import TorchrunSettings
from netpick.options import Options
from netpick.rendezvous.job_size import explain_excess_size

MASTER = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
RANK_VARIABLES = MASTER | {"RANK": "0", "WORLD_SIZE": "4"}
TORCHRUN = TorchrunSettings({"nnodes": "4", "node_rank": "0", "master_addr": "10.0.0.1"}, is_on_command_line=True)


def get_explanation(environ, torchrun=None, present_count=2, missing_ranks=(2, 3), idle_s=10):
    launch = detect_launch(environ, Options(), torchrun)
    return " ".join(explain_excess_size(launch, environ, present_count, missing_ranks, idle_s))


@pytest.mark.parametrize(
    ("environ", "torchrun", "expected_text"),
    [
        (RANK_VARIABLES, None, "WORLD_SIZE may be too large. Its value, 4, is from the environment."),
        (RANK_VARIABLES | {"PET_NNODES": "2"}, None, "PET_NNODES=2 matches the processes that have joined"),
        ({}, TORCHRUN, "--nnodes may be too large. Its value, 4, is from the command line."),
        (
            MASTER | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"},
            None,
            "the process count may be too large. Its value, 4, is from mpirun.",
        ),
    ],
)
def test_the_source_of_the_size_is_named(environ, torchrun, expected_text):
    assert expected_text in get_explanation(environ, torchrun)


def test_the_printed_size_leaves_no_rank_missing():
    assert get_explanation(RANK_VARIABLES).endswith("set WORLD_SIZE to 2 on every node.")
    assert detect_launch(RANK_VARIABLES | {"WORLD_SIZE": "2"}, Options()).ranks.size == 2


def test_the_size_is_not_questioned_while_ranks_join_or_if_a_higher_rank_has_joined():
    assert get_explanation(RANK_VARIABLES, idle_s=3) == ""
    assert get_explanation(RANK_VARIABLES, missing_ranks=(1, 2)) == ""


def test_a_leader_that_nobody_reached_does_not_advise_a_size_of_one():
    explanation = get_explanation(RANK_VARIABLES, present_count=1, missing_ranks=(1, 2, 3))
    assert explanation.startswith("If no others are meant to start, WORLD_SIZE is too large.")
