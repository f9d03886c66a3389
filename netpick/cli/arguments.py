"""Defines the flags and the help text. Values are validated in netpick.options, together with the Python keywords."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import netpick
from netpick.cli.shell_formats import FORMATS

SSH_FLAGS = ("hosts", "hostfile", "env", "python", "workdir", "ssh", "log_dir", "shutdown_timeout")
LIST_SYNTAX_HINT = "Separate hosts with commas and no spaces, as in --hosts gpu1,gpu2"
_JOB_ID_HELP = "{job} expands to the job ID"
_FORMAT_ALIASES = {"bash": "sh", "zsh": "sh", "pwsh": "powershell"}
_DESCRIPTION = """Select the best network that a PyTorch job's nodes share, and configure NCCL and Gloo to use it.
List the nodes with --hosts, or run the same command on every node."""
_EXIT_CODES_HELP = "exit codes: 0 success, 1 failure, 2 usage error"


class _Subcommand(NamedTuple):
    summary: str
    add_flags: Callable[[argparse.ArgumentParser], None]
    examples: tuple[str, ...]  # the first also appears in the top-level help


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`. As in argparse, --help and usage errors raise SystemExit."""
    parser_options: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    examples = _format_examples([subcommand.examples[0] for subcommand in _SUBCOMMANDS.values()])
    parser = argparse.ArgumentParser(
        "netpick", description=_DESCRIPTION, epilog=f"{examples}\n\n{_EXIT_CODES_HELP}", **parser_options
    )
    parser.add_argument("--version", action="version", version=f"netpick {netpick.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, subcommand in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=subcommand.summary,
            description=f"{subcommand.summary.capitalize()}.",
            epilog=_format_examples(subcommand.examples),
            **parser_options,
        )
        subparser.add_argument(
            "-v", "--verbose", action="store_true", help="log debug messages to stderr, like NETPICK_DEBUG=1"
        )
        subcommand.add_flags(subparser)

    args, unrecognized = parser.parse_known_args(argv)
    if unrecognized:  # argparse would print the top-level usage, which lists none of the subcommand's flags
        message = f"unrecognized arguments: {' '.join(unrecognized)}"
        if getattr(args, "hosts", None) and not unrecognized[0].startswith("-"):
            message += f"\n{LIST_SYNTAX_HINT}"
        subparsers.choices[args.subcommand].error(message)
    return args


def get_given_ssh_flags(args: argparse.Namespace) -> list[str]:
    """Return the ssh flags that the user gave. With any of them, this process only starts the nodes."""
    return [f"--{name.replace('_', '-')}" for name in SSH_FLAGS if getattr(args, name, None) is not None]


def find_env_format(argv: Sequence[str]) -> str:
    """Return the output format that `argv` requests from `env`, even if the other arguments are invalid."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    _add_format_flags(parser, nargs="?")
    args, _ = parser.parse_known_args([argument for argument in argv if not argument.startswith("--json=")])
    return args.format if args.format in FORMATS else "sh"


def _format_examples(examples: Sequence[str]) -> str:
    return "examples:\n" + "\n".join(f"  {example}" for example in examples)


def _normalize_format(text: str) -> str:
    name = text.strip().lower()
    return _FORMAT_ALIASES.get(name, name)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    _add_ssh_flags(parser, runs_job=True)
    _add_rendezvous_flags(parser, default_timeout="1800")
    _add_selection_flags(parser)
    parser.add_argument(
        "--network-only",
        action="store_true",
        help="for a site-wide torchrun wrapper: add no flags or rank variables, and fail only for --min-gbit",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- CMD", help="the command and its arguments")


def _add_env_flags(parser: argparse.ArgumentParser) -> None:
    _add_rendezvous_flags(parser, default_timeout="1800")
    _add_selection_flags(parser)
    _add_format_flags(parser, choices=FORMATS)
    parser.add_argument("--unset", action="store_true", help="undo an earlier `eval`, without a rendezvous")


def _add_bench_flags(parser: argparse.ArgumentParser) -> None:
    _add_report_flags(parser)
    _add_html_flag(parser)
    add = parser.add_argument_group("measurement").add_argument
    add("--duration", metavar="SECONDS", help="duration of each sample (default: until the throughput is stable)")
    add("--streams", metavar="N", help="parallel TCP streams per link (default: 1)")
    add("--peers", metavar="N", help="peers to test per node (default: all for up to 16 nodes, otherwise 4)")
    add("--all-pairs", action="store_true", help="test every pair of nodes, regardless of the cluster's size")
    add("--all-at-once", action="store_true", help="also send from all nodes concurrently, to test the switch")
    add("--min-gbit", metavar="X", help="exit with 1 if any link fails or is slower than X Gbit/s")
    add("--good-hosts", metavar="FILE", help="write the hosts that pass to FILE, in the format of --hostfile")
    add("--baseline", metavar="FILE", help="compare with a result from --save, and exit with 1 on a clear regression")
    add("--prometheus", metavar="FILE", help="write metrics to FILE, for node_exporter's textfile collector")
    add("--save", metavar="FILE", help=f"save the result for `netpick explain`; {_JOB_ID_HELP}")


def _add_doctor_flags(parser: argparse.ArgumentParser) -> None:
    _add_report_flags(parser)
    _add_selection_flags(parser)
    parser.add_argument(
        "--passive", action="store_true", help="only inspect the running job's connections, and send no test traffic"
    )
    parser.add_argument(
        "--min-busbw", metavar="GBPS", help="exit with 1 unless a real all-reduce reaches this bus bandwidth, in GB/s"
    )


def _add_explain_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE|CODE", help="a file written by --save, or a diagnosis code")
    new_file_help = "a later bench result to compare with FILE; exit with 1 on a clear regression"
    parser.add_argument("new_file", nargs="?", metavar="NEW", help=new_file_help)
    _add_json_flag(parser)
    _add_html_flag(parser)


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that doctor and bench share."""
    _add_ssh_flags(parser, runs_job=False)
    _add_rendezvous_flags(parser, default_timeout="120 on a terminal, otherwise 1800")
    _add_json_flag(parser)


def _add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _add_html_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="write bench's heat map as a self-contained HTML page")


def _add_format_flags(parser: argparse.ArgumentParser, **format_options: Any) -> None:
    add = parser.add_argument
    format_help = "output format (default: sh, which also suits bash and zsh)"
    add("--format", "--shell", type=_normalize_format, default="sh", help=format_help, **format_options)
    add("--json", dest="format", action="store_const", const="json", help="same as --format json")


def _add_ssh_flags(parser: argparse.ArgumentParser, runs_job: bool) -> None:
    add = parser.add_argument_group("launching over ssh").add_argument
    add("--hosts", metavar="LIST", action="append", help="the nodes in rank order, such as gpu1,me@gpu2 or node[0-3]")
    add("--hostfile", metavar="FILE", action="append", help="one node per line, as for DeepSpeed, MPI or Horovod")
    add("--env", metavar="NAME[=VALUE]", action="append", help="also forward this variable, or a glob such as 'HF_*'")
    add("--python", metavar="PATH", help="Python interpreter on the nodes (default: the local path)")
    add("--workdir", metavar="DIR", help="working directory on the nodes (default: the local path)")
    add("--ssh", metavar="COMMAND", help="login command, such as 'ssh -p 2222' (default: ssh)")
    if runs_job:
        add("--log-dir", metavar="DIR", help="also append each host's output to DIR/HOST.log")
        add("--shutdown-timeout", metavar="SECONDS", help="time between SIGTERM and SIGKILL for the job (default: 30)")


def _add_rendezvous_flags(parser: argparse.ArgumentParser, default_timeout: str) -> None:
    add = parser.add_argument_group("rendezvous (optional with --hosts, srun or mpirun)").add_argument
    add("--master", metavar="HOST[:PORT]", help="master address and port (default port: 29500)")
    add("--nnodes", metavar="N", help="number of nodes")
    node_rank_help = "this node's rank (default: 0 on the master, and the others in order of host name)"
    add("--node-rank", "--node_rank", metavar="I", help=node_rank_help)
    interfaces_help = "candidate interfaces, as globs and subnets; a leading ! excludes"
    add("--interfaces", metavar="LIST", action="append", help=interfaces_help)
    add("--timeout", metavar="SECONDS", help=f"time to wait for the other nodes (default: {default_timeout})")


def _add_selection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("network selection").add_argument
    add("--backend", metavar="nccl|gloo", help="backend to configure (default: nccl if every node has a GPU)")
    streams_help = (
        "TCP streams between two ranks (default: measured for NCCL, and 1 for Gloo); "
        "auto also measures for Gloo, and 1 disables tuning"
    )
    add("--streams", metavar="N|auto", help=streams_help)
    add("--min-gbit", metavar="X", help="exit with 1 if the job's network is slower than X Gbit/s")
    add("--override", action="store_true", default=None, help="ignore existing settings such as NCCL_SOCKET_IFNAME")
    save_help = f"save the probe results for `netpick explain`, on node 0 or locally with --hosts; {_JOB_ID_HELP}"
    add("--save", metavar="FILE", help=save_help)


_SUBCOMMANDS = {
    "run": _Subcommand(
        "select the network, then run a command with the variables set",
        _add_run_flags,
        (
            "netpick run --hosts node0,node1 -- torchrun --nproc-per-node 8 train.py",
            "netpick run --master node0 --nnodes 2 -- torchrun --nproc-per-node 8 train.py",
            "srun netpick run -- torchrun --nproc-per-node 8 train.py",
            "netpick run --master node0 --nnodes 2 -- ./train.sh {node_rank} {nnodes} {master_addr} {master_port}",
        ),
    ),
    "env": _Subcommand(
        "select the network, then print the variables",
        _add_env_flags,
        (
            'eval "$(netpick env --master node0 --nnodes 2)" && torchrun --nproc-per-node 8 train.py',
            "netpick env --master node0 --nnodes 2 --format docker > job.env",
            'eval "$(netpick env --unset)"',
        ),
    ),
    "bench": _Subcommand(
        "measure the throughput between the nodes",
        _add_bench_flags,
        (
            "netpick bench --hosts 'node[0-7]'",
            "netpick bench --hostfile rack --html rack.html",
            "netpick bench --hostfile rack --baseline last-week.json --prometheus netpick.prom",
            "netpick bench --master node0 --nnodes 8",
            "srun netpick bench --interfaces 'ens*' --min-gbit 9 --html links.html",
        ),
    ),
    "doctor": _Subcommand(
        "diagnose the nodes' networks, and suggest fixes",
        _add_doctor_flags,
        (
            "netpick doctor --hosts node0,node1",
            "netpick doctor --master node0 --nnodes 2 --save survey.json",
            "netpick doctor --hosts 'node[0-7]' --passive   # beside a job that hangs",
            "netpick doctor   # only this node",
        ),
    ),
    "explain": _Subcommand(
        "print the report from a saved file, or describe a diagnosis code",
        _add_explain_flags,
        ("netpick explain survey.json", "netpick explain last-week.json today.json", "netpick explain network-mtu"),
    ),
}
