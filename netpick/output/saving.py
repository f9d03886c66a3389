"""Writes and reads surveys and bench results. Every format version that was ever released must still load."""

import os
import re
import threading
import time
from pathlib import Path

from msgspec import Struct, field, to_builtins

import netpick
from netpick.diagnostics.codes import Code
from netpick.errors import NetpickError, create_error
from netpick.model import Diagnosis, ProbeResults, codec
from netpick.model.doctor_report import CheckResults
from netpick.model.flat_nodes import flatten_node, nest_node
from netpick.model.reports import BenchResult
from netpick.output import log

SURVEY_FORMAT = "netpick-survey"
BENCH_FORMAT = BenchResult.format
FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 << 20  # several times the survey of the largest supported job
# The smallest real record takes over 50 bytes. Parsed, even `{}` takes 64, so this bounds the memory for a file.
_MAX_RECORD_COUNT = MAX_FILE_BYTES // 32
_MAX_NODES_FOR_INDENTED_JSON = 64
_WRITE_TIMEOUT_S = 0.5  # how long a job waits for an unresponsive file system
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE")


class _FileHeader(Struct, frozen=True):
    format: str = ""
    version: int = 0


class SurveyFile(Struct, frozen=True):
    """The content of a saved survey."""

    results: ProbeResults = field(name="survey")
    checks: CheckResults | None = None  # only `doctor` saves these
    time: str = ""  # in UTC, as ISO 8601
    release: str = ""  # netpick's version
    format: str = SURVEY_FORMAT
    version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        self.results.validate_indices()
        if self.checks and self.checks.ring and not set(self.checks.ring.order) <= set(range(len(self.results.nodes))):
            raise ValueError("the ring's `order` has a rank that is not in `nodes`")


def format_current_time() -> str:
    """Return the current time in UTC, as ISO 8601."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def encode_survey(results: ProbeResults, checks: CheckResults | None) -> bytes:
    """Return the survey file for `results`, and for the `checks` of `doctor`."""
    document = to_builtins(SurveyFile(results, checks, format_current_time(), netpick.__version__))
    document["survey"]["nodes"] = [flatten_node(node) for node in document["survey"]["nodes"]]
    return codec.encode(document, indent=1 if len(results.nodes) <= _MAX_NODES_FOR_INDENTED_JSON else None) + b"\n"


def write_file(path: str, data: bytes) -> None:
    """Write `data` to `path`, in which `~` and `{job}` are expanded. Raises UsageError if that fails."""
    path = _expand_path(path)
    try:
        with open(path, "wb", opener=_open_without_blocking) as file:
            file.write(data)
    except OSError as error:
        raise _create_file_error(path, f"cannot be written: {error.strerror}") from None


def check_writable(path: str) -> None:
    """Raise UsageError if `path` cannot be written, so that a command fails before the other nodes spend time on it."""
    path = _expand_path(path)
    existing_path = path if os.path.exists(path) else f"{Path(path).parent}/"
    if os.path.isdir(path) or not os.access(existing_path, os.W_OK):
        raise _create_file_error(path, "cannot be written", "Use a file in a directory that exists and is writable.")


def write_file_or_warn(path: str, data: bytes) -> None:
    """Like `write_file`, but log a warning on an error or a timeout, since neither should stop or delay a job.

    A system call on an unresponsive mount cannot be interrupted, so a thread makes it, and is abandoned only then.
    """
    errors: list[NetpickError] = []

    def write_and_record_error() -> None:
        try:
            write_file(path, data)
        except NetpickError as error:
            errors.append(error)

    thread = threading.Thread(target=write_and_record_error, name="netpick", daemon=True)
    thread.start()
    thread.join(_WRITE_TIMEOUT_S)
    if thread.is_alive():
        fix = "The job continues, and the file may remain incomplete. Save to a local disk."
        errors.append(_create_file_error(path, f"was not written within {_WRITE_TIMEOUT_S} s", fix))
    if errors:
        log.warn(errors[0].diagnosis)


def load_file(path: str) -> SurveyFile | BenchResult:
    """Return the survey or bench result at `path`. Raises UsageError if it is unreadable, invalid or too large."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _create_file_error(path, f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise _create_file_error(path, f"is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a survey")
    if data.count(b"{") + data.count(b"[") > _MAX_RECORD_COUNT:
        raise _create_file_error(path, f"has more than {_MAX_RECORD_COUNT} records, the limit for a survey")
    try:
        return _decode_file(path, data)
    except codec.DecodeError as error:
        raise _create_file_error(path, "is damaged, or is not a netpick survey", f"{error}.") from None
    except MemoryError:
        raise _create_file_error(path, "cannot be loaded within this process's memory limit") from None


def _decode_file(path: str, data: bytes) -> SurveyFile | BenchResult:
    """Decode `data` as the type that its header names. `path` is used only in errors."""
    document = codec.parse_json(data)
    header = codec.convert_document(_FileHeader, document)
    if header.format not in (SURVEY_FORMAT, BENCH_FORMAT) or header.version < 1:
        raise _create_file_error(path, "is not a netpick survey", "Create one with `netpick doctor --save FILE`.")
    if header.version > FORMAT_VERSION:
        fix = f"This release reads up to version {FORMAT_VERSION}. Upgrade netpick."
        raise _create_file_error(path, f"has format version {header.version}, from a newer netpick", fix)
    if header.format == BENCH_FORMAT:
        return codec.convert_document(BenchResult, document)
    match document:
        case {"survey": {"nodes": list(nodes)}}:
            nodes[:] = [nest_node(node) if isinstance(node, dict) else node for node in nodes]
    return codec.convert_document(SurveyFile, document)


def _expand_path(path: str) -> str:
    """Expand `{job}` in `path`, and `~`, which no shell expands in `--html=~/x`."""
    safe_job_id = re.sub(r"[^\w.-]|^\.", "_", _get_job_id())
    return os.path.expanduser(path).replace("{job}", safe_job_id)


def _get_job_id() -> str:
    """Return the scheduler's or launcher's job id, or else one made of the time and the process id."""
    for name in _JOB_ID_VARIABLES:
        job_id = os.environ.get(name, "").strip()
        if job_id not in ("", "none"):  # "none" is torchrun's default run id
            return job_id
    return f"{format_current_time().replace(':', '')}-{os.getpid()}"


def _open_without_blocking(path: str, flags: int) -> int:
    """An `opener` that fails immediately on a named pipe without a reader, where a plain open() would block."""
    if os.name != "posix":
        return os.open(path, flags)
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _create_file_error(path: str, problem: str, *lines: str) -> NetpickError:
    return create_error(Diagnosis(Code.USAGE_FILE, f"{path} {problem}.", lines))
