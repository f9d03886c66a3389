"""The variables of torch's env:// init method, and their per-node counterparts NNODES and NODE_RANK."""

from collections.abc import Callable, Mapping

from netpick import options
from netpick.errors import UsageError
from netpick.launch.spec import LauncherInfo, is_loopback_host
from netpick.options import MasterAddress, read_variable

RANK_VARIABLES = "RANK and WORLD_SIZE"
_PARSERS = {"RANK": options.parse_rank, "WORLD_SIZE": options.parse_world_size, "NODE_RANK": options.parse_node_rank}
_MAX_DIGITS = 9


class MalformedVariableError(UsageError):
    """One of these variables cannot be parsed, which matters only if the job reads it."""


def _parse_variable[T](environ: Mapping[str, str], name: str, parse: Callable[[object], T]) -> T | None:
    try:
        return read_variable(environ, name, parse)
    except UsageError as error:
        raise MalformedVariableError(error.diagnosis) from None


def read_rank_variables(environ: Mapping[str, str]) -> LauncherInfo | None:
    """Return what RANK and WORLD_SIZE say, or None unless both are set."""
    rank = read_number(environ, "RANK")
    size = None if rank is None else read_number(environ, "WORLD_SIZE")
    if not size:
        return None
    return LauncherInfo(
        RANK_VARIABLES,
        size,
        rank,
        local_rank=read_optional_number(environ, "LOCAL_RANK"),
        local_size=_parse_variable(environ, "LOCAL_WORLD_SIZE", options.make_integer_parser(0, 2**32)),
    )


def read_node_variables(environ: Mapping[str, str]) -> LauncherInfo | None:
    """Return what NNODES and NODE_RANK say, or None unless NNODES is a number."""
    try:
        nnodes = read_variable(environ, "NNODES", options.parse_nnodes)
    except UsageError:  # scripts also keep a range for torchrun in it
        return None
    if not nnodes:
        return None
    node_rank = read_number(environ, "NODE_RANK")
    return LauncherInfo("NNODES", nnodes, node_rank, per_node=True, nnodes=nnodes, node_rank=node_rank)


def read_lightning_variables(environ: Mapping[str, str]) -> LauncherInfo | None:
    """Recognize the first process on a node of a Lightning job, which has no RANK and starts the node's other ranks.

    Lightning ignores WORLD_SIZE, and its manual has said both that it counts nodes and that it counts ranks.
    """
    if "LOCAL_RANK" in environ:  # one of the other ranks
        return None
    size, node_rank = read_number(environ, "WORLD_SIZE"), read_number(environ, "NODE_RANK")
    if not size or node_rank is None or size <= max(node_rank, 1):
        return None
    master = read_master(environ, prefer_pet_variables=False)
    if not master or is_loopback_host(master.host):
        return None
    return LauncherInfo("NODE_RANK and WORLD_SIZE", size, node_rank, per_node=True, size_is_upper_bound=True)


def read_number(environ: Mapping[str, str], name: str) -> int | None:
    """Parse RANK, WORLD_SIZE or NODE_RANK. -1 counts as unset, since many scripts use it for "not distributed"."""
    return None if environ.get(name, "").strip() == "-1" else _parse_variable(environ, name, _PARSERS[name])


def read_optional_number(environ: Mapping[str, str], name: str) -> int | None:
    """Parse a variable that the job may never read, so that a malformed value counts as unset."""
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) <= _MAX_DIGITS else None


def read_master(environ: Mapping[str, str], prefer_pet_variables: bool) -> MasterAddress | None:
    return _parse_variable(environ, _select_name(environ, "MASTER_ADDR", prefer_pet_variables), options.parse_master)


def read_port(environ: Mapping[str, str], prefer_pet_variables: bool) -> int | None:
    return _parse_variable(environ, _select_name(environ, "MASTER_PORT", prefer_pet_variables), options.parse_port)


def _select_name(environ: Mapping[str, str], name: str, prefer_pet_variables: bool) -> str:
    return f"PET_{name}" if prefer_pet_variables and environ.get(f"PET_{name}", "").strip() else name
