"""The exceptions that netpick raises. Each has a `code`, which names a row in docs/diagnoses.md."""

import contextlib
import errno
import os
from collections.abc import Iterator

from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis
from netpick.node_name import get_node_name
from netpick.output import log

_MAX_DESCRIPTION_LENGTH = 300


class NetpickError(Exception):
    """The job cannot run. The text says what was observed, what that means and how to fix it."""

    is_from_leader = False  # the leader sent the diagnosis, and has raised it too
    has_inferred_rank = False  # some rank in the rendezvous has an inferred launch, which decides for all ranks

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis, self.code = diagnosis, diagnosis.code

    def __str__(self) -> str:
        return self.diagnosis.format_text()


class UsageError(NetpickError):
    """An option, a variable or a file is invalid, or the call came at the wrong time."""


class LaunchError(NetpickError):
    """The processes that were started do not form one job."""


class MeetingError(NetpickError):
    """The rendezvous at the master address failed, or a rank was lost during it."""


class NetworkError(NetpickError):
    """The rendezvous succeeded, but the backend would be unable to connect the ranks."""


class InternalError(Exception):
    """Raised on the leader when netpick itself failed in a participant. The text gives the exception and the node."""


_ERROR_CLASS_BY_CATEGORY = {
    "netpick": NetpickError,
    "usage": UsageError,
    "launch": LaunchError,
    "meeting": MeetingError,
}


def create_error(diagnosis: Diagnosis) -> NetpickError:
    """Return the exception for `diagnosis`. The first word of its code selects the class."""
    category = diagnosis.code.partition("-")[0]
    return _ERROR_CLASS_BY_CATEGORY.get(category, NetworkError)(diagnosis)


def create_usage_error(headline: str, *lines: str) -> NetpickError:
    return create_error(Diagnosis(Code.USAGE_INPUT, headline, lines))


def format_exception(error: BaseException) -> str:
    """Return one line with `error`'s type, its message and this node's name. The traceback is logged at DEBUG."""
    if isinstance(error, InternalError):
        return str(error)
    log.debug("internal error", exc_info=error)
    return f"{type(error).__name__}: {error}"[:_MAX_DESCRIPTION_LENGTH] + f" on {get_node_name()}"


def diagnose_exception(error: BaseException) -> Diagnosis | None:
    """Return the diagnosis to report for `error`, or None if it is an interrupt or an exit."""
    if isinstance(error, NetpickError):
        return error.diagnosis
    if not isinstance(error, Exception):
        return None
    description = format_exception(error)
    if os.strerror(errno.EMFILE) in description:  # torch and the other nodes report it only as text
        fix = "Raise the limit on every node before the job starts, as with `ulimit -n $(ulimit -Hn)`."
        return Diagnosis(Code.NETPICK_OPEN_FILES, "the limit on open files was reached.", (description, fix))
    cause = "That is a bug in netpick, or a system call that a sandbox denies. NETPICK_DEBUG=1 logs the traceback."
    return Diagnosis(Code.NETPICK_INTERNAL, "internal error.", (description, cause))


@contextlib.contextmanager
def convert_internal_errors() -> Iterator[None]:
    """Re-raise any unexpected exception in the block as a NetpickError."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, NetpickError) and (diagnosis := diagnose_exception(error)):
            raise create_error(diagnosis) from error
        raise
