"""Passes netpick's variables into the container that a command starts, or warns that they do not arrive."""

import re
from collections.abc import Mapping, Sequence

from netpick.diagnostics.codes import Code
from netpick.launch.command import Command
from netpick.launch.containers import Container
from netpick.model import Diagnosis, Edit, NodeConfig
from netpick.model.text import format_list
from netpick.output import log
from netpick.variables import LAUNCH_VARIABLES

ENV_FLAG = "--env"
_REASON = "the container does not inherit the variable"
_ENDPOINT_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK")
_SHELL_INERT_VALUE = re.compile(r"[\w.,:=^%@/+\[\]-]*")  # Apptainer evaluates a value as a shell would


def build_container_edits(
    environ: Mapping[str, str], command: Command, config: NodeConfig, edits: Sequence[Edit]
) -> list[Edit]:
    """Return the prefixed variables or --env options that apply `edits` inside `command`'s container, if it has one.

    A value that the user gave the container stays. Global rank 0 warns about whatever cannot be passed.
    """
    values = _collect_values(environ, config, edits)
    container, is_in_script = command.find_container() if values else (None, False)
    if container is None:
        return []
    container_edits, warning = _pass_values(environ, container, is_in_script, values)
    if warning and config.rank_info.is_global_rank_zero and config.rank_info.nnodes > 1:
        log.warn(warning)
    return container_edits


def _collect_values(environ: Mapping[str, str], config: NodeConfig, edits: Sequence[Edit]) -> dict[str, str]:
    """Return the variables in `edits`, and those of the user in `environ` without which they would be incomplete."""
    values = {edit.name: edit.new for edit in edits if not edit.is_flag}
    if values.keys() & _ENDPOINT_VARIABLES:
        values = {name: environ[name] for name in _ENDPOINT_VARIABLES if name in environ} | values
    return config.kept_variables | values


def _pass_values(
    environ: Mapping[str, str], container: Container, is_in_script: bool, values: Mapping[str, str]
) -> tuple[list[Edit], Diagnosis | None]:
    """Return the edits that give `values` to `container`, and a warning if a network setting does not arrive."""
    program, prefixes = container.program, container.runtime.variable_prefixes
    if not container.shares_host_network:
        fix = "Add --network host" if container.runtime.isolates_network else "Remove --net"
        return [], Diagnosis(
            Code.LAUNCH_CONTAINER,
            f"{program} gives the container its own network, so netpick's variables were not passed to it.",
            (
                "The interfaces that netpick measured do not exist there.",
                f"{fix}, or run netpick inside the container.",
            ),
        )

    own_names = container.assigned_names | {
        name for name in values if any(environ.get(prefix + name, values[name]) != values[name] for prefix in prefixes)
    }
    passed = {
        name: value for name, value in values.items() if name not in own_names and _SHELL_INERT_VALUE.fullmatch(value)
    }
    if is_in_script and not prefixes:
        return [], _diagnose_script(program, [name for name in passed if name not in container.forwarded_names])

    if prefixes:
        names = [(prefix + name, value) for name, value in passed.items() for prefix in prefixes]
        edits = [Edit(name, None, value, _REASON) for name, value in names if name not in environ]
    else:
        edits = [Edit(ENV_FLAG, None, f"{name}={value}", _REASON) for name, value in passed.items()]
    omitted = [f"{name}={values[name]}" for name in values if name not in passed and name not in LAUNCH_VARIABLES]
    if not omitted:
        return edits, None
    return edits, Diagnosis(
        Code.LAUNCH_CONTAINER,
        f"{format_list(omitted)} was not passed to {program}.",
        (
            "The container has its own value, or the value has shell syntax, so the job may use another network.",
            "Remove the container's own setting, or run netpick inside the container.",
        ),
    )


def _diagnose_script(program: str, missing_names: Sequence[str]) -> Diagnosis | None:
    """Return a warning if a script's `program` line lacks a backend's variable among `missing_names`."""
    if not set(missing_names) - LAUNCH_VARIABLES:
        return None
    options = " ".join(f"{ENV_FLAG} {name}" for name in missing_names if name not in LAUNCH_VARIABLES)
    return Diagnosis(
        Code.LAUNCH_CONTAINER,
        f"a script starts {program}, which does not pass netpick's variables to the container.",
        ("The job may therefore use another network.", f"Add these options to the {program} line: {options}"),
    )
