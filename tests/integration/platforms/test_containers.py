"""`netpick run` in front of the real Apptainer, and the host address of an inference server."""

import json
from pathlib import Path

import pytest

from tests.support import Cluster, NetworkSpec
from tests.support.commands import run_on_hosts, run_shell_on_hosts
from tests.support.helpers import UNSHAPED_NETWORK, make_cli_job

APPTAINER_DIRECTORY = Path(__file__).parents[3] / ".cache/apptainer/bin"
DISCONNECTED_NETWORK = NetworkSpec("wlan0", "192.168.0.{n}/24", is_disconnected=True)


def create_sandbox(directory):
    """Make `directory` an empty Apptainer sandbox, whose programs come from the host's /usr."""
    for name in ("usr", "etc", "proc", "sys", "dev", "tmp"):
        (directory / name).mkdir()
    for name in ("bin", "lib", "lib64"):
        (directory / name).symlink_to(f"usr/{name}")


@pytest.mark.skipif(not APPTAINER_DIRECTORY.exists(), reason="run tests/support/get-apptainer.sh")
@pytest.mark.parametrize("program", ["apptainer", "singularity"])
def test_variables_arrive_behind_cleanenv(run_cluster, tmp_path, program):
    create_sandbox(tmp_path)
    # Without --no-privs, Apptainer requests every capability for root, which a CI container does not have.
    container = f"{APPTAINER_DIRECTORY / program} exec --no-privs --no-home --cleanenv --bind /usr {tmp_path}"
    script = f"UNRELATED=1 netpick run --master node0 --nnodes 2 --backend nccl -- {container} env"
    cluster = Cluster(2, [UNSHAPED_NETWORK, DISCONNECTED_NETWORK])
    for host, process in enumerate(run_shell_on_hosts(run_cluster, cluster, script)):
        assert process.returncode == 0, process.stderr
        variables = dict(line.split("=", 1) for line in process.stdout.splitlines())
        assert variables["NCCL_SOCKET_IFNAME"].removeprefix("=") == "eth0"
        assert (variables["MASTER_ADDR"], variables["NODE_RANK"]) == ("10.0.0.1", str(host))
        assert "UNRELATED" not in variables
        assert "is preferred" not in process.stderr


def test_host_ip_on_a_failed_network_moves_with_the_backends(run_cluster):
    cluster = Cluster(2, [UNSHAPED_NETWORK, DISCONNECTED_NETWORK])
    env = {"VLLM_HOST_IP": "192.168.0.{n}", "GLOO_SOCKET_IFNAME": "wlan0", "NCCL_SOCKET_IFNAME": "wlan0"}
    results = run_on_hosts(run_cluster, cluster, make_cli_job("env", "--json"), env=env)
    assert [json.loads(result.out)["VLLM_HOST_IP"] for result in results] == ["10.0.0.1", "10.0.0.2"]
    assert "VLLM_HOST_IP=192.168.0.2 is on a network that does not connect all nodes" in results[1].err
