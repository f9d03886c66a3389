"""Derives the ranks and the endpoint from a pending torchrun's settings, which take precedence over the schedulers."""

from netpick.launch import env_method
from netpick.launch.registry import LaunchSources
from netpick.launch.spec import (
    DEFAULT_PORT,
    LOOPBACK,
    LauncherInfo,
    UnknownLaunch,
    get_first_not_none,
    is_loopback_host,
)
from netpick.launch.torchrun_settings import C10D_PORT, TORCHRUN_SETTINGS, TorchrunSettings
from netpick.options import MasterAddress

_USE_CONFIGURE_ADVICE = ("Call netpick.configure() in the script, which selects again after each restart.",)


def read_torchrun_info(sources: LaunchSources) -> LauncherInfo | UnknownLaunch | None:
    """Return the launch that `sources.torchrun` describes, or None if it leaves that to the other sources."""
    torchrun, options = sources.torchrun, sources.options
    if torchrun is None or not (torchrun.is_on_command_line or torchrun.variables):
        return None
    is_nested_without_nodes = sources.worker and "nnodes" not in torchrun.flags and not options.nnodes
    if torchrun.is_on_command_line and (torchrun.is_standalone or is_nested_without_nodes):
        return LauncherInfo(TORCHRUN_SETTINGS, 1, 0, per_node=True)
    if options.world_size or options.rank is not None:
        return None
    try:
        return _read_fixed_size_info(torchrun, sources)
    except ValueError:
        if options.nnodes:
            return None
        return UnknownLaunch("torchrun's settings give no fixed --nnodes and TCP endpoint", _USE_CONFIGURE_ADVICE)


def _read_fixed_size_info(torchrun: TorchrunSettings, sources: LaunchSources) -> LauncherInfo | None:
    """Raises ValueError if the node count is a range, or the nodes have no TCPStore at a known port."""
    options = sources.options
    nnodes = options.nnodes or torchrun.get_nnodes()
    if not nnodes and (own_master := torchrun.get_master()) and is_loopback_host(own_master.host):
        nnodes = 1  # an independent run, whatever else the scheduler has started
    if nnodes == 1 and not options.nnodes:
        return LauncherInfo(TORCHRUN_SETTINGS, 1, 0, per_node=True)
    if nnodes is None or nnodes == 1 or not torchrun.may_span(nnodes):
        return None
    if not torchrun.uses_tcp_store:
        raise ValueError("does not use a TCPStore")

    one_task_per_node = [info for info in sources.launchers if info.size == nnodes]
    node_rank = get_first_not_none(options.node_rank, torchrun.get_node_rank())
    if node_rank is None and not torchrun.get_master() and (one_task_per_node or not torchrun.get("nnodes")):
        return None  # it adds nothing to the other sources
    node_rank = get_first_not_none(
        node_rank,
        env_method.read_number(sources.environ, "NODE_RANK"),
        *(info.rank for info in one_task_per_node),
        *(info.node_rank for info in sources.launchers if info.nnodes == nnodes),
    )

    master = _find_master(torchrun, sources, is_scheduled=bool(one_task_per_node))
    if not master:
        return LauncherInfo(TORCHRUN_SETTINGS, nnodes, node_rank, per_node=True)
    is_static = torchrun.backend == "static"
    if options.node_rank is not None or (is_static and (node_rank is not None or options.master)):
        is_leader = None if node_rank is None else node_rank == 0
    else:
        is_leader = _elect_leader(torchrun, master, node_rank, is_master_option=options.master is not None)
        node_rank = 0 if is_leader else None  # c10d ignores --node-rank, so its value may be wrong
    return LauncherInfo(
        TORCHRUN_SETTINGS, nnodes, node_rank, per_node=True, hosts=master.hosts, port=master.port, is_leader=is_leader
    )


def _find_master(torchrun: TorchrunSettings, sources: LaunchSources, is_scheduled: bool) -> MasterAddress | None:
    """Return the address of torchrun's store, or None to leave it to MASTER_ADDR or the scheduler."""
    master_option = sources.options.master
    master = master_option or torchrun.get_master()
    if not master:
        if is_scheduled or env_method.read_master(sources.environ, prefer_pet_variables=False):
            return None
        if not (torchrun.is_on_command_line and torchrun.get("nnodes")):
            return None
        # torchrun's defaults, which work for node 0 and for several agents on one machine.
        return MasterAddress(LOOPBACK, C10D_PORT if torchrun.backend == "c10d" else torchrun.get_master_port())
    if master.port == 0:
        raise ValueError("has port 0, which only one node can know")
    if master.port or (not master_option and "master_addr" in torchrun.flags):  # torchrun ignores MASTER_PORT
        return master
    return master._replace(port=env_method.read_port(sources.environ, prefer_pet_variables=True))


def _elect_leader(
    torchrun: TorchrunSettings, master: MasterAddress, node_rank: int | None, is_master_option: bool
) -> bool | None:
    """Return whether this node hosts the store at `master`, where no node rank decides that.

    None leaves it to the node that owns the address.
    """
    from netpick.launch import master_lookup  # imports the network code

    if is_master_option:  # is_host refers to torchrun's endpoint, which may be another host
        claims_host = node_rank == 0
    elif torchrun.is_host is False:
        return False
    else:
        claims_host = bool(torchrun.is_host)
    if node_rank and not claims_host:
        return None
    if master_lookup.is_local_host(master.host):
        return True if claims_host else None
    is_forwarded = master_lookup.is_forwarded_here(
        master.host, master.port or DEFAULT_PORT, wait_for_service=claims_host or node_rank == 0
    )
    return True if is_forwarded or (claims_host and is_forwarded is None) else None
