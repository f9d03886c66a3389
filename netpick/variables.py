"""The table of environment variables that netpick reads, sets or forwards. A new variable needs one row here."""

import enum
import fnmatch
import functools
import re
from collections.abc import Callable

from msgspec import Struct

from netpick.model import addresses

APPLIED_STATE_VARIABLE = "NETPICK_CHOICE"
NODE_NAME_VARIABLE = "NETPICK_NODE_NAME"
DEBUG_VARIABLE = "NETPICK_DEBUG"
HOST_IP_VARIABLES = ("VLLM_HOST_IP", "SGLANG_HOST_IP")
CONTAINER_PREFIX = re.compile("^(APPTAINER|SINGULARITY)ENV_")  # such a variable is set inside the container
MAX_STREAMS = 16  # NCCL's limit on NCCL_SOCKET_NTHREADS


class Forwarding(enum.Enum):
    """What `--hosts` does with the terminal's value of a variable."""

    ON_REQUEST = enum.auto()  # forwarded only if --env names it
    AS_DEFAULT = enum.auto()  # forwarded, and the node's login environment takes precedence
    AS_OVERRIDE = enum.auto()  # forwarded, and takes precedence
    WITH_PYTHON = enum.auto()  # as AS_OVERRIDE, if the nodes run the terminal's Python
    PREPENDED = enum.auto()  # a search path that goes before the login's, if the nodes run the terminal's Python
    ONLY_LITERAL = enum.auto()  # names a local interface: forwarded only as --env NAME=VALUE
    NODE_LOCAL = enum.auto()  # one node's address or rank: never forwarded
    REPLACED = enum.auto()  # --hosts computes the value for each node


class Variable(Struct, frozen=True):
    """One row of the table.

    Attributes:
        pattern: The name, or a glob for a family of names.
        forwarding: What `--hosts` does with it.
        is_user_setting: Whether it configures a backend, so that each node reports its value to the leader.
        is_launch_output: Whether netpick may set it to describe the job's ranks or endpoint.
        validator: Returns whether the leader may assign a value. Without one, it may not assign the variable at all.
        lists_interfaces: Whether the value is a list of interfaces, which must exist on the node.
    """

    pattern: str
    forwarding: Forwarding = Forwarding.ON_REQUEST
    is_user_setting: bool = False
    is_launch_output: bool = False
    validator: Callable[[str], bool] | None = None
    lists_interfaces: bool = False


def _match_regex(regex: str) -> Callable[[str], bool]:
    return lambda value: re.fullmatch(regex, value, re.ASCII) is not None


def _is_stream_count(value: str) -> bool:
    return value in map(str, range(1, MAX_STREAMS + 1))


def _define_setting(pattern: str, validator: Callable[[str], bool] | None = None) -> Variable:
    return Variable(pattern, Forwarding.AS_DEFAULT, is_user_setting=True, validator=validator)


def _define_interface_list(name: str, forwarding: Forwarding = Forwarding.ONLY_LITERAL) -> Variable:
    return Variable(name, forwarding, is_user_setting=True, validator=_match_regex(".+"), lists_interfaces=True)


_RDMA_PORT = r"[\w.-]{1,64}(:-?\d{0,5}){0,3}"
_NCCL_NETWORK_FAMILIES = ("SOCKET", "NSOCKS", "NET", "IB", "MIN", "MAX", "TOPO", "GRAPH", "P2P", "MNNVL")
_NCCL_PLUGIN_FAMILIES = ("GPUDIRECTTCPX", "FASTRAK")
_NCCL_SETTINGS = [f"NCCL_{family}*" for family in (*_NCCL_NETWORK_FAMILIES, *_NCCL_PLUGIN_FAMILIES)]
_TORCH_FAMILIES = ("NCCL", "GLOO", "TCPSTORE", "DISTRIBUTED", "DIST", "FR", "ELASTIC")
_PYTHON_VARIABLES = ("PATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "VIRTUAL_ENV", "CONDA_PREFIX")

# The first row that matches a name applies.
VARIABLES = (
    # Backend settings that the leader may assign.
    _define_interface_list("NCCL_SOCKET_IFNAME"),
    _define_interface_list("GLOO_SOCKET_IFNAME"),
    _define_interface_list("TP_SOCKET_IFNAME"),
    _define_interface_list("TORCHCOMM_GLOO_INTERFACE", Forwarding.ON_REQUEST),
    _define_setting("NCCL_SOCKET_FAMILY", _match_regex("AF_INET6?")),
    _define_setting("NCCL_SOCKET_NTHREADS", _is_stream_count),
    _define_setting("NCCL_NSOCKS_PERTHREAD", _is_stream_count),
    _define_setting("NCCL_IB_HCA", _match_regex(rf"={_RDMA_PORT}(,{_RDMA_PORT}){{0,31}}")),
    _define_setting("NCCL_IB_GID_INDEX", _match_regex(r"-1|\d{1,4}")),
    Variable("NCCL_OOB_NET_IFNAME", Forwarding.ONLY_LITERAL, is_user_setting=True, validator=_match_regex(r"=\S+")),
    _define_setting("NCCL_NET", _match_regex("Socket")),
    _define_setting("NCCL_NET_PLUGIN", _match_regex("none")),
    # Backend settings that netpick only reads. No others leave a node, so a saved survey holds nothing unrelated.
    *(Variable(name, Forwarding.NODE_LOCAL, is_user_setting=True) for name in ("NCCL_COMM_ID", "NCCL_HOSTID")),
    *map(_define_setting, ("NCCL_ALGO", "NCCL_PROTO", "NCCL_BUFFSIZE")),
    Variable("TORCHCOMM_GLOO_HOSTNAME", is_user_setting=True),
    _define_setting("GLOO_DEVICE_TRANSPORT"),
    _define_setting("NCCL_OOB_NET_ENABLE"),
    *(Variable(f"{pattern}_IFNAME", Forwarding.ONLY_LITERAL, is_user_setting=True) for pattern in _NCCL_SETTINGS),
    *map(_define_setting, _NCCL_SETTINGS),
    # The job's ranks and endpoint.
    Variable("MASTER_ADDR", is_launch_output=True, validator=addresses.is_numeric),
    *(Variable(name, is_launch_output=True) for name in ("MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NNODES")),
    *(
        Variable(f"PET_{name}", is_launch_output=True)
        for name in ("NNODES", "MASTER_ADDR", "MASTER_PORT", "RDZV_ENDPOINT", "RDZV_CONF")
    ),
    *(
        Variable(name, Forwarding.NODE_LOCAL, is_launch_output=True)
        for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "PET_NODE_RANK", "PET_LOCAL_ADDR", *HOST_IP_VARIABLES)
    ),
    # netpick's own options.
    Variable("NETPICK", Forwarding.AS_OVERRIDE),  # the mode must be the same on all nodes
    *(Variable(name, Forwarding.REPLACED) for name in (APPLIED_STATE_VARIABLE, NODE_NAME_VARIABLE)),
    *(
        Variable(f"NETPICK_{name}", Forwarding.REPLACED)
        for name in ("MASTER", "NNODES", "NODE_RANK", "RANK", "WORLD_SIZE", "SAVE")
    ),
    Variable("NETPICK_*", Forwarding.AS_DEFAULT),
    # Variables that matter only to --hosts.
    Variable("*_IFNAME", Forwarding.ONLY_LITERAL),
    Variable("NCCL_RAS_ADDR", Forwarding.NODE_LOCAL),
    *(Variable(f"TORCH_{family}_*", Forwarding.AS_DEFAULT) for family in _TORCH_FAMILIES),
    *(
        Variable(pattern, Forwarding.AS_DEFAULT)
        for pattern in ("NCCL_*", "GLOO_*", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "USE_LIBUV")
    ),
    *(Variable(name, Forwarding.WITH_PYTHON) for name in _PYTHON_VARIABLES),
    *(Variable(name, Forwarding.PREPENDED) for name in ("PYTHONPATH", "LD_LIBRARY_PATH")),
)
LAUNCH_VARIABLES = frozenset(variable.pattern for variable in VARIABLES if variable.is_launch_output)
_UNLISTED = Variable("*")


@functools.lru_cache(1024)
def find_variable(name: str) -> Variable:
    """Return the first row whose pattern matches `name`, or a row with the defaults."""
    for variable in VARIABLES:
        # Comparing the prefix first avoids compiling every glob at each start.
        prefix, wildcard, _ = variable.pattern.partition("*")
        if name == variable.pattern or (
            wildcard and name.startswith(prefix) and fnmatch.fnmatchcase(name, variable.pattern)
        ):
            return variable
    return _UNLISTED
