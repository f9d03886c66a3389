"""Prints the nodes' output as whole lines with a host prefix, and appends it to the files of --log-dir."""

import os
import sys
import time

from netpick.output import log
from netpick.remote.hostlist import SshHost
from netpick.remote.protocol import FrameKind

# The nodes share one screen, so a progress bar is printed as a line at this interval, and when it completes.
PROGRESS_INTERVAL_S = 10.0
_MAX_BUFFERED_LINE_BYTES = 1 << 20
_CURSOR_UP = b"\x1b[A"  # tqdm draws a nested bar on the next line, and then moves the cursor back up

type _Source = tuple[SshHost, str]  # a host and a frame kind


class OutputMultiplexer:
    """Merges the nodes' output streams into the terminal's stdout and stderr.

    Args:
        deduplicate: Whether a line that several nodes print is shown only once.
        log_directory: The directory for one log file per host.
    """

    def __init__(self, deduplicate: bool, log_directory: str | None = None) -> None:
        self._partial_lines: dict[_Source, bytes] = {}
        self._progress_printed_at: dict[_Source, float] = {}
        self._printed_lines: set[bytes] | None = set() if deduplicate else None
        self._log_directory = log_directory
        self._has_reported_log_error = False

    def write(self, host: SshHost, kind: str, data: bytes) -> None:
        """Print the lines that `data` completes in the stream `kind` of `host`, and buffer the remainder."""
        source = (host, kind)
        buffered = (self._partial_lines.get(source, b"") + data).replace(_CURSOR_UP + b"\n", b"\r")
        *lines, partial_line = buffered.split(b"\n")
        if len(partial_line) >= _MAX_BUFFERED_LINE_BYTES:
            lines.append(partial_line)
            partial_line = b""
        elif b"\r" in partial_line:  # a progress bar
            now = time.monotonic()
            elapsed_s = now - self._progress_printed_at.setdefault(source, now)
            if elapsed_s >= PROGRESS_INTERVAL_S and _get_visible_text(partial_line):
                self._progress_printed_at[source] = now
                lines.append(partial_line)
        last_update_index = max(0, partial_line.rstrip(b"\r").rfind(b"\r"))
        self._partial_lines[source] = partial_line[last_update_index:]
        self._print_lines(host, kind, lines)

    def close(self) -> None:
        """Print the lines that lack a final newline."""
        for (host, kind), line in self._partial_lines.items():
            if _get_visible_text(line).strip():
                self._print_lines(host, kind, [line])

    def _print_lines(self, host: SshHost, kind: str, lines: list[bytes]) -> None:
        lines = [_get_visible_text(line) + b"\n" for line in lines]
        if self._log_directory and lines:
            file_name = f"{host}.log".replace(":", "_")
            self._append_to_log(os.path.join(self._log_directory, file_name), b"".join(lines))
        if self._printed_lines is not None:
            lines = [line for line in lines if line not in self._printed_lines]
            self._printed_lines.update(lines)
        prefix = f"{host}: ".encode()
        stream = sys.stdout if kind == FrameKind.STDOUT else sys.stderr
        try:
            stream.buffer.write(b"".join(prefix + line for line in lines))
            stream.buffer.flush()
        except OSError:
            if kind == FrameKind.STDOUT:  # `| head` ends the job, but netpick's messages on a broken stderr must not
                raise

    def _append_to_log(self, path: str, data: bytes) -> None:
        """Append `data` to `path`. The file is reopened each time, so that it can be rotated while the job runs."""
        try:
            with open(path, "ab") as file:
                file.write(data)
        except OSError as error:
            if not self._has_reported_log_error:
                log.info(f"{path} cannot be written: {error.strerror}. The job continues.")
            self._has_reported_log_error = True


def _get_visible_text(line: bytes) -> bytes:
    """Return the last version of a `line` that is overwritten after each carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].replace(_CURSOR_UP, b"")
