"""Reads the variables that a LeaderWorkerSet's webhook adds to each pod of a group."""

import socket
from collections.abc import Mapping

from netpick.launch.env_method import read_optional_number
from netpick.launch.spec import LauncherInfo, build_pod_info


def read_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    leader, size = environ.get("LWS_LEADER_ADDRESS", "").strip(), read_optional_number(environ, "LWS_GROUP_SIZE")
    if not leader or not size:
        return None
    index = read_optional_number(environ, "LWS_WORKER_INDEX")
    if index is None:  # before release 0.6
        index = _parse_index(socket.gethostname().partition(".")[0], leader.partition(".")[0])
    return None if index is None else build_pod_info("LeaderWorkerSet", size, index, leader)


def _parse_index(hostname: str, leader_hostname: str) -> int | None:
    """Return the index in `hostname`. A worker's host name is `leader_hostname`, a hyphen and its index."""
    if hostname == leader_hostname:
        return 0
    prefix, _, index = hostname.rpartition("-")
    return int(index) if prefix == leader_hostname and index.isdecimal() else None
