"""Finds the host and port of the rendezvous store, and whether this process leads there."""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from netpick.launch import env_method, registry
from netpick.launch.registry import LaunchSources
from netpick.launch.spec import DEFAULT_PORT, LOOPBACK, LauncherInfo, StoreEndpoint, get_first_not_none
from netpick.launch.torchrun_settings import TORCHRUN_SETTINGS
from netpick.options import MasterAddress


def resolve_endpoint(sources: LaunchSources, info: LauncherInfo) -> StoreEndpoint:
    """Return the store's endpoint for the launch whose ranks `info` gives.

    The order is: the `master` option, a pending torchrun's settings, MASTER_ADDR and MASTER_PORT, the schedulers.
    """
    if info.launcher == TORCHRUN_SETTINGS and info.hosts and not sources.options.master:
        port = info.port or DEFAULT_PORT
        endpoint = StoreEndpoint(info.hosts, port, port, info.is_leader)
    else:
        endpoint = _resolve_from_environment(sources, info)
    first_hosts = (each.hosts[0] for each in sources.schedulers if each.hosts and (each.nnodes or 1) > 1)
    return replace(endpoint, first_scheduled_host=next(first_hosts, ""))


def _resolve_from_environment(sources: LaunchSources, info: LauncherInfo) -> StoreEndpoint:
    environ, master_option = sources.environ, sources.options.master
    spans_nodes = info.per_node and info.size != 1
    schedulers = registry.read_multi_node_schedulers(environ) if spans_nodes else sources.schedulers

    prefer_pet_variables = info.per_node and not info.size_is_upper_bound
    master = master_option or env_method.read_master(environ, prefer_pet_variables)
    exported_port = env_method.read_port(environ, prefer_pet_variables)
    stated_port = (master and master.port) or exported_port
    port = stated_port or get_first_not_none(*(scheduler.port for scheduler in schedulers)) or DEFAULT_PORT
    hosts, fallback_address = _select_hosts(master, info, [sources.pod] if sources.pod else schedulers)
    endpoint = StoreEndpoint(
        hosts,
        port,
        # The agent's store stays the job's store, whichever port netpick was given.
        job_port=(sources.has_agent_store and exported_port) or port,
        is_leader=None if info.rank is None else info.rank == 0,
        fallback_address=fallback_address,
    )

    if info.may_lack_exported_variables and not master_option:
        # Only the ranks on the launcher's own host may have MASTER_*, so all use the launcher's addresses and port.
        hosts, stated_port = tuple(dict.fromkeys((*hosts, *info.hosts))), None
        endpoint = replace(endpoint, hosts=hosts, port=info.port or port, leader_shares_port=True)
    elif info in schedulers and info.is_leader is not None and _strip_domains(hosts) == _strip_domains(info.hosts):
        endpoint = replace(endpoint, is_leader=info.is_leader)  # rank 0 need not be on the scheduler's first node
    is_stated = bool(stated_port or master_option)
    return replace(endpoint, port_is_derived=_may_job_skip_port(sources, info, endpoint.port, is_stated))


def _select_hosts(
    master: MasterAddress | None, info: LauncherInfo, schedulers: Sequence[LauncherInfo]
) -> tuple[tuple[str, ...], str]:
    """Return the names of the store's host, and an address to try if they do not resolve."""
    if master:
        return master.hosts, ""
    if info.per_node and info.size == 1:  # the scheduler's first node may be running another job
        return (LOOPBACK,), ""
    return next(((each.hosts, each.fallback_address) for each in schedulers if each.hosts), ((), ""))


def _may_job_skip_port(sources: LaunchSources, info: LauncherInfo, port: int, is_stated: bool) -> bool:
    """Return whether the job may never use `port`, as a script with its own tcp:// URL does not."""
    torchrun = sources.torchrun
    if torchrun and torchrun.backend == "c10d" and torchrun.get("rdzv_endpoint"):
        with contextlib.suppress(ValueError):
            rdzv_endpoint = torchrun.get_master()
            return rdzv_endpoint is not None and rdzv_endpoint.port != port
    if info.rank is None:  # only the rendezvous on this port can assign a rank
        return False
    return not is_stated and not (torchrun and torchrun.is_on_command_line)


def _strip_domains(hosts: Sequence[str]) -> list[str]:
    return [host.partition(".")[0].lower() for host in hosts]
