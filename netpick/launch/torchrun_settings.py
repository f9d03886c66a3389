"""The settings of a torchrun that is about to start. A flag takes precedence over its PET_* variable."""

import re
from collections.abc import Mapping

from msgspec import Struct

from netpick import options
from netpick.options import MasterAddress

TORCHRUN_SETTINGS = "torchrun's settings"
PLACEHOLDER = re.compile(r"(?<!\$)\{(node_rank|nnodes|master_addr|master_port)\}")  # ${nnodes} belongs to the shell
C10D_PORT = 29400
# As torchrun parses is_host.
_BOOLEANS = dict.fromkeys(["1", "true", "t", "yes", "y"], True) | dict.fromkeys(["0", "false", "f", "no", "n"], False)


class TorchrunSettings(Struct, frozen=True):
    """torchrun's settings, by its own names for them, such as `rdzv_id`.

    Attributes:
        is_on_command_line: Whether netpick has torchrun's command line, so that `flags` is complete.
        is_in_script: Whether the command is a shell script that has a torchrun line.
        is_unwrapped: Whether no wrapper, which could change its variables, precedes it on that line.
    """

    flags: Mapping[str, str] = {}
    variables: Mapping[str, str] = {}
    is_on_command_line: bool = False
    is_in_script: bool = False
    is_unwrapped: bool = False

    def get(self, name: str) -> str:
        """Return the setting `name`, or "" if it is unset or holds a placeholder for netpick to fill in."""
        value = self.flags.get(name, self.variables.get(name, ""))
        return "" if PLACEHOLDER.search(value) else value.strip()

    @property
    def is_standalone(self) -> bool:
        return self.get("standalone") not in ("", "0")

    @property
    def backend(self) -> str:
        """The rendezvous backend."""
        return "c10d" if self.is_standalone else self.get("rdzv_backend") or "static"

    @property
    def rdzv_conf(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in self.get("rdzv_conf").split(","))
        return {key.strip(): value.strip() for key, _, value in pairs if key.strip()}

    @property
    def is_host(self) -> bool | None:
        """c10d's `is_host`, or None if it is not set."""
        return _BOOLEANS.get(self.rdzv_conf.get("is_host", "").lower()) if self.backend == "c10d" else None

    @property
    def uses_tcp_store(self) -> bool:
        return self.backend in ("static", "c10d") and self.rdzv_conf.get("store_type", "tcp").lower() == "tcp"

    @property
    def may_restart(self) -> bool:
        """Whether these settings let it start its workers more than once."""
        return self.get("max_restarts") not in ("", "0") or len(set(self.get("nnodes").split(":"))) > 1

    @property
    def starts_workers_once(self) -> bool:
        return self.is_on_command_line and self.backend == "static" and not self.may_restart

    def get_nnodes(self) -> int | None:
        """Return the node count, or None if it is unset. Raises ValueError for a range."""
        if self.is_standalone:
            return 1
        min_nodes, _, max_nodes = self.get("nnodes").partition(":")
        if not min_nodes:
            return 1 if self.get("rdzv_endpoint").endswith(":0") else None  # no other node can know that port
        if options.parse_nnodes(min_nodes) != options.parse_nnodes(max_nodes or min_nodes):
            raise ValueError("is a range")
        return options.parse_nnodes(min_nodes)

    def get_master(self) -> MasterAddress | None:
        """Return --rdzv-endpoint, or else --master-addr with its port. Raises ValueError if it is malformed."""
        if endpoint := self.get("rdzv_endpoint"):
            host, colon, port = endpoint.rpartition(":")
            if not colon or endpoint.endswith("]"):
                host, port = endpoint, str(C10D_PORT)
            return MasterAddress(
                options.parse_host_port(host).host,
                options.parse_named_value("--rdzv-endpoint's port", port, options.parse_port),
            )
        if master_addr := self.get("master_addr"):  # c10d ignores it, so netpick passes it on as the endpoint
            return MasterAddress(options.parse_host_port(master_addr).host, self.get_master_port())
        return None

    def get_master_port(self) -> int | None:
        port = self.get("master_port")
        return options.parse_named_value("--master-port", port, options.parse_port) if port else None

    def get_node_rank(self) -> int | None:
        return options.parse_node_rank(self.get("node_rank")) if self.get("node_rank") else None

    def get_nproc_per_node(self) -> int:
        """Return --nproc-per-node, or 0 if it is not a number, as with `gpu`."""
        try:
            return options.parse_world_size(self.get("nproc_per_node"))
        except ValueError:
            return 0

    def get_shared_rdzv_id(self, nnodes: int) -> str:
        """Return the --rdzv-id that all `nnodes` agents must share, or "" if none is known to be needed."""
        if not self.is_on_command_line or nnodes == 1 or not self.may_span(nnodes):
            return ""
        return self.get("rdzv_id") if "rdzv_id" in {**self.variables, **self.flags} else "none"

    def states_one_node(self) -> bool:
        """Return whether no hidden flag or variable can override torchrun's default of one node."""
        return self.is_unwrapped or (self.is_on_command_line and self.may_span(1) and not self.may_span(2))

    def may_span(self, nnodes: int) -> bool:
        """Return whether it would form one job of `nnodes` nodes if PET_NNODES had that value."""
        other_variables = {name: value for name, value in self.variables.items() if name != "nnodes"}
        try:
            return TorchrunSettings(self.flags, other_variables).get_nnodes() in (None, nnodes)
        except ValueError:
            return True

    def lacks_node_rank(self) -> bool:
        return self.backend == "static" and not self.get("node_rank")

    def specifies_nodes_and_master(self) -> bool:
        has_master = bool(self.get("rdzv_endpoint") or self.get("master_addr"))
        return self.is_standalone or (has_master and bool(self.get("nnodes")))


def read_pet_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the PET_* variables of `environ` by the names of torchrun's settings."""
    return {name.removeprefix("PET_").lower(): value for name, value in environ.items() if name.startswith("PET_")}
