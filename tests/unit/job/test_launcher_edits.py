"""The flags and variables that netpick adds to a launch."""

import pytest

from netpick import launch, options
from netpick.job import launcher_edits
from netpick.job.joining import Job
from netpick.model import Edit, NodeConfig, RankInfo
from tests.support.command_lines import C10D_LINE, NODE_OPTIONS, detect_from_command, make_master_remote
from tests.support.launcher_environments import SLURM_TASK_PER_NODE


@pytest.fixture(autouse=True)
def remote_master(monkeypatch):
    make_master_remote(monkeypatch)


def compute_edits(line, environ, keywords, node_rank, network=()):
    """Return the new value of each edit after a rendezvous of two nodes."""
    command, detected = detect_from_command(line, environ, keywords)
    job = Job(environ, options.parse_options(environ, **keywords), detected)
    config = NodeConfig(
        edits=network, kept_variables={"MASTER_ADDR": "a"}, master_addr="10.1.0.1", rank_info=RankInfo(node_rank, 2)
    )
    return {edit.name: edit.new for edit in launcher_edits.build_launcher_edits(job, command, config)}


def format_torchrun_edits(*arguments):
    """Return the flags and PET_* variables that node 1's torchrun gets."""
    return " ".join(
        f"{name}={new}" for name, new in compute_edits(*arguments, 1).items() if name.startswith(("--", "PET_"))
    )


@pytest.mark.parametrize(
    ("line", "environ"),
    [
        ("torchrun --nnodes 2 --node-rank 1 --master-addr a t.py", {}),
        (f"{C10D_LINE} known t.py", SLURM_TASK_PER_NODE),
        ("torchrun t.py", {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "a"}),
        ("bash job.sh", {"NNODES": "2 ", "NODE_RANK": "01", "MASTER_ADDR": "a", "MASTER_PORT": "1234\r"}),
    ],
)
def test_a_complete_launch_is_left_as_it_is(line, environ):
    assert compute_edits(line, environ, {}, 1) == {}


@pytest.mark.parametrize(
    ("line", "environ", "keywords", "expected"),
    [
        ("torchrun t.py", {}, NODE_OPTIONS, "--nnodes=2 --node-rank=1 --master-addr=10.1.0.1 --master-port=29500"),
        ("torchrun --nnodes 2 --master-addr a t.py", SLURM_TASK_PER_NODE, {}, "--node-rank=1"),
        ("torchrun --nnodes 2 --node-rank 1 --master-addr {master_addr} t.py", {}, NODE_OPTIONS, "--master-port=29500"),
        ("torchrun --node-rank 1 --master-addr a t.py", {"PET_NNODES": "3"}, NODE_OPTIONS, "--nnodes=2"),
        ("torchrun --nnodes 2 --rdzv-backend c10d --master-addr a --master-port 5 t.py", {}, {}, "--rdzv-endpoint=10.1.0.1:5"),
        ("torchrun --nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint a t.py", {}, NODE_OPTIONS, ""),
        ("torchrun --standalone t.py", {}, NODE_OPTIONS, ""),
        ("", {}, NODE_OPTIONS, "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=10.1.0.1 PET_MASTER_PORT=29500"),
        ("make train", {}, NODE_OPTIONS, "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=10.1.0.1 PET_MASTER_PORT=29500"),
        ("make train", SLURM_TASK_PER_NODE, {}, ""),
        ("python3.11 t.py", {}, NODE_OPTIONS, ""),
        ("accelerate launch t.py", {}, NODE_OPTIONS, ""),
        ("bash -c 'torchrun --nnodes $N --master-addr $A t.py'", SLURM_TASK_PER_NODE, {}, "PET_NODE_RANK=1"),
        ("bash -c 'cd x && torchrun --standalone t.py'", {}, NODE_OPTIONS, ""),
    ],
)  # fmt: skip
def test_torchrun_gets_only_the_settings_that_it_lacks(line, environ, keywords, expected):
    assert format_torchrun_edits(line, environ, keywords) == expected


@pytest.mark.parametrize(
    ("script", "gets_variables"),
    [
        ("# torchrun t.py\ntorchrun --nproc-per-node 8 \\\n  --nnodes=1 t.py", False),
        ("if $ALONE; then\n torchrun --standalone t.py\nelse\n torchrun t.py\nfi", True),
        ("ARGS='--nnodes 2 --node_rank $R --master_addr a'\ntorchrun --standalone p.py\ntorchrun $ARGS t.py", False),
        ("bash -c 'torchrun --standalone p.py && torchrun --nnodes 2 --node-rank 1 --master-addr a t.py'", False),
        ('/bin/sh -e -c "cd x\ntorchrun --standalone \\"p.py\\""', False),
        ("bash -lc 'torchrun --standalone p.py; torchrun t.py'", True),
    ],
)
def test_a_script_gets_variables_only_for_flags_that_it_lacks(tmp_path, script, gets_variables):
    (tmp_path / "job.sh").write_text(script)
    assert bool(format_torchrun_edits(f"bash {tmp_path}/job.sh", {}, NODE_OPTIONS)) == gets_variables


@pytest.mark.parametrize(
    ("line", "environ", "keywords", "expected"),
    [
        (f"{C10D_LINE} 192.0.2.1 t.py", {}, {}, "is_host=1"),
        (f"{C10D_LINE} known t.py", {}, {}, None),
        (f"{C10D_LINE} 192.0.2.1 t.py", {"PET_RDZV_CONF": "timeout=9"}, {}, "timeout=9,is_host=1"),
        (f"{C10D_LINE} {{master_addr}}:5 t.py", {}, NODE_OPTIONS, "is_host=1"),
        (f"{C10D_LINE} 192.0.2.1 t.py", {}, NODE_OPTIONS, None),  # the endpoint is some other host
        (f"{C10D_LINE} 192.0.2.1 --rdzv-conf is_host=0 t.py", {}, {}, None),
    ],
)
def test_is_host_is_added_only_if_c10d_would_not_host_its_store(line, environ, keywords, expected):
    assert [compute_edits(line, environ, keywords, rank).get("--rdzv-conf") for rank in (0, 1)] == [expected, None]


@pytest.mark.parametrize(("flags", "expected"), [("", "eth1,eth2"), ("--max-restarts 3", "eth1")])
def test_gloo_gets_one_interface_if_a_node_may_restart_without_netpick(flags, expected):
    rails = (Edit("GLOO_SOCKET_IFNAME", None, "eth1,eth2", "chosen"),)
    assert compute_edits(f"{C10D_LINE} known {flags} t.py", {}, {}, 1, rails) == {"GLOO_SOCKET_IFNAME": expected}


def test_a_master_port_of_0_stays():
    detected = compute_edits("", {"MASTER_PORT": "0"}, NODE_OPTIONS, 0)
    assert ("MASTER_PORT" in detected, detected["PET_MASTER_PORT"]) == (False, "29500")


@pytest.mark.parametrize(
    ("gpus", "local_size", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, 1, None),
        ({"HIP_VISIBLE_DEVICES": "0, 1"}, 1, None),
        ({"SLURM_GPUS_ON_NODE": "4"}, 1, None),
        ({"CUDA_VISIBLE_DEVICES": "3", "SLURM_GPUS_ON_NODE": "4"}, 1, "0"),
        ({"CUDA_VISIBLE_DEVICES": ""}, 1, "0"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, 2, "0"),
    ],
)
def test_local_rank_stays_unset_for_a_single_task_with_several_gpus(gpus, local_size, expected):
    environ = {**SLURM_TASK_PER_NODE, "SLURM_LOCALID": "0", **gpus}
    keywords = options.parse_options({})
    job = Job(environ, keywords, launch.detect_launch(environ, keywords))
    variables = {
        edit.name: edit.new
        for edit in launcher_edits.build_launcher_edits(job, None, NodeConfig(rank_info=RankInfo(1, 2, 0, local_size)))
    }
    assert (variables["RANK"], variables.get("LOCAL_RANK")) == ("1", expected)
