"""One node's ssh process, and the loop that reads frames from it."""

import contextlib
import os
import queue
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

from netpick.output import log
from netpick.remote.hostlist import SshHost
from netpick.remote.login import LoginConfig
from netpick.remote.protocol import Frame, FrameKind, parse_frames

# sshd drops connections at random once ten are unauthenticated (MaxStartups). Our logins cause that on a jump host.
_THROTTLED_ERROR = re.compile(r"exchange_identification|Connection (closed|reset) by")
# A failed login to the jump host also ends in a closed connection, but a retry cannot fix it.
_JUMP_HOST_ERROR = re.compile(r"denied|failed|ssh: ")
_PYTHON_EXCEPTION = re.compile(rb"\w+Error\b")
_RETRY_DELAYS_S = (0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0, 1.5)
_SSH_ERROR_EXIT_CODE = 255
_MAX_REASON_LINES = 4
_MAX_REASON_BYTES = 500
_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "PATH", "SHELL", "LANG", "TMPDIR")
_CREATE_NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # exists only on Windows


class SshConnection:
    """The connection to one host. `read_frames` runs in a thread of its own, and the other methods in the session's."""

    def __init__(self, host: SshHost, login: LoginConfig) -> None:
        self.host = host
        self._login = login
        self._login_started_at: float | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._lock = threading.Lock()  # prevents ssh from starting after close()

    @property
    def login_elapsed_s(self) -> float:
        """The time since the login started, or 0 while it waits for the semaphore."""
        return time.monotonic() - self._login_started_at if self._login_started_at else 0.0

    def read_frames(self, login_semaphore: threading.Semaphore, frames: queue.Queue[tuple[SshHost, Frame]]) -> None:
        """Log in while holding `login_semaphore`, then put the node's frames into `frames` until ssh exits.

        The last frame gives the reason why the login failed or the connection ended.
        """
        try:
            # Not a pipe, which a ControlPersist master would keep open long after our ssh has exited.
            with tempfile.TemporaryFile("a+b") as stderr_file:
                with login_semaphore:
                    self._login_started_at = time.monotonic()
                    first_frame = self._log_in(stderr_file)
                frames.put((self.host, first_frame))
                if first_frame.kind == FrameKind.READY:
                    assert self._process and self._process.stdout
                    for frame in parse_frames(self._process.stdout):
                        frames.put((self.host, frame))
                    frames.put((self.host, Frame(FrameKind.DISCONNECTED, self._wait_for_exit_reason(stderr_file))))
        except OSError as error:  # a local failure, such as too many open files
            frames.put((self.host, Frame(FrameKind.DISCONNECTED, str(error).encode())))

    def send_line(self, line: str) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # read_frames reports a broken connection
            self._process.stdin.write(os.fsencode(f"{line}\n"))
            self._process.stdin.flush()

    def close_stdin(self) -> None:
        """Send EOF, which makes the supervisor terminate its command. The remaining output still arrives."""
        with contextlib.suppress(OSError):
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def close(self, terminate_proxy: bool = True) -> None:
        """Terminate ssh. With `terminate_proxy`, also its process group, which contains any ProxyCommand."""
        with self._lock, contextlib.suppress(OSError):
            self._is_closed = True
            if self._process and self._process.poll() is None:
                if terminate_proxy and sys.platform != "win32":
                    os.killpg(self._process.pid, signal.SIGTERM)
                else:
                    self._process.terminate()
        self.close_stdin()

    def _log_in(self, stderr_file: IO[bytes]) -> Frame:
        """Start the supervisor, retrying while sshd throttles logins, and return READY or the failure.

        The caller holds the semaphore during the retry delays, which slows the other logins down too.
        """
        # BatchMode does not reach a jump host's ssh, which would prompt through a GUI because it has no tty.
        environ = {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}
        environ.pop("DISPLAY", None)  # for OpenSSH before 8.4
        for delay_s in (0, *_RETRY_DELAYS_S):
            time.sleep(delay_s * random.uniform(0.5, 1.5))
            frame = self._start_supervisor(self._login.build_ssh_command(self.host), environ, stderr_file)
            if not _is_throttled(frame):
                break
            log.debug("ssh %s: sshd closed the connection before authentication", self.host)
        if frame.kind == FrameKind.DISCONNECTED and self._login.is_local_login(self.host):
            log.debug("ssh %s: the login failed, but the host is this machine: starting sh directly", self.host)
            login_environ = {name: environ[name] for name in _LOGIN_VARIABLES if name in environ}
            return self._start_supervisor(["sh"], login_environ, stderr_file)  # few machines can ssh to themselves
        return frame

    def _start_supervisor(self, command: Sequence[str], environ: Mapping[str, str], stderr_file: IO[bytes]) -> Frame:
        """Run `command`, send it the bootstrap script, and return its first frame other than a MESSAGE."""
        stderr_file.truncate(0)
        with self._lock:
            if self._is_closed:
                return Frame(FrameKind.TIMED_OUT)
            # In a new session, ssh cannot prompt on the tty, and survives Ctrl-C to deliver the node's last output.
            process = self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr_file,
                env=environ,
                start_new_session=True,
                creationflags=_CREATE_NO_WINDOW,
            )
        self.send_line(self._login.build_bootstrap_script())
        assert process.stdout
        first_frame = next((frame for frame in parse_frames(process.stdout) if frame.kind != FrameKind.MESSAGE), None)
        if first_frame and first_frame.kind == FrameKind.READY:
            return first_frame
        reason = self._wait_for_exit_reason(stderr_file)
        has_crashed = process.returncode != _SSH_ERROR_EXIT_CODE and _PYTHON_EXCEPTION.search(reason)
        return first_frame or Frame(FrameKind.CRASHED if has_crashed else FrameKind.DISCONNECTED, reason)

    def _wait_for_exit_reason(self, stderr_file: IO[bytes]) -> bytes:
        """Wait for ssh to exit, and return the end of what it or the node's Python wrote to `stderr_file`."""
        assert self._process and self._process.stdout
        self.close_stdin()
        self._process.stdout.close()
        exit_code = self._process.wait()
        stderr_file.seek(0)
        lines = [line.strip() for line in stderr_file if line.strip()]
        if any(line.startswith(b"Traceback") for line in lines):
            return lines[-1]
        reason = b" ".join(lines[-_MAX_REASON_LINES:])[-_MAX_REASON_BYTES:]
        return reason or b"ssh exited with code %d and no error message." % exit_code


def _is_throttled(frame: Frame) -> bool:
    """Return whether `frame` reports a login that sshd dropped because of MaxStartups."""
    return (
        frame.kind == FrameKind.DISCONNECTED
        and _THROTTLED_ERROR.search(frame.text) is not None
        and not _JUMP_HOST_ERROR.search(frame.text)
    )
