"""Tells a torchrun that is about to start about the job's other nodes.

If torchrun is on the command line, netpick adds flags to it. Otherwise it sets PET_* variables. Flags are preferred
because workers inherit variables, and those hang an inner `torchrun --standalone`.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from netpick.job.joining import Job
from netpick.launch import master_lookup
from netpick.launch.command import Command
from netpick.launch.torchrun_settings import TorchrunSettings
from netpick.model import Edit, addresses

MISSING_REASON = "the launch does not give it"


def build_torchrun_edits(
    job: Job, command: Command, torchrun: TorchrunSettings, values: Mapping[str, str], network_flags: Sequence[Edit]
) -> list[Edit]:
    """Return the flags or PET_* variables that `torchrun` lacks.

    Args:
        values: The job's nnodes, node_rank, master_addr and master_port.
        network_flags: The leader's --local-addr, if any.
    """
    typed_flags = _find_typed_flags(job, command, torchrun, int(values["nnodes"]))
    if typed_flags is None:
        return []
    edits = [
        Edit(f"--{name.replace('_', '-')}", torchrun.get(name) or None, value, MISSING_REASON)
        for name, value in _find_missing_settings(job, torchrun, values, typed_flags).items()
    ]
    if torchrun.backend == "c10d" and _needs_is_host(job, torchrun, values):
        rdzv_conf = torchrun.get("rdzv_conf")
        reason = "torchrun does not recognize the endpoint as this node, so no agent would host the store"
        edits.append(Edit("--rdzv-conf", rdzv_conf or None, f"{rdzv_conf},is_host=1".removeprefix(","), reason))
    if not torchrun.get("local_addr"):
        edits += network_flags
    return edits if torchrun.is_on_command_line else [_convert_to_variable(edit) for edit in edits]


def _find_typed_flags(job: Job, command: Command, torchrun: TorchrunSettings, nnodes: int) -> set[str] | None:
    """Return the names of the flags that the job's torchrun has, or None if no torchrun should span `nnodes`."""
    if torchrun.is_on_command_line:
        return set(torchrun.flags) if torchrun.may_span(nnodes) and job.launch.ranks.size == nnodes else None
    if script_lines := list(command.find_torchruns_in_scripts()):
        # A script may collect its flags in a variable. In the caller of `env`, those could be netpick's own flags.
        text = " ".join(command.read_scripts()) if command.words else ""
        flags_in_text = {flag.replace("-", "_") for flag in re.findall(r"--(\w[\w-]*)", text)}
        multi_node_lines = [line for line in script_lines if line.may_span(nnodes)]
        return flags_in_text.union(*(line.flags for line in multi_node_lines)) if multi_node_lines else None
    # No torchrun was found. Variables would hang any `torchrun --standalone`, so they need a sign that they are wanted.
    has_other_launcher = command.has_placeholders or command.runs_program("python", "accelerate", "deepspeed")
    if not command.words:
        return None if has_other_launcher and job.environ.get("MASTER_ADDR") else set()
    return set() if torchrun.specifies_nodes_and_master() or (job.options.nnodes and not has_other_launcher) else None


def _find_missing_settings(
    job: Job, torchrun: TorchrunSettings, values: Mapping[str, str], typed_flags: set[str]
) -> dict[str, str]:
    """Return the settings, with their values, that `torchrun` needs in order to join the other nodes."""
    options = job.options
    option_values = {"nnodes": options.nnodes, "node_rank": options.node_rank, "master_addr": options.master}

    def is_missing(name: str) -> bool:
        """torchrun's flags take precedence over netpick's options, and those over PET_* variables."""
        variable = torchrun.get(name)
        is_overridden = option_values.get(name) is not None and variable != values[name]
        return name not in typed_flags and (not variable or is_overridden)

    if torchrun.backend == "c10d":
        endpoint = addresses.format_host_port(values["master_addr"], job.launch.endpoint.job_port)
        needed = {"nnodes": values["nnodes"], "rdzv_endpoint": endpoint}
        return {name: value for name, value in needed.items() if is_missing(name)}

    names = ["nnodes"]
    if torchrun.is_on_command_line or "rdzv_backend" not in typed_flags:
        names.append("node_rank")
    if is_missing("rdzv_endpoint"):
        names.append("master_addr")
        sets_master = is_missing("master_addr") or (torchrun.is_on_command_line and not torchrun.get("master_addr"))
        if sets_master or (options.master and options.master.port):  # otherwise torchrun's default port applies
            names.append("master_port")
    return {name: values[name] for name in names if is_missing(name)}


def _needs_is_host(job: Job, torchrun: TorchrunSettings, values: Mapping[str, str]) -> bool:
    """Return whether c10d's endpoint leads to this node, although torchrun would not recognize that."""
    host, launch = values["master_addr"], job.launch
    with contextlib.suppress(ValueError):
        if torchrun.get("rdzv_endpoint") and (endpoint := torchrun.get_master()):
            host = endpoint.host
    is_leaders_host = host == values["master_addr"] or (host in launch.endpoint.hosts and launch.ranks.per_node)
    hosts_store = values["node_rank"] == "0" if is_leaders_host else master_lookup.is_local_host(host)
    return hosts_store and "is_host" not in torchrun.rdzv_conf and not master_lookup.is_recognized_by_c10d(host)


def _convert_to_variable(flag: Edit) -> Edit:
    return replace(flag, name="PET_" + flag.name.removeprefix("--").replace("-", "_").upper())
