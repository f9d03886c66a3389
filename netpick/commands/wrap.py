"""What `netpick run` and `netpick env` do before they start a command or print variables."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

import psutil
from msgspec.structs import replace

from netpick.errors import NetpickError, convert_internal_errors, create_usage_error
from netpick.job import applied_state, command_checks, configuration, launcher_edits, watching
from netpick.job.applied_state import AppliedState
from netpick.job.joining import Job
from netpick.launch import Launch, UnknownLaunch, detect_launch, master_lookup
from netpick.launch.command import Command, parse_command
from netpick.launch.spec import SPECIFY_NODES_ADVICE
from netpick.options import Options, read_mode
from netpick.output import log


def prepare_command(
    environ: Mapping[str, str],
    options: Options,
    words: Sequence[str] = (),
    *,
    flag_variables: Mapping[str, str],
    read_watch_options: Callable[[], Options],
) -> tuple[Sequence[str], AppliedState | None]:
    """Return `words` with the flags that netpick adds, and the state to apply, or None if no variable changes.

    Args:
        words: The command of `run`. `env` has none.
        flag_variables: The typed selection flags as NETPICK_* variables, for a script that selects again.
        read_watch_options: Returns the options for NETPICK=watch, under which a bad one must not stop the job.
    """
    mode = read_mode(environ)
    launch_environ = applied_state.get_launch_environment(environ, options)
    user_environ = applied_state.get_user_environment(environ, network_only=False)
    command = _inspect_command(words, launch_environ)
    if options.network_only and not _names_own_job(command):
        return words, None
    watch_state = _watch_command(command, launch_environ, user_environ, read_watch_options) if mode == "watch" else None
    if mode != "on" and command.is_self_contained and not command.torchrun.lacks_node_rank():
        return words, watch_state

    if mode == "on":
        command_checks.validate_master_flags(command, options)
    launch = _detect_command_launch(command, launch_environ, options)
    if mode == "on" and (uncertainty := _get_uncertainty(launch)):
        if not words and (error := uncertainty.to_error()):
            raise error
        log.warn(uncertainty.to_warning())
    if isinstance(launch, UnknownLaunch):
        if command.has_placeholders:
            headline = f"the placeholders cannot be filled in: {launch.reason}."
            raise launch.to_error() or create_usage_error(headline, *launch.advice)
        return words, None

    if mode == "on":
        for warning in command_checks.find_size_contradictions(command, launch, user_environ):
            log.warn(warning)
    job = Job(user_environ, options, launch)
    state = configuration.resolve_configuration(job, command)
    words = launcher_edits.render_command(job, command, state.node_config)
    if watch_state:
        state = replace(watch_state, variables=state.variables, replaced=state.replaced, rank_info=state.rank_info)
    if flag_variables and mode == "on":
        return words, replace(state, flags=dict(flag_variables))
    return words, None if state.is_empty else state


def is_leader_node(environ: Mapping[str, str], options: Options, words: Sequence[str]) -> bool:
    """Return whether this node would lead the rendezvous for the command `words`."""
    launch_environ = applied_state.get_launch_environment(environ, options)
    launch = _detect_command_launch(parse_command(words, launch_environ), launch_environ, options)
    return isinstance(launch, Launch) and master_lookup.is_leader_node(launch)


def _inspect_command(words: Sequence[str], environ: Mapping[str, str]) -> Command:
    """Parse `words`, or for `env` the caller's command line, and look for a torchrun line in its scripts."""
    command = parse_command(words, environ)
    if not words:
        command = replace(command, caller=_read_parent_command())
    if command.torchrun.is_on_command_line or all(line.is_standalone for line in command.find_torchruns_in_scripts()):
        return command
    return replace(command, torchrun=replace(command.torchrun, is_in_script=True))


def _names_own_job(command: Command) -> bool:
    """Return whether `command` is a multi-node torchrun that needs nothing from netpick but a network."""
    torchrun = command.torchrun
    return command.is_self_contained and torchrun.is_on_command_line and not torchrun.is_standalone


def _watch_command(
    command: Command,
    launch_environ: Mapping[str, str],
    user_environ: Mapping[str, str],
    read_options: Callable[[], Options],
) -> AppliedState | None:
    """Log what netpick would change for `command`, and return the state that records that. Failures are warnings."""
    try:
        with convert_internal_errors():
            options = read_options()
            launch = _detect_command_launch(command, launch_environ, options)
            if uncertainty := _get_uncertainty(launch):
                log.warn(uncertainty.to_warning(), "watch: ")
            elif isinstance(launch, Launch):
                return watching.report_configuration(Job(user_environ, options, launch), command)
    except NetpickError as error:
        log.warn(error.diagnosis, "watch: ")
    return None


def _detect_command_launch(command: Command, environ: Mapping[str, str], options: Options) -> Launch | UnknownLaunch:
    if command.remote_launcher and not options.nnodes:
        reason = f"{command.remote_launcher} starts the job's processes, where netpick does not run"
        fix = f"Put `netpick run` after {command.remote_launcher}, so that it runs on every node."
        return UnknownLaunch(reason, (fix, SPECIFY_NODES_ADVICE[1]))
    return detect_launch(environ, options, command.torchrun)


def _get_uncertainty(launch: Launch | UnknownLaunch) -> UnknownLaunch | None:
    return launch if isinstance(launch, UnknownLaunch) else launch.uncertainty


def _read_parent_command() -> tuple[str, ...]:
    with contextlib.suppress(psutil.Error):
        return tuple(psutil.Process(os.getppid()).cmdline())
    return ()
