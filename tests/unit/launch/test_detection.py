"""`detect_launch` for each launcher's variables."""

import pytest
from msgspec.structs import asdict

from netpick import UsageError, launch, options
from netpick.launch import command as commands
from netpick.launch import slurm
from netpick.launch.spec import Certainty, derive_port
from netpick.model import RankInfo
from tests.support.launcher_environments import SLURM_BATCH, SLURM_SINGLE_TASK, SLURM_STEP

ENV_METHOD = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
TORCHRUN_WORKER = {
    **ENV_METHOD,
    "TORCHELASTIC_RUN_ID": "x",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "LOCAL_WORLD_SIZE": "2",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "PMIX_NAMESPACE": "99", "OMPI_MCA_orte_hnp_uri": "1.0;tcp://10.0.0.1,10.1.0.1:47;tcp6://[fd00::1]:48",
}  # fmt: skip
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}
LIGHTNING = {"NODE_RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
KUBEFLOW = {
    **ENV_METHOD,
    "WORLD_SIZE": "16",
    "PET_NNODES": "2",
    "PET_NODE_RANK": "1",
    "PET_MASTER_ADDR": "job-master-0",
}


def detect_from_environment(environ, command=False, **keywords):
    agent = commands.parse_command((), environ).torchrun if command else None
    return launch.detect_launch(environ, options.parse_options(environ, **keywords), agent)


@pytest.mark.parametrize(
    ("environ", "keywords", "expected"),
    [
        (
            ENV_METHOD,
            {},
            {"rank": 1, "size": 4, "hosts": ("head",), "port": 1234, "is_leader": False, "needs_export": False},
        ),
        ({**ENV_METHOD, "RANK": " 0\r", "MASTER_ADDR": "[fd00::1]"}, {}, {"is_leader": True, "hosts": ("fd00::1",)}),
        (
            TORCHRUN_WORKER,
            {},
            {"launcher": "torchrun", "uses_agent_store": True, "is_single_node": False, "needs_export": False},
        ),
        ({**TORCHRUN_WORKER, "LOCAL_WORLD_SIZE": "4"}, {}, {"is_single_node": True}),
        (
            {**SLURM_STEP, **TORCHRUN_WORKER},
            {},
            {"launcher": "torchrun", "rank": 1, "port": 1234, "needs_export": False},
        ),
        (SLURM_STEP, {}, {"rank": 2, "size": 4, "hosts": ("n08",), "port": derive_port("7", 3), "is_leader": True}),
        ({**SLURM_STEP, "MASTER_ADDR": "n09"}, {}, {"hosts": ("n09",), "is_leader": False}),
        ({**SLURM_STEP, "WORLD_SIZE": "32"}, {}, {"size": 4, "needs_export": False}),
        ({**SLURM_STEP, "RANK": "2", "WORLD_SIZE": "4"}, {}, {"hosts": ("n08",), "needs_export": True}),
        ({**SLURM_STEP, "PMI_RANK": "2", "PMI_SIZE": "4"}, {}, {"launcher": "srun"}),
        (SLURM_STEP, {"nnodes": 2}, {"per_node": False, "size": 4}),
        ({**SLURM_STEP, "PET_NNODES": "2", "PET_MASTER_ADDR": "n08"}, {"command": True}, {"size": 2, "task_count": 4}),
        (TORCHRUN_WORKER, {"nnodes": 4}, {"per_node": False, "rank": 1}),
        (TORCHRUN_WORKER, {"master": "a:5"}, {"uses_agent_store": False, "port": 5, "job_port": 1234}),
        (
            {**SLURM_STEP, "SLURM_STEP_NUM_TASKS": "2"},
            {"nnodes": 2},
            {"per_node": True, "rank": 0, "size": 2, "needs_export": False},
        ),
        (OPEN_MPI, {}, {"size": 6, "hosts": ("10.0.0.1", "10.1.0.1", "fd00::1"), "port": derive_port("99")}),
        ({**OPEN_MPI, "MASTER_PORT": "5"}, {}, {"port": derive_port("99"), "job_port": 5}),
        ({**SLURM_STEP, **OPEN_MPI}, {}, {"launcher": "mpirun", "rank": 1}),
        ({**SLURM_BATCH, **MPICH}, {}, {"launcher": "mpiexec", "hosts": ("n08",), "port": derive_port("7")}),
        ({}, {"master": "a:5", "rank": 0, "world_size": 2}, {"hosts": ("a",), "port": 5, "needs_export": True}),
        ({}, {"master": "a", "nnodes": 2}, {"rank": None, "is_leader": None, "port": 29500}),
        ({"NODE_RANK": "1", "MASTER_ADDR": "a"}, {"nnodes": 2}, {"rank": 1}),
        (KUBEFLOW, {"command": True}, {"per_node": True, "size": 2, "rank": 1, "hosts": ("job-master-0",)}),
        ({}, {"command": True}, {"is_single_node": True}),
        ({}, {"command": True, "master": "a", "nnodes": 2, "node_rank": 1}, {"launcher": "explicit options"}),
        (
            SLURM_BATCH,
            {"command": True, "nnodes": 1},
            {"is_single_node": True, "uncertainty": None, "hosts": ("127.0.0.1",)},
        ),
        (LIGHTNING, {}, {"per_node": True, "size_is_upper_bound": True, "rank": 1, "size": 4, "port": 1234}),
        (LIGHTNING, {"nnodes": 2}, {"per_node": True, "size_is_upper_bound": False, "rank": 1, "size": 2}),
        (
            {**SLURM_SINGLE_TASK, **OPEN_MPI, "OMPI_MCA_orte_hnp_uri": ""},
            {},
            {"hosts": ("n08",), "port": derive_port("99")},
        ),
        (SLURM_SINGLE_TASK, {}, {"uncertainty": launch.UnknownLaunch(""), "needs_export": True}),
        ({**ENV_METHOD, "RANK": "0", "WORLD_SIZE": "1"}, {}, {"is_single_node": True, "uncertainty": None}),
        (SLURM_SINGLE_TASK, {"nnodes": 2}, {"hosts": ("n08",), "port": derive_port("7"), "rank": None}),
        ({**SLURM_SINGLE_TASK, "SLURM_JOB_NUM_NODES": "1"}, {"nnodes": 2, "master": "a"}, {"port": 29500}),
        (
            {**SLURM_STEP, "SLURM_STEP_TASKS_PER_NODE": "3(x1),1", "SLURM_NODEID": "1"},
            {},
            {"rank_info": RankInfo(1, 2, 0, 1)},
        ),
        ({**OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, {}, {"rank_info": RankInfo(0, 2, 1, 3)}),
        ({}, {"master": "a,[fd00::1]:5", "nnodes": 2}, {"hosts": ("a", "fd00::1"), "port": 5}),
    ],
)
def test_each_launcher_gives_its_ranks_and_endpoint(environ, keywords, expected):
    detected = detect_from_environment(environ, **keywords)
    nested_fields = asdict(detected.ranks) | asdict(detected.endpoint)
    assert {
        name: nested_fields[name] if name in nested_fields else getattr(detected, name) for name in expected
    } == expected


def test_pbs_names_the_master(tmp_path):
    (tmp_path / "nodes").write_text("x3001\r\nx3002\r\n")
    detected = detect_from_environment({**MPICH, "PBS_JOBID": "5.head", "PBS_NODEFILE": str(tmp_path / "nodes")})
    assert (detected.endpoint.hosts, detected.endpoint.port) == (("x3001",), derive_port("5.head"))


@pytest.mark.parametrize(
    ("environ", "reason"),
    [
        ({}, ""),
        (SLURM_BATCH, ""),
        ({**SLURM_STEP, "SLURM_PTY_PORT": "1"}, ""),
        ({"RANK": "-1", "WORLD_SIZE": "1"}, ""),
        ({"RANK": "-1", "WORLD_SIZE": "-1"}, ""),
        ({**LIGHTNING, "LOCAL_RANK": "1"}, "WORLD_SIZE is set but RANK is not"),
        ({**LIGHTNING, "MASTER_ADDR": "localhost"}, "WORLD_SIZE is set but RANK is not"),
        ({**ENV_METHOD, "RANK": "one"}, "RANK='one' must be an integer from 0 to 65535"),
        ({**SLURM_STEP, "MASTER_PORT": "tcp://a:80"}, "MASTER_PORT='tcp://a:80' must be an integer from 0 to 65535"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE is set but RANK is not"),
        (MPICH, "mpiexec started 2 processes, but MASTER_ADDR is not set"),
    ],
)
def test_an_unknown_launch_has_a_reason(environ, reason):
    assert detect_from_environment(environ).reason == reason


@pytest.mark.parametrize(
    ("environ", "keywords", "message"),
    [
        ({**ENV_METHOD, "RANK": "one"}, {"world_size": 4}, "RANK='one' must be an integer"),
        (
            {**ENV_METHOD, "MASTER_PORT": "tcp://10.0.0.1:80"},
            {"world_size": 4},
            "MASTER_PORT='tcp://10.0.0.1:80' must be",
        ),
        ({**SLURM_STEP, "SLURM_STEP_NODELIST": "n[1-"}, {}, "is not a Slurm node list"),
        ({}, {"nnodes": 2}, "no master address for nnodes=2"),
        ({}, {"master": "a"}, "no launcher gives the job's size"),
        ({}, {"rank": 1}, "rank and world_size go together"),
        ({}, {"node_rank": 1}, "node_rank=1 needs nnodes"),
    ],
)
def test_an_inconsistent_launch_is_a_usage_error(environ, keywords, message):
    with pytest.raises(UsageError) as caught:
        detect_from_environment(environ, **keywords)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("nodelist", "first_host"),
    [
        ("node1", "node1"),
        ("nid[001384-001385,001400]", "nid001384"),
        ("gpu-a[7,9],cpu[1-3]", "gpu-a7"),
        ("login,n[1-2]", "login"),
        ("r[2-3]n[01-16]-ib", "r2n01-ib"),
        (" n[1, 2]\r\n", "n1"),
        ("n[1-999999999]", "n1"),
    ],
)
def test_the_first_host_of_a_slurm_node_list(nodelist, first_host):
    assert slurm.parse_first_host(nodelist) == first_host


def test_derived_ports_differ_by_step_and_avoid_the_ephemeral_range():
    ports = {derive_port("4242", step) for step in range(1000)}
    assert len(ports) == 1000
    assert all(1023 < port < 29400 for port in ports)


@pytest.mark.parametrize(
    ("environ", "keywords", "expected"),
    [
        ({}, {"master": "a", "nnodes": 2}, Certainty.STATED),
        ({}, {"master": "a", "rank": 1, "world_size": 2}, Certainty.STATED),
        (ENV_METHOD, {}, Certainty.STATED),
        ({**SLURM_STEP, **TORCHRUN_WORKER}, {}, Certainty.STATED),
        (KUBEFLOW, {"command": True}, Certainty.STATED),
        ({**SLURM_STEP, **ENV_METHOD, "RANK": "2"}, {}, Certainty.STATED),
        ({**ENV_METHOD, "MASTER_PORT": ""}, {}, Certainty.INFERRED),
        ({**SLURM_STEP, "RANK": "2", "WORLD_SIZE": "4", "MASTER_PORT": "5"}, {}, Certainty.INFERRED),
        ({**SLURM_STEP, "MASTER_ADDR": "a", "MASTER_PORT": "5"}, {}, Certainty.INFERRED),
        ({**SLURM_STEP, "NNODES": "2"}, {"command": True}, Certainty.INFERRED),
        (OPEN_MPI, {}, Certainty.INFERRED),
        (LIGHTNING, {}, Certainty.INFERRED),
        (
            {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "5"},
            {"command": True},
            Certainty.INFERRED,
        ),
        ({**SLURM_STEP, **ENV_METHOD, "RANK": "0"}, {}, Certainty.CONTRADICTED),
        ({**ENV_METHOD, "NNODES": "8"}, {"command": True}, Certainty.CONTRADICTED),
        ({**OPEN_MPI, **ENV_METHOD}, {}, Certainty.CONTRADICTED),
    ],
)
def test_the_certainty_of_a_launch(environ, keywords, expected):
    assert detect_from_environment(environ, **keywords).certainty is expected


def test_a_step_with_more_tasks_than_nnodes_gives_the_ranks():
    ranks = detect_from_environment({**SLURM_STEP, "NNODES": "2"}, command=True).ranks
    assert (ranks.size, ranks.rank, ranks.per_node) == (4, 2, False)
