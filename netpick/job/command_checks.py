"""Finds mistakes in the command of `netpick run` that no network selection can reveal."""

from collections.abc import Iterator, Mapping

from netpick.diagnostics.codes import Code
from netpick.errors import create_usage_error
from netpick.host import interfaces
from netpick.launch import Launch, master_lookup
from netpick.launch.command import Command
from netpick.launch.env_method import read_optional_number
from netpick.model import Diagnosis
from netpick.options import Options


def validate_master_flags(command: Command, options: Options) -> None:
    """Raise UsageError if a multi-node torchrun's flag for the master has no host, which torchrun rejects too."""
    torchrun = command.torchrun
    if options.master or torchrun.get("nnodes") in ("", "1") or torchrun.is_standalone:
        return
    name = "rdzv_endpoint" if torchrun.get("rdzv_endpoint") or torchrun.backend != "static" else "master_addr"
    value = torchrun.flags.get(name)
    is_empty_endpoint = name == "rdzv_endpoint" and not (value or "").strip()  # c10d then uses localhost
    if value is None or is_empty_endpoint or value.partition(":")[0].strip() or value.startswith("::"):
        return
    flag = f"--{name.replace('_', '-')}"
    raise create_usage_error(
        f"the master address is empty: torchrun was given {flag} {value!r:.80}.",
        "The variable or command substitution that should give it expanded to nothing on this node.",
        f"Give {flag} the address of node 0.",
    )


def find_size_contradictions(command: Command, launch: Launch, environ: Mapping[str, str]) -> Iterator[Diagnosis]:
    """Yield a warning for each sign that the job's size is not the one in `launch`."""
    if launch.ranks.size == 1 and (master := _find_remote_master(command)):
        headline = f"torchrun has no --nnodes, so it runs one node, but --master-addr {master} is another machine."
        lines = (
            "It will connect to that machine's store, and hang.",
            "Add --nnodes N and --node-rank I on every node.",
        )
        yield Diagnosis(Code.LAUNCH_NNODES, headline, lines)

    world_size = read_optional_number(environ, "WORLD_SIZE") or 0
    runs_script_directly = command.runs_program("python") and not command.torchrun.is_on_command_line
    is_sized_by_pet = launch.ranks.per_node and command.torchrun.get("nnodes") == str(launch.ranks.size)
    if runs_script_directly and is_sized_by_pet and "RANK" in environ and world_size > launch.ranks.size:
        headline = f"WORLD_SIZE={world_size}, but PET_NNODES={launch.ranks.size} and the command has no torchrun."
        lines = (
            f"Only {launch.ranks.size} processes were started. Unless the script starts the other ranks, it will hang.",
            "Start the script with torchrun, which reads the PET_* variables.",
        )
        yield Diagnosis(Code.LAUNCH_SIZE_UNMATCHED, headline, lines)


def _find_remote_master(command: Command) -> str:
    """Return the master of a static torchrun without --nnodes, if connections to it do not arrive at this node."""
    torchrun = command.torchrun
    # Without a port, a one-node torchrun ignores its master address.
    if not torchrun.is_on_command_line or torchrun.get("nnodes") or torchrun.backend != "static":
        return ""
    try:
        master = torchrun.get_master()
    except ValueError:
        return ""
    if not master or not master.port or not interfaces.resolve_hostname(master.host):
        return ""
    if master_lookup.is_local_host(master.host):
        return ""
    return "" if master_lookup.is_forwarded_here(master.host, master.port, wait_for_service=False) else master.host
