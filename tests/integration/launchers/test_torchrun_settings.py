"""The settings that `run` and `env` give torchrun and its workers."""

import os

import pytest

from tests.support import Cluster
from tests.support.commands import capture_exec
from tests.support.helpers import (
    TWO_HOST_CLUSTER,
    UNSHAPED_NETWORK,
    configure_with_leak_check,
    get_return_values,
)


@pytest.mark.parametrize(("known", "master"), [("10.0.0.1 node9", "node9"), ("10.0.0.2 node10", "10.0.0.1")])
def test_c10d_keeps_its_order_where_one_name_is_unknown(run_cluster, known, master):
    """c10d puts node9 before node10, so only the name of node9 matters."""
    hosts = [f"127.0.0.1 localhost\n{own}\n{known}" for own in ("10.0.0.1 node9", "10.0.0.2 node10")]
    cluster = Cluster(2, [UNSHAPED_NETWORK], hostnames=["node9", "node10"], etc_hosts=hosts)
    line = """netpick run -- torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 10.0.0.1 \
        --no-python sh -c 'echo $RANK $MASTER_ADDR'"""
    results = get_return_values(
        run_cluster(cluster, lambda rank: rank.run_shell(line), set_rank_variables=False, timeout_s=90)
    )
    assert [result.stdout for result in results] == [f"0 {master}\n", f"1 {master}\n"], results


@pytest.mark.parametrize(("flags", "selects_again"), [("", False), ("--max-restarts=1", True)])
def test_workers_that_may_have_been_restarted_choose_again_with_the_flags_of_run(run_cluster, flags, selects_again):
    def job(rank):
        line = f"--interfaces eth0 -- torchrun --nnodes=2 --node-rank={rank.host} --master-addr=node0 {flags} t.py"
        os.environ.update(capture_exec(*line.split())[1], TORCHELASTIC_RUN_ID="1")
        rank.barrier("started")
        before = os.environ["NETPICK_CHOICE"]
        return configure_with_leak_check().variables["GLOO_SOCKET_IFNAME"], os.environ["NETPICK_CHOICE"] != before

    assert get_return_values(run_cluster(TWO_HOST_CLUSTER, job)) == [("eth0", selects_again)] * 2


@pytest.mark.parametrize(
    ("line", "sets_pet_nnodes"),
    [
        ("torchrun --nnodes 2 --node-rank $RANK --master-addr node0 train.py", False),
        ("torchrun --standalone prepare.py && $(which torchrun) --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0 train.py", False),
        ("torchrun --standalone prepare.py && torchrun train.py", True),
        ("torchrun $FLAGS train.py", True),
        ("make train", True),
    ],
)  # fmt: skip
def test_env_gives_only_what_the_calling_scripts_torchrun_lacks(run_cluster, tmp_path, line, sets_pet_nnodes):
    """PET_NNODES would hang a `torchrun --standalone` further down."""
    (tmp_path / "train.sh").write_text(line)
    script = f'eval "$(netpick env --master node0 --nnodes 2)"; echo "${{PET_NNODES-unset}}"; : {tmp_path}/train.sh'
    printed = get_return_values(
        run_cluster(TWO_HOST_CLUSTER, lambda rank: rank.run_shell(script).stdout, set_rank_variables=False)
    )
    assert [text.strip() for text in printed] == ["2" if sets_pet_nnodes else "unset"] * 2
