"""How `netpick run` parses its command, and which launch it detects from it."""

import contextlib
import io
import random
import shlex

import pytest

from netpick import UsageError, launch
from netpick.launch import command as commands
from netpick.launch import master_lookup
from netpick.launch.spec import derive_port
from tests.support.command_lines import C10D_LINE, NODE_OPTIONS, detect_from_command, make_master_remote
from tests.support.launcher_environments import SLURM_BATCH, SLURM_SINGLE_TASK, SLURM_STEP, SLURM_TASK_PER_NODE


@pytest.fixture(autouse=True)
def remote_master(monkeypatch):
    make_master_remote(monkeypatch)


@pytest.mark.parametrize(
    ("line", "environ", "expected"),
    [
        ("torchrun --nnodes=2 --node_rank 1 --master-addr a --master_port=5 t.py", {}, (2, 1, "a", 5)),
        ("env A=1 B=2 C=3 nice torchrun --nnode=2 --node_r 1 --master_a a t.py", {}, (2, 1, "a", 29500)),
        ("conda run -n e torchrun --nnodes 2 --master-addr a t.py", {"MASTER_PORT": "5"}, (2, None, "a", 29500)),
        ("uv run python -u -m torch.distributed.launch --use-env --nnodes 2 --master_addr a t.py", {}, (2, None, "a", 29500)),
        ("python -m torch.distributed.run -m --nnodes 2:2 --rdzv-backend c10d --rdzv-endpoint a t", {}, (2, None, "a", 29400)),
        (f"{C10D_LINE} [fd00::1]:5 --node-rank 1 t.py", {}, (2, None, "fd00::1", 5)),
        ("env PET_NNODES=2 PET_MASTER_ADDR=a torchrun t.py", {"PET_NNODES": "3"}, (2, None, "a", 29500)),
        ("torchrun t.py", {"PET_NNODES": "2:2", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "a:5"}, (2, None, "a", 5)),
        ("bash job.sh", {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "a"}, (2, 1, "a", 29500)),
        ("torchrun --nnodes 2 --node-rank 0 t.py", {}, (2, 0, "127.0.0.1", 29500)),
        ("torchrun --nnodes 2 --node-rank 1 --master-addr a t.py", SLURM_SINGLE_TASK, (2, 1, "a", 29500)),
        ("torchrun --nnodes 2 --node-rank 0 --master-addr a t.py", SLURM_STEP, (2, 0, "a", 29500)),
        ("torchrun --nnodes 2 --master-addr a t.py", SLURM_TASK_PER_NODE, (2, 1, "a", 29500)),
        ("torchrun --nnodes 2 t.py", SLURM_TASK_PER_NODE, (2, 1, "n08", derive_port("7", 3))),
        ("torchrun --nnodes {nnodes} t.py", SLURM_TASK_PER_NODE, (2, 1, "n08", derive_port("7", 3))),
        ("torchrun --nnodes 1 t.py", SLURM_TASK_PER_NODE, (1, 0, "127.0.0.1", derive_port("7", 3))),
        ("torchrun --rdzv-backend c10d --rdzv-endpoint localhost:0 t.py", SLURM_TASK_PER_NODE, (1, 0, "127.0.0.1", derive_port("7", 3))),
        ("nice /opt/bin/torchrun --standalone t.py", SLURM_BATCH, (1, 0, "127.0.0.1", derive_port("7"))),
        ("torchrun --new 5 --nnodes 2 '--newer=[a] b' --master-addr a --new-switch t.py --new 1", {}, (2, None, "a", 29500)),
        ("torchrun --new-switch --nnodes 2 --master-addr a --new '[a] b' -m t", {}, (2, None, "a", 29500)),
        ("torchrun --nnodes 2 --rdzv-backend c10d --master-addr a --master-port 5 t.py", {}, (2, None, "a", 5)),
        ("torchrun --nproc-per-node 8 train.py --nnodes 9", {}, (1, 0, "127.0.0.1", 29500)),
    ],
)  # fmt: skip
def test_a_command_gives_its_size_rank_and_endpoint(line, environ, expected):
    detected = detect_from_command(line, environ, {})[1]
    assert (
        detected.ranks.size,
        detected.ranks.rank,
        detected.endpoint.hosts[0],
        detected.endpoint.port,
        detected.uncertainty,
    ) == (
        *expected,
        None,
    )


@pytest.mark.parametrize(
    ("line", "environ"),
    [
        ("bash job.sh", {}),
        ("bash job.sh", SLURM_SINGLE_TASK),
        ("bash job.sh", SLURM_BATCH),
        ("bash job.sh", {"PET_NNODES": "1"}),
        ("bash job.sh", {"NNODES": "1:4"}),
        ("bash -c 'torchrun --nnodes 2 --master-addr $A t.py'", {}),
        ("accelerate launch --config_file two.yaml t.py", {}),
        ("conda run -n e torchrun t.py", {}),
        ("./torchrun.sh t.py", {}),
        ("python submit.py --launcher torchrun job.yaml", {}),
        ("torchrun --nnodes many t.py", {}),
        ("torchrun --nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint a t.py", SLURM_TASK_PER_NODE),
        ("torchrun t.py", {"PET_NNODES": "1:4", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "a"}),
        ("torchrun --nnodes 2 --rdzv-backend etcd --rdzv-endpoint a t.py", {}),
        (f"{C10D_LINE} path --rdzv-conf store_type=file t.py", {}),
    ],
)
def test_an_uncertain_launch_has_a_reason_and_advice(line, environ):
    detected = detect_from_command(line, environ, {})[1]
    uncertainty = detected if isinstance(detected, launch.UnknownLaunch) else detected.uncertainty
    assert uncertainty.reason and uncertainty.advice


@pytest.mark.parametrize(
    ("line", "keywords", "expected"),
    [
        (f"{C10D_LINE} a --rdzv-id 7 t.py", {}, "7"),
        ("torchrun --nnodes 2 --master-addr a t.py", {}, "none"),
        ("torchrun --rdzv-id 7 t.py", NODE_OPTIONS, "7"),
        ("torchrun --standalone --rdzv-id 7 t.py", NODE_OPTIONS, ""),
        ("bash job.sh", NODE_OPTIONS, ""),
    ],
)
def test_the_id_that_the_agents_must_share(line, keywords, expected):
    assert detect_from_command(line, {}, keywords)[1].agent.rdzv_id == expected


@pytest.mark.parametrize(
    ("flags", "is_local", "forwarded", "is_leader"),
    [
        ("", True, None, None),  # as the address's owner, it leads anyway
        ("", False, True, True),
        ("--node-rank 0", False, None, None),  # c10d ignores that, so the host may be a node that has yet to join
        ("--rdzv-conf is_host=True", False, None, True),
        ("--rdzv-conf is_host=1", False, False, None),
        ("--rdzv-conf is_host=0", True, None, False),
    ],
)
def test_the_leader_under_c10d(monkeypatch, flags, is_local, forwarded, is_leader):
    monkeypatch.setattr(master_lookup, "is_local_host", lambda host: is_local)
    monkeypatch.setattr(master_lookup, "is_forwarded_here", lambda *args, **kwargs: forwarded)
    assert detect_from_command(f"{C10D_LINE} a {flags} t.py", {}, {})[1].endpoint.is_leader is is_leader


@pytest.mark.parametrize("flags", ["--master-addr a --master-port 295000", "--rdzv-endpoint a:70000"])
def test_a_port_that_is_too_high_is_named(flags):
    with pytest.raises(UsageError, match="must be an integer from 0 to 65535"):
        detect_from_command(f"torchrun --nnodes 2 {flags} t.py", {}, {})


@pytest.mark.parametrize(
    "value", ["$((A * B))", "$(nvidia-smi -L | wc -l)", "$(expr $(nproc) / 2 || true)", "`wc -l <x`"]
)
def test_a_substitution_in_a_script_does_not_hide_the_flags_after_it(value):
    script = f'eval "$(netpick env)"; $(which torchrun) --nproc-per-node={value} --node-rank 1 t.py'
    (torchrun,) = commands.Command(caller=("bash", "-c", script)).find_torchruns_in_scripts()
    assert torchrun.flags.keys() == {"nproc_per_node", "node_rank"}


def test_flags_go_after_torchruns_own():
    command = commands.parse_command(["torchrun", "--rdzv-conf", "a=1", "--", "t.py", "-x"], {})
    assert command.render_words({}, ["--new"]) == ["torchrun", "--rdzv-conf", "a=1", "--new", "--", "t.py", "-x"]


def test_an_ipv6_master_gets_brackets_before_a_port():
    line = "x tcp://{master_addr}:{master_port} {master_addr}:7 [{master_addr}]:7 {master_addr}"
    words = commands.parse_command(line.split(), {}).render_words({"master_addr": "fd00::1", "master_port": "29500"})
    assert words == ["x", "tcp://[fd00::1]:29500", "[fd00::1]:7", "[fd00::1]:7", "fd00::1"]


def test_random_lines_are_parsed_as_torch_parses_them(monkeypatch):
    from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config, parse_rendezvous_endpoint
    from torch.distributed.run import get_args_parser, get_rdzv_endpoint, parse_min_max_nnodes

    values = {
        "nnodes": ["1", "2", "3:3", "1:4"], "rdzv_backend": ["c10d", "static"], "rdzv_conf": ["a=1", " a = b=c , is_host=0"],
        "rdzv_endpoint": ["a:5", "a", "10.0.0.1:7", "[fd00::1]", "[fd00::1]:8"], "master_addr": ["b", "fd00::2"],
        "start_method": ["fork"], "numa_binding": ["node"], "standalone": ["0", "1"],
    }  # fmt: skip
    flags = [action for action in get_args_parser()._actions if action.option_strings]
    actions = [action for action in flags if action.dest not in ("help", "print_completion")]  # these start no job
    rendezvous_actions = [action for action in actions if action.dest.startswith(("nnodes", "rdzv", "master", "node"))]
    generator, accepted_count = random.Random(1), 0
    for _ in range(300):
        words = []
        for action in generator.choices(actions, k=generator.randrange(4)) + generator.choices(
            rendezvous_actions, k=generator.randrange(4)
        ):
            flag, value = (
                generator.choice(action.option_strings),
                generator.choice(values.get(action.dest, ["1", "23"])),
            )
            flag = flag[: generator.randrange(3, len(flag) + 1)] if len(flag) > 3 and generator.random() < 0.3 else flag
            words += [flag] if action.nargs == 0 else generator.choice([[flag, value], [f"{flag}={value}"]])
        script = ["t.py", *generator.choice([[], ["--nnodes", "9"], ["-m", "--", "x"]])]
        words += generator.choice([[], [], ["--"]]) + script
        names = generator.sample(
            [*(action.dest for action in rendezvous_actions), "standalone"], k=generator.randrange(3)
        )
        environ = {f"PET_{name.upper()}": generator.choice(values.get(name, ["4"])) for name in names}

        torch_args = None
        with monkeypatch.context() as patch, contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
            for name, value in environ.items():
                patch.setenv(name, value)
            torch_args = get_args_parser().parse_args(words)
        command = commands.parse_command(["nice", "torchrun", *words], environ)
        agent, case = command.torchrun, (words, environ)
        assert agent.is_on_command_line == (torch_args is not None), case
        if torch_args is None:
            continue
        accepted_count += 1
        assert command.words[command.flags_end] in (torch_args.training_script, "--"), case
        assert (agent.is_standalone, agent.get("rdzv_id") or "none") == (torch_args.standalone, torch_args.rdzv_id), (
            case
        )
        assert (agent.get_node_rank() or 0, agent.rdzv_conf) == (
            torch_args.node_rank,
            _parse_rendezvous_config(torch_args.rdzv_conf),
        ), case
        if torch_args.standalone:
            continue
        assert agent.backend == torch_args.rdzv_backend, case
        min_nodes, max_nodes = parse_min_max_nnodes(torch_args.nnodes)
        with contextlib.nullcontext() if min_nodes == max_nodes else pytest.raises(ValueError):
            assert (agent.get_nnodes() or 1) == min_nodes, case
        torch_args.master_port = torch_args.master_port or 29500
        host, port = parse_rendezvous_endpoint(get_rdzv_endpoint(torch_args), 29400)
        if agent.backend == "c10d" and not torch_args.rdzv_endpoint:
            continue  # torchrun ignores --master-addr here, so netpick makes it the endpoint
        if master := agent.get_master():
            assert (master.host, master.port or 29500) == (host, port), case
        else:
            assert host in ("localhost", "127.0.0.1"), case
    assert 150 < accepted_count < 300


@pytest.mark.parametrize(
    ("line", "is_launcher"),
    [
        ("time -p numactl -N 0 /opt/bin/torchrun t.py", True),
        ("A=1 apptainer exec --nv image.sif torchrun t.py", True),
        ("/opt/bin/python3.12 -X dev -m torch.distributed.run t.py", True),
        ("uv run python -m torch.distributed.run t.py", True),
        ("python submit.py --launcher torchrun job.yaml", False),
        ("python -c pass --launcher torchrun job.yaml", False),
        ("python submit.py --module torch.distributed.run job.yaml", False),
        ("env A=1 python submit.py torchrun job.yaml", False),
        ("./submit --launcher torchrun job.yaml", False),
        ("echo torchrun t.py", False),
    ],
)
def test_torchrun_is_the_launcher_only_where_it_is_executed(line, is_launcher):
    assert commands.parse_command(shlex.split(line), {}).torchrun.is_on_command_line == is_launcher


@pytest.mark.parametrize("line", ["torchrun --standalone t.py", "torchrun --nproc-per-node 2 t.py"])
def test_a_one_node_line_inside_a_worker_has_one_node(line):
    worker = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "5", "TORCHELASTIC_RUN_ID": "x"}
    assert detect_from_command(line, worker, {})[1].is_single_node


def test_a_standalone_line_has_one_node_whatever_it_inherits():
    environ = {**SLURM_TASK_PER_NODE, "NETPICK_NNODES": "2", "NNODES": "2"}
    assert detect_from_command("torchrun --standalone t.py", environ, {})[1].is_single_node
