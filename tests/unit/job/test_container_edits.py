"""How netpick's variables get into the container that a command starts."""

import shlex

import pytest
from msgspec.structs import replace

from netpick.job import applied_state
from netpick.job.joining import Job
from netpick.job.launcher_edits import build_launcher_edits, render_command
from netpick.launch import Launch
from netpick.launch.command import parse_command
from netpick.launch.spec import RankLayout
from netpick.model import Edit, NodeConfig, RankInfo
from netpick.options import parse_options

NAME = "NCCL_SOCKET_IFNAME"
TORCHRUN = "torchrun --nnodes 2 --node-rank 0 --master-addr node0 train.py --net resnet -n 4"


def prepare_command(line, environ=None, value="=eth1", kept_variables=None):
    """Return the command line and the variables with which `line` starts, once the leader has set NAME to `value`."""
    job = Job(environ or {}, parse_options({}), Launch(ranks=RankLayout(2, 0, per_node=True)), node_id="node0")
    command = parse_command(shlex.split(line), job.environ)
    config = NodeConfig((Edit(NAME, None, value, ""),), kept_variables or {}, rank_info=RankInfo(0, 2))
    edits = build_launcher_edits(job, command, config)
    words = render_command(job, command, replace(config, edits=tuple(edits)))
    return shlex.join(words), {edit.name: edit.new for edit in edits if not edit.is_flag}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("docker run", "--rm --network host image"),
        ("sudo docker container run", "--gpus all --net=host --rm image"),
        ("podman --root /storage run", "-v /a:/b --network=host image"),
        ("enroot start", "--rw image"),
    ],
)
def test_container_on_host_network_gets_env_options(before, after, caplog):
    line, _ = prepare_command(f"{before} {after} {TORCHRUN}")
    assert line == f"{before} --env {NAME}==eth1 {after} {TORCHRUN}"
    assert not caplog.text


@pytest.mark.parametrize(
    ("line", "prefixes"),
    [
        (f"apptainer -q exec --nv --cleanenv image.sif {TORCHRUN}", ["APPTAINERENV_"]),
        (f"bash -c 'cd /; singularity exec -e image.sif {TORCHRUN}'", ["APPTAINERENV_", "SINGULARITYENV_"]),
    ],
)
def test_apptainer_gets_prefixed_variables(line, prefixes, caplog):
    new_line, variables = prepare_command(line, kept_variables={"GLOO_SOCKET_IFNAME": "eth2"})
    assert new_line == line
    for prefix in prefixes:
        assert (variables[prefix + NAME], variables[f"{prefix}GLOO_SOCKET_IFNAME"]) == ("=eth1", "eth2")
    assert not caplog.text

    environ = {}
    applied_state.apply_state(applied_state.AppliedState(variables), environ)
    assert applied_state.get_user_environment(environ, network_only=False).keys() == {"NETPICK_CHOICE"}


@pytest.mark.parametrize(
    ("line", "keywords", "expected"),
    [
        (f"docker run --rm image {TORCHRUN}", {}, "Add --network host"),
        (f"podman run --network bridge image {TORCHRUN}", {}, "Add --network host"),
        (f"apptainer exec --net image.sif {TORCHRUN}", {}, "Remove --net"),
        (f"docker run --network host -e {NAME}=eth0 image {TORCHRUN}", {}, "its own value"),
        (f"apptainer exec --env A=1,{NAME}=eth0 image.sif {TORCHRUN}", {}, "its own value"),
        (f"singularity exec image.sif {TORCHRUN}", {"environ": {f"SINGULARITYENV_{NAME}": "eth0"}}, "its own value"),
        (f"apptainer exec image.sif {TORCHRUN}", {"value": "=eth$1"}, "shell syntax"),
        (f"bash -c 'docker run --network host image {TORCHRUN}'", {}, f"docker line: --env {NAME}"),
    ],
)
def test_variable_that_cannot_be_passed_gives_a_warning(line, keywords, expected, caplog):
    new_line, variables = prepare_command(line, **keywords)
    assert new_line == line
    assert not [name for name in variables if name.endswith(f"ENV_{NAME}")]
    assert "[launch-container]" in caplog.text
    assert expected in caplog.text


def test_value_in_env_file_is_kept(tmp_path):
    (tmp_path / "job.env").write_bytes(f"A=1\r\n{NAME}=eth0\r\n".encode())
    line = f"docker run --network host --env-file {tmp_path}/job.env image {TORCHRUN}"
    assert prepare_command(line)[0] == line


@pytest.mark.parametrize(
    "line", ["python train.py docker", f"bash -c 'docker run --network host -e {NAME} image {TORCHRUN}'"]
)
def test_command_that_needs_nothing_gives_no_warning(line, caplog):
    assert prepare_command(line)[0] == line
    assert not caplog.text
