"""Validates the settings that the leader sends. The store has no authentication, so anyone may have written them."""

from collections.abc import Iterator

from netpick.diagnostics.codes import Code
from netpick.errors import create_error
from netpick.host import interfaces
from netpick.job.c10d import LOCAL_ADDR_FLAG
from netpick.model import Diagnosis, NodeConfig, addresses
from netpick.node_name import get_node_name
from netpick.variables import find_variable


def validate_node_config(config: NodeConfig) -> None:
    """Raise `meeting-stranger` unless `config` holds only known variables, local interfaces and numeric addresses."""
    if problem := next(_find_problems(config), None):
        lines = ("An interface has just been removed, or another process is writing to this job's store.",)
        headline = f"rank 0 sent an invalid setting: {problem}."
        raise create_error(Diagnosis(Code.RENDEZVOUS_UNEXPECTED_PEER, headline, lines))


def _find_problems(config: NodeConfig) -> Iterator[str]:
    values = config.new_values
    for address in (config.master_addr, config.address, values.pop(LOCAL_ADDR_FLAG, "")):
        if address and not addresses.is_numeric(address):
            yield f"{address!r:.80} is not a numeric address"
    for name, value in values.items():
        variable = find_variable(name)
        if not variable.validator or not variable.validator(value):
            yield f"{name:.80}={value!r:.80} is not a value that netpick sets"
        elif variable.lists_interfaces:
            interface_names = set(filter(None, value.removeprefix("=").split(",")))
            if not interfaces.has_interfaces(interface_names):
                yield f"{name}={value!r:.80} is not an interface of {get_node_name()}"
    for name, value in config.kept_variables.items():
        if not find_variable(name).validator or "\n" in value:
            yield f"{name:.80}={value!r:.80} is not a setting of {get_node_name()}"
