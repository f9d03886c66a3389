"""`netpick run` on one node: selects the network, then replaces this process with the job's command."""

import argparse
import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

from netpick.cli import job_options, print_error
from netpick.diagnostics.codes import Code
from netpick.errors import NetpickError, convert_internal_errors
from netpick.job import applied_state
from netpick.launch.command import parse_command
from netpick.launch.torchrun_settings import PLACEHOLDER
from netpick.model.text import escape_control_characters
from netpick.output import log

# The exit codes of a POSIX shell.
_EXIT_CANNOT_EXECUTE = 126
_EXIT_NOT_FOUND = 127


def main(args: argparse.Namespace) -> int:
    """Configure and start the job's command. Returns only if the command cannot be, or is not, started with exec."""
    argv = job_options.get_job_command(args)
    if re.match(r"\w+=", argv[0]):  # as in `netpick run -- OMP_NUM_THREADS=4 torchrun ...`
        argv = ["env", *argv]
    if sort_key := getattr(args, "c10d_sort_key", ""):  # set by --hosts
        _apply_c10d_sort_key(sort_key, argv, args.environ)
    with _downgrade_errors(args.network_only):
        return _configure_and_exec(args, list(argv))
    return _exec_command(argv, args.environ)


@contextlib.contextmanager
def _downgrade_errors(is_enabled: bool) -> Iterator[None]:
    """If `is_enabled`, log every error but a missed `min_gbit` as a warning, and continue after the block."""
    try:
        with convert_internal_errors() if is_enabled else contextlib.nullcontext():
            yield
    except NetpickError as error:
        if not is_enabled or error.code == Code.NETWORK_TOO_SLOW:
            raise
        log.warn(error.diagnosis)


def _configure_and_exec(args: argparse.Namespace, argv: list[str]) -> int:
    options = job_options.read_options(args, argv)
    # Checked before the rendezvous, so that the other nodes do not start a job that this one cannot join.
    program = argv[0]
    if not PLACEHOLDER.search(program) and not shutil.which(program):
        print_error(f"netpick: {escape_control_characters(program)}: not found, or not executable.")
        return _EXIT_CANNOT_EXECUTE if os.path.exists(program) else _EXIT_NOT_FOUND

    final_argv, state = job_options.prepare_job(args, options, argv)
    if state:
        applied_state.apply_state(state, args.environ)
    return _exec_command(final_argv, args.environ)


def _apply_c10d_sort_key(sort_key: str, argv: list[str], environ: MutableMapping[str, str]) -> None:
    """Pass `sort_key` as torchrun's local address: in `argv` if torchrun is there, and otherwise in `environ`."""
    command = parse_command(argv, environ)
    if command.torchrun.is_on_command_line:
        argv.insert(command.flags_end, f"--local_addr={sort_key}")
    else:
        environ["PET_LOCAL_ADDR"] = sort_key


def _exec_command(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    """Replace this process with `argv`. Returns an exit code if that fails, and on Windows."""
    program, *arguments = argv
    with contextlib.suppress(OSError):  # stderr may be a broken pipe
        sys.stderr.flush()
    try:
        if sys.platform == "win32":  # exec there returns to the shell at once, which loses the exit code
            return subprocess.call([shutil.which(program) or program, *arguments], env=environ)
        for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which exec would preserve
            signal.signal(signal_number, signal.SIG_DFL)
        try:
            os.execvpe(program, list(argv), environ)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # As with env(1), a script without a shebang line is run by the shell.
        os.execve("/bin/sh", ["/bin/sh", shutil.which(program) or program, *arguments], environ)
    except OSError as error:
        print_error(f"netpick: {escape_control_characters(program)}: {error.strerror or 'cannot be started'}.")
        return _EXIT_NOT_FOUND if error.errno == errno.ENOENT else _EXIT_CANNOT_EXECUTE
