"""The `netpick` command. Touches arguments, stdout and files. Results go to stdout, and everything else to stderr."""

import argparse
import contextlib
import errno
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import TextIO

from netpick.cli import arguments, shell_formats

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_USAGE = 2
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, which defaults to sys.argv[1:], and return the exit code."""
    argv = list(sys.argv[1:] if argv is None else argv)
    _prepare_standard_streams()
    exit_code = EXIT_FAILURE
    try:
        exit_code = _run_subcommand(arguments.parse_arguments(argv))
    except SystemExit as parser_exit:  # raised by argparse
        exit_code = EXIT_USAGE if parser_exit.code else EXIT_SUCCESS
    finally:
        if exit_code and argv[:1] == ["env"]:  # `eval` succeeds on empty output, and the job would start unconfigured
            with contextlib.suppress(OSError):
                print(shell_formats.get_failure_statement(arguments.find_env_format(argv)))
    try:
        sys.stderr.flush()
    except OSError:
        _redirect_to_null(sys.stderr)
    return exit_code


def serve_node() -> None:
    """The entry point that ssh starts on each node under --hosts."""
    from netpick.remote import supervisor  # cannot be imported on Windows

    sys.exit(_run_subcommand(argparse.Namespace(**supervisor.run_supervisor())))


def print_error(text: str) -> None:
    with contextlib.suppress(OSError):  # a broken stderr must not change the exit code
        print(text, file=sys.stderr)


def _run_subcommand(args: argparse.Namespace) -> int:
    """Run the `main` of the subcommand's module, print any error, and return the exit code.

    Adds two attributes to `args`. `environ` is the user's environment, for any command that is started and any variable
    that is printed. `stop_signal` is the signal that a KeyboardInterrupt stands for.
    """
    # These load the data model, which --help does not need.
    from netpick.errors import NetpickError, UsageError
    from netpick.output import log
    from netpick.variables import NODE_NAME_VARIABLE

    if args.verbose:
        log.enable_debug()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the other nodes are notified
    args.stop_signal = signal.SIGINT
    args.environ = dict(os.environ)
    args.environ.pop(NODE_NAME_VARIABLE, None)  # the supervisor sets it for netpick, not for the job's command
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # a TCPStore server warns about every missing PTR record
    is_remote_run = args.subcommand == "run" and arguments.get_given_ssh_flags(args)
    module_name = "hosts" if is_remote_run else args.subcommand
    try:
        exit_code: int = importlib.import_module(f"netpick.cli.{module_name}").main(args)
        sys.stdout.flush()
        return exit_code
    except NetpickError as error:
        print_error(str(error))
        return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE
    except KeyboardInterrupt:
        print_error("netpick: interrupted.")
        return 128 + int(args.stop_signal)
    except BrokenPipeError:  # for example under `| head`
        _redirect_to_null(sys.stdout)
        return EXIT_FAILURE
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        _redirect_to_null(sys.stdout)
        print_error(f"netpick: the output cannot be written: {error.strerror}. [usage-file]")
        return EXIT_USAGE


def _redirect_to_null(stream: TextIO) -> None:
    """Discard a broken `stream`. Otherwise Python would flush its buffer again at exit, and change the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _prepare_standard_streams() -> None:
    """Open the null device for each closed standard stream, and make the output streams accept any character.

    A daemon may start netpick with a standard stream closed, and a socket would then get its file descriptor.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # The descriptor is close-on-exec, so the command of `netpick run` also finds the stream closed.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
