"""Builds the one list of edits to a job: the leader's edits for the network, and whatever the launch lacks."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from netpick.backends import gloo
from netpick.diagnostics.codes import Code
from netpick.host import interfaces
from netpick.host.gpus import count_visible_gpus
from netpick.job.container_edits import ENV_FLAG, build_container_edits
from netpick.job.joining import Job
from netpick.job.torchrun_edits import MISSING_REASON, build_torchrun_edits
from netpick.launch.command import Command
from netpick.launch.containers import find_container
from netpick.launch.spec import LOOPBACK
from netpick.launch.torchrun_settings import read_pet_variables
from netpick.model import Diagnosis, Edit, NodeConfig, addresses
from netpick.output import log
from netpick.variables import HOST_IP_VARIABLES, LAUNCH_VARIABLES


def build_launcher_edits(job: Job, command: Command | None, config: NodeConfig) -> list[Edit]:
    """Return every variable and flag to change in this process. `configure()` passes no `command`."""
    ranks, rank_info = job.launch.ranks, config.rank_info
    if command is None:
        others_may_join = ranks.size_is_upper_bound and rank_info.nnodes < ranks.size
        return [*_get_network_edits(config, others_may_join), *_build_env_method_edits(job, config)]
    edits = _build_command_edits(job, command, config)
    return edits + build_container_edits(job.environ, command, config, edits)


def _build_command_edits(job: Job, command: Command, config: NodeConfig) -> list[Edit]:
    """Return the variables and torchrun flags that `command` needs, regardless of any container."""
    ranks, rank_info = job.launch.ranks, config.rank_info
    if job.launch.uncertainty:  # a script's own ${MASTER_ADDR:-node0} must keep its default
        return _build_env_method_edits(job, config) if ranks.needs_export else []

    # The command was parsed with the PET_* variables of an earlier `netpick env`, which these edits replace.
    torchrun = replace(command.torchrun, variables=read_pet_variables(job.environ))
    network_edits = _get_network_edits(config, others_may_join=job.launch.agent.uses_c10d and torchrun.may_restart)
    edits = [edit for edit in network_edits if not edit.is_flag]
    if job.options.network_only:
        return [edit for edit in edits if edit.name not in LAUNCH_VARIABLES]
    if (not command.is_self_contained or torchrun.lacks_node_rank()) and not may_run_independently(job, command):
        edits += _build_env_method_edits(job, config, include_nodes=True)
    network_flags = [edit for edit in network_edits if edit.is_flag]
    if rank_info.nnodes == 1:
        return edits + network_flags
    edits += build_torchrun_edits(job, command, torchrun, get_placeholder_values(job, config), network_flags)
    return edits + _build_host_ip_edits(job.environ, config)


def may_run_independently(job: Job, command: Command) -> bool:
    """Return whether only a pod's variables suggest that `command` spans nodes.

    Each pod may then run a job of its own, whose default MASTER_ADDR must not be replaced with the leader's.
    """
    has_node_count = bool(job.environ.get("NNODES") or command.torchrun.get("nnodes"))
    return job.launch.is_pod_group and not has_node_count and not command.reads_launch


def get_placeholder_values(job: Job, config: NodeConfig) -> dict[str, str]:
    """Return the job's nodes and master under torchrun's names for them, which the placeholders have too."""
    endpoint = job.launch.endpoint
    return {
        "nnodes": str(config.rank_info.nnodes),
        "node_rank": str(config.rank_info.node_rank),
        "master_addr": config.master_addr or (endpoint.hosts[0] if endpoint.hosts else LOOPBACK),
        "master_port": str(config.master_port or endpoint.job_port),
    }


def render_command(job: Job, command: Command, config: NodeConfig) -> list[str]:
    """Return `command`'s words with the placeholders filled in, and the flags among `config.edits` added."""
    torchrun_edits = [edit for edit in config.edits if edit.is_flag and edit.name != ENV_FLAG]
    # Every release of torchrun accepts its flags with underscores.
    flags = [f"--{edit.name[2:].replace('-', '_')}={edit.new}" for edit in torchrun_edits]
    words = command.render_words(get_placeholder_values(job, config), flags)
    env_options = [word for edit in config.edits if edit.name == ENV_FLAG for word in (ENV_FLAG, edit.new)]
    if env_options and (container := find_container(words)):
        words[container.options_start : container.options_start] = env_options
    return words


def _get_network_edits(config: NodeConfig, others_may_join: bool) -> list[Edit]:
    """Return `config.edits`. With `others_may_join`, Gloo gets one interface, as a later node has by default."""
    return [
        replace(edit, new=gloo.format_ifname_value(edit.new.split(",")[:1]))
        if others_may_join and edit.name == gloo.IFNAME_VARIABLE and edit.new
        else edit
        for edit in config.edits
    ]


def _build_env_method_edits(job: Job, config: NodeConfig, include_nodes: bool = False) -> list[Edit]:
    """Return the missing variables that `init_process_group` reads. `include_nodes` adds NNODES and NODE_RANK."""
    environ, ranks, master_option = job.environ, job.launch.ranks, job.options.master
    values = get_placeholder_values(job, config)
    numbers = _get_rank_variables(job, config) if ranks.needs_export else {}
    asks_for_free_port = environ.get("MASTER_PORT", "").strip() == "0" and not (master_option and master_option.port)
    if not asks_for_free_port:
        numbers["MASTER_PORT"] = int(values["master_port"])
    if include_nodes or (ranks.per_node and ranks.size > 1):  # without it, Lightning takes every node for node 0
        numbers["NODE_RANK"] = config.rank_info.node_rank
    if include_nodes:
        numbers["NNODES"] = config.rank_info.nnodes
    edits = [
        Edit(name, environ.get(name), str(number), MISSING_REASON)
        for name, number in sorted(numbers.items())
        if not re.fullmatch(rf"\s*0*{number}\s*", environ.get(name, ""))  # an equal number keeps its text
    ]

    master_addr = environ.get("MASTER_ADDR")
    is_set_by_leader = "MASTER_ADDR" in {*config.new_values, *config.kept_variables}
    is_overridden = master_option is not None and master_addr not in job.launch.endpoint.hosts
    if not is_set_by_leader and (is_overridden or not (master_addr or "").strip()):
        edits.append(Edit("MASTER_ADDR", master_addr, values["master_addr"], "it is the address of rank 0"))
    return edits


def _get_rank_variables(job: Job, config: NodeConfig) -> dict[str, int]:
    environ, ranks, rank_info = job.environ, job.launch.ranks, config.rank_info
    numbers = {"RANK": ranks.rank or 0, "WORLD_SIZE": ranks.size}
    # A node's only task may spawn one rank for each GPU, and scripts do that only while LOCAL_RANK is unset.
    may_spawn_ranks = rank_info.local_size == 1 and count_visible_gpus(environ) > 1
    knows_local_rank = ranks.local_rank is not None or rank_info.local_size > 0
    if not environ.get("LOCAL_RANK") and knows_local_rank and not may_spawn_ranks:
        numbers["LOCAL_RANK"] = rank_info.local_rank if ranks.local_rank is None else ranks.local_rank
    if rank_info.local_size and not environ.get("LOCAL_WORLD_SIZE"):
        numbers["LOCAL_WORLD_SIZE"] = rank_info.local_size
    return numbers


def _build_host_ip_edits(environ: Mapping[str, str], config: NodeConfig) -> list[Edit]:
    """Set the variables that vLLM and SGLang bind to `config.address`, if they are unset or cannot work."""
    address = config.address
    if not address or addresses.is_local_only(address):
        return []
    edits = []
    for name in HOST_IP_VARIABLES:
        preset = environ.get(name, "").strip()
        if not preset:
            edits.append(Edit(name, environ.get(name), address, "it is this node's address on the chosen network"))
        elif problem := _check_host_ip(preset, config):
            edits.append(Edit(name, environ[name], address, f"it {problem}"))
            lines = (f"It was replaced with {address}. Leave it unset, or give each node its own on that network.",)
            log.warn(Diagnosis(Code.NETWORK_PRESET, f"{name}={preset} {problem}.", lines))
    return edits


def _check_host_ip(host: str, config: NodeConfig) -> str:
    """Return why the other nodes cannot reach a server that binds `host`, or "" if nothing shows that."""
    resolved = set(interfaces.resolve_hostname(host.strip("[]")))
    if not resolved or config.address in resolved:
        return ""
    if resolved <= set(config.failed_addresses):
        return "is on a network that does not connect all nodes"
    is_bindable = any(address in ("0.0.0.0", "::") or interfaces.is_local_address(address) for address in resolved)
    return "" if is_bindable else "is not an address of this node"
