"""The terminal's side of --hosts: logs in to all nodes, starts their commands together, and stops them together."""

import contextlib
import queue
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from netpick import options
from netpick.model import Diagnosis, addresses, codec
from netpick.model.text import format_list
from netpick.output import log, saving
from netpick.remote.connection import SshConnection
from netpick.remote.diagnoses import diagnose_login_failures, diagnose_lost_connection
from netpick.remote.hostlist import SshHost, assign_node_names
from netpick.remote.login import CONNECT_TIMEOUT_S, LoginConfig
from netpick.remote.multiplexer import OutputMultiplexer
from netpick.remote.protocol import DETACH, PING, Frame, FrameKind, NodeInfo, StartRequest

MAX_CONCURRENT_LOGINS = 32  # as in pdsh
PING_TIMEOUT_S = 30.0  # for an elastic job's other nodes to respond, once one node has succeeded
_LOGIN_TIMEOUT_S = 60.0  # a login's startup files and Python may load from a network file system with a cold cache
_SLOW_LOGIN_NOTICE_S = 5.0
# Every node of doctor or bench exits with 1 after a failed check, while node 0 may still be writing the report.
_REPORT_EXIT_TIMEOUT_S = 10.0
_OUTPUT_DRAIN_TIMEOUT_S = 3.0
_POLL_INTERVAL_S = 0.2
_MAX_QUEUED_FRAMES = 256  # beyond this, a slow terminal applies backpressure to the nodes instead of using more memory
_DESCRIPTORS_PER_HOST = 4
_RESERVED_DESCRIPTORS = 256


class NodeExit(NamedTuple):
    """A command that exited with a nonzero code."""

    host: SshHost
    exit_code: int


def build_master_flag(nodes: Sequence[NodeInfo]) -> str:
    """Return the value of --master that lists the addresses and the port of `nodes[0]`."""
    master, *others = nodes
    # An address that another machine also has, such as docker0's, would connect that machine to itself.
    duplicates = {address for node in others if node.addresses != master.addresses for address in node.addresses}
    unique_addresses = [address for address in master.addresses if address not in duplicates]
    candidates = (unique_addresses or master.addresses or ["127.0.0.1"])[: options.MAX_MASTER_ADDRESSES]
    return ",".join(addresses.format_host_port(address, master.port) for address in candidates)


class RemoteSession:
    """One netpick command on all `hosts`. Call `log_in`, then `run_command`, then `close`.

    `run` ends when all nodes have exited. `doctor` and `bench` end when node 0 has, and its stdout is their report.

    Attributes:
        nodes: The hosts that are ready, in rank order.
        host_failures: Why the other hosts are not.
        failure: The nonzero exit or the lost connection that ended the command.
        stopped_hosts: The hosts whose commands were still running at the end, and were terminated.
        report: Node 0's stdout, for `doctor` and `bench`.
        survey: The file that node 0 wrote for --save.
    """

    def __init__(self, login: LoginConfig, hosts: Sequence[SshHost], log_directory: str | None = None) -> None:
        self.nodes: dict[SshHost, NodeInfo] = {}
        self.host_failures: list[Diagnosis] = []
        self.failure: NodeExit | Diagnosis | None = None
        self.stopped_hosts: list[SshHost] = []
        self.report = bytearray()
        self.survey = bytearray()

        self._login = login
        self._is_report_command = login.subcommand != "run"
        self._node_names = assign_node_names(hosts)
        self._output = OutputMultiplexer(deduplicate=self._is_report_command, log_directory=log_directory)
        self._connections = {host: SshConnection(host, login) for host in hosts}  # only the open ones
        self._frames: queue.Queue[tuple[SshHost, Frame]] = queue.Queue(_MAX_QUEUED_FRAMES)
        self._running_hosts: list[SshHost] = []
        self._configuring_hosts: set[SshHost] = set()  # where netpick has not yet exec'd the job's command
        self._remaining_failures = 0  # how many more nodes an elastic job can lose
        self._has_node_succeeded = False
        self._survey_path: str | None = None
        self._ping_sent_at: dict[SshHost, float] = {}
        self._pending_signals: list[int] = []

    def log_in(self, timeout_s: float | None) -> None:
        """Start the supervisors, and set `nodes` and `host_failures`. `timeout_s` applies to each login."""
        _raise_open_file_limit(_DESCRIPTORS_PER_HOST * len(self._connections) + _RESERVED_DESCRIPTORS)
        variables = self._login.variables
        forwarded_names = sorted([*variables.overrides, *variables.defaults, *variables.search_paths])
        log.debug("logging in to %d hosts, forwarding %s", len(self._connections), ", ".join(forwarded_names))
        semaphore = threading.Semaphore(MAX_CONCURRENT_LOGINS)
        for connection in self._connections.values():
            threading.Thread(target=connection.read_frames, args=(semaphore, self._frames), daemon=True).start()

        results = self._wait_for_logins(timeout_s)
        failures = {host: results[host] for host in self._connections if results[host].kind != FrameKind.READY}
        self.host_failures = diagnose_login_failures(self._login, failures)
        for host in failures:
            del self._connections[host]
        self.nodes = {host: codec.decode(NodeInfo, results[host].payload) for host in self._connections}

    def run_command(
        self, node_flags: Sequence[dict[str, Any]], max_failures: int = 0, survey_path: str | None = None
    ) -> None:
        """Start the command on all nodes, and relay their output until it ends.

        Args:
            node_flags: Each node's parsed flags, in rank order.
            max_failures: How many nodes may fail before the others are terminated.
            survey_path: Where to save node 0's survey as soon as it is complete.
        """
        self._running_hosts = list(self.nodes)
        self._configuring_hosts = set(self.nodes)
        self._remaining_failures = max_failures
        self._survey_path = survey_path
        try:
            self._send_start_requests(node_flags)
            while not self._has_ended():
                self._process_next_frame()
            deadline = time.monotonic() + (_REPORT_EXIT_TIMEOUT_S if self._is_report_command else 0)
            while self._running_hosts and time.monotonic() < deadline:
                self._process_next_frame()
        except KeyboardInterrupt:
            self._shut_down(has_succeeded=False)
            raise
        self._shut_down(has_succeeded=not (self.failure or self._running_hosts))

    def queue_signal(self, signal_number: int, _frame: object) -> None:
        """Signal handler that forwards the signal later, since it may have interrupted a write to a connection."""
        self._pending_signals.append(signal_number)

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._output.close()

    @property
    def _master_host(self) -> SshHost:
        return next(iter(self.nodes))

    def _has_ended(self) -> bool:
        if self.failure or not self._running_hosts:
            return True
        return self._is_report_command and self._master_host not in self._running_hosts

    def _wait_for_logins(self, user_timeout_s: float | None) -> dict[SshHost, Frame]:
        """Return each host's READY frame, or the frame that says why its login failed."""
        results: dict[SshHost, Frame] = {}
        timeout_s = user_timeout_s or _LOGIN_TIMEOUT_S
        slowest_login_s = 0.0
        has_logged_notice = False
        while pending := {
            host: connection.login_elapsed_s for host, connection in self._connections.items() if host not in results
        }:
            slow_hosts = [host for host, elapsed_s in pending.items() if elapsed_s > _SLOW_LOGIN_NOTICE_S]
            if slow_hosts and not has_logged_notice:
                has_logged_notice = True
                log.info(f"still logging in to {format_list(map(str, slow_hosts))}")
            for host, elapsed_s in pending.items():
                if elapsed_s > timeout_s:
                    results[host] = Frame(FrameKind.TIMED_OUT, f"no response in {timeout_s:g} s.".encode())
                    self._connections[host].close()  # another host may be waiting for the semaphore

            try:
                host, frame = self._frames.get(timeout=_POLL_INTERVAL_S)
            except queue.Empty:
                continue
            if host not in results or (frame.kind == FrameKind.DISCONNECTED and results[host].kind == FrameKind.READY):
                log.debug("ssh %s: %s after %.2f s", host, frame.kind, self._connections[host].login_elapsed_s)
                results[host] = frame
            if frame.kind == FrameKind.READY and self._is_report_command and not user_timeout_s:
                # Successful logins show how long one takes on this cluster, so a hung one can time out sooner.
                slowest_login_s = max(slowest_login_s, self._connections[host].login_elapsed_s)
                timeout_s = min(_LOGIN_TIMEOUT_S, round(CONNECT_TIMEOUT_S + _SLOW_LOGIN_NOTICE_S + 2 * slowest_login_s))
        return results

    def _send_start_requests(self, node_flags: Sequence[dict[str, Any]]) -> None:
        for (host, connection), flags in zip(self._connections.items(), node_flags, strict=True):
            log.debug("ssh %s: starting node rank %s with master %s", host, flags["node_rank"], flags["master"])
            request = StartRequest(
                self._node_names[host], flags, self._login.variables.defaults, self._login.shutdown_timeout_s
            )
            connection.send_line(request.to_json())

    def _shut_down(self, has_succeeded: bool) -> None:
        """Disconnect all nodes. Unless `has_succeeded`, their remaining processes are terminated."""
        self.stopped_hosts, self._running_hosts = self._running_hosts, []
        if self.stopped_hosts:
            names = format_list(map(str, self.stopped_hosts))
            log.info(f"stopping {names}, which may take up to {self._login.shutdown_timeout_s:g} s")
        if has_succeeded:
            self._broadcast(DETACH)
        elif self._is_report_command:  # node 0 stops first, since it needs the others to finish its report
            self._disconnect(list(self._connections)[:1])
        self._disconnect(list(self._connections))

    def _disconnect(self, hosts: Sequence[SshHost]) -> None:
        """Send EOF to `hosts`, and relay output until they have disconnected or the shutdown timeout has expired."""
        for host in hosts:
            self._connections[host].close_stdin()
        deadline = time.monotonic() + self._login.shutdown_timeout_s + _OUTPUT_DRAIN_TIMEOUT_S
        while self._connections.keys() & hosts and (time.monotonic() < deadline or not self._frames.empty()):
            self._process_next_frame()

    def _process_next_frame(self) -> None:
        """Forward pending signals, and handle one frame. If none arrives in a poll interval, check ping timeouts."""
        while self._pending_signals:
            self._broadcast(signal.Signals(self._pending_signals.pop(0)).name)
        try:
            host, frame = self._frames.get(timeout=_POLL_INTERVAL_S)
        except queue.Empty:
            for host, sent_at in self._ping_sent_at.items():
                if time.monotonic() - sent_at > PING_TIMEOUT_S:
                    self._connections[host].close()  # its reader thread then reports DISCONNECTED
            return
        self._ping_sent_at.pop(host, None)
        if host in self._connections:
            self._handle_frame(host, frame)

    def _handle_frame(self, host: SshHost, frame: Frame) -> None:
        match frame.kind:
            case FrameKind.EXIT:
                exit_code = int(frame.payload)
                log.debug("ssh %s: the command exited with code %d", host, exit_code)
                self._handle_node_exit(host, NodeExit(host, exit_code) if exit_code else None)
            case FrameKind.END | FrameKind.DISCONNECTED:
                log.debug("ssh %s: connection closed", host)
                self._connections.pop(host).close(terminate_proxy=False)  # a ControlPersist master may still use it
                self._handle_node_exit(host, diagnose_lost_connection(host, frame.text))
            case FrameKind.SURVEY:
                self.survey += frame.payload
            case FrameKind.NETPICK_DONE:
                self._configuring_hosts.discard(host)
                if self._survey_path and self.survey and host == self._master_host:
                    saving.write_file_or_warn(self._survey_path, bytes(self.survey))
            case FrameKind.MESSAGE if host in self.stopped_hosts:
                pass  # it would only report that it or its peers were interrupted
            case FrameKind.STDOUT if self._is_report_command:
                if host == self._master_host:
                    self.report += frame.payload
            case _:
                self._output.write(host, frame.kind, frame.payload)

    def _handle_node_exit(self, host: SshHost, failure: NodeExit | Diagnosis | None) -> None:
        """Record that the command on `host` has ended, successfully if `failure` is None. Ignores repeats."""
        if host not in self._running_hosts:
            return
        self._running_hosts.remove(host)
        if failure is None:
            if self._remaining_failures and not self._has_node_succeeded:
                # Without a ping, the connection to a node that has lost power would stay open for hours.
                self._ping_sent_at = dict.fromkeys(self._running_hosts, time.monotonic())
                self._broadcast(PING)
            self._has_node_succeeded = True
        elif self._can_tolerate_failure(failure):
            self._remaining_failures -= 1
            cause = (
                failure.headline if isinstance(failure, Diagnosis) else f"{host} exited with code {failure.exit_code}."
            )
            log.info(f"{cause} The job is elastic, so it continues without that node.")
        else:
            self.failure = self.failure or failure

    def _can_tolerate_failure(self, failure: NodeExit | Diagnosis) -> bool:
        """Return whether an elastic job can continue after `failure`."""
        if not self._remaining_failures or self._configuring_hosts:  # netpick's rendezvous would wait for the node
            return False
        # Once a node has succeeded, the job cannot redo the work of a command that fails.
        return isinstance(failure, Diagnosis) or not self._has_node_succeeded

    def _broadcast(self, control_message: str) -> None:
        log.debug("sending %s to %d hosts", control_message, len(self._connections))
        for connection in self._connections.values():
            connection.send_line(control_message)


def _raise_open_file_limit(required_count: int) -> None:
    """Raise the soft RLIMIT_NOFILE towards `required_count`. It is usually 1024, and 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft_limit < required_count:  # a negative limit is RLIM_INFINITY
            new_limit = required_count if hard_limit < 0 else min(required_count, hard_limit)
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
