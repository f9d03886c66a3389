"""One node's side of the RDMA check: starts `child.py`, forwards requests to its workers, and enforces a timeout.

A round takes three requests. OPEN creates a queue pair for each endpoint, and two STEPs connect and write over them.
"""

import asyncio
import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from netpick.host import fabric
from netpick.model import codec
from netpick.model.rdma import RdmaInventory, RdmaOutcome
from netpick.net.event_loop import EventLoop
from netpick.rendezvous import RequestHandlers, RequestType

StepName = Literal["connect", "test_writes", "measure_throughput"]  # methods of `queue_pair.QueuePair`
MAX_ENDPOINTS = 128  # per node and round, because each endpoint is a process
SHORT_TIMEOUT_S = 1.0  # a healthy link responds within a millisecond
LONG_TIMEOUT_S = 5.0  # for one round; a longer wait takes several rounds
# A step can wait for two writes, and Python can take seconds to start from a cold network file system.
WORKER_TIMEOUT_S = 15.0
_CHILD_EXIT_TIMEOUT_S = 0.5  # for the child to reap its workers
_MAX_MESSAGE_BYTES = 4096
_CHILD_SCRIPT = Path(__file__).with_name("child.py")


class EndpointConfig(Struct, frozen=True):
    """NCCL's parameters for one endpoint of a connection."""

    device: str
    port: int
    gid_index: int = 0
    gid: str = ""  # the address at `gid_index`, as read from sysfs
    pkey_index: int = 0
    pkey_value: int = 0  # overrides `pkey_index` unless it is 0
    service_level: int = 0
    traffic_class: int = 0
    for_throughput: bool = False  # allocate the buffer and send queue for "measure_throughput"


class StepRequest(Struct, frozen=True):
    """One step for the endpoints of the last OPEN request."""

    name: StepName
    peer_addresses: tuple[str, ...]  # in the order of those endpoints; "" skips one
    timeout_s: float


class EndpointResult(Struct, frozen=True):
    """A worker's reply to one step."""

    outcome: RdmaOutcome = "passed"
    detail: str = ""
    address: str = ""  # from "open": what the peer's worker needs to connect and write
    gbit: float | None = None  # from "measure_throughput"
    unusable_reason: str = ""  # from "query_port"
    mtu: int = 0  # from "query_port"


START = RequestType("rdma-start", RdmaInventory, RdmaInventory)
OPEN = RequestType("rdma-open", tuple[EndpointConfig, ...], tuple[EndpointResult, ...])
STEP = RequestType("rdma-step", StepRequest, tuple[EndpointResult, ...])


class VerbsProber:
    """Handles the leader's RDMA requests. The child process gets `environ`, and exits when `loop` is closed."""

    _control_socket: socket.socket  # to the child process, once it has started

    def __init__(self, loop: EventLoop, environ: Mapping[str, str]) -> None:
        self._loop = loop
        self._environ = environ
        self._worker_sockets: list[socket.socket] = []
        self.handlers: RequestHandlers = {START: self.start, OPEN: self.open_endpoints, STEP: self.run_step}

    def start(self, inventory: RdmaInventory) -> RdmaInventory:
        """Start the child process, and return `inventory` with each active port's GIDs, MTU and `unusable_reason`.

        `probe_error` is set if the probe failed on every port that NCCL could open.
        """
        ports = list(inventory.ports)
        indexes = [index for index, port in enumerate(ports) if port.state == "ACTIVE" and not port.unusable_reason]
        if spawn_error := self._spawn_child():
            results = (EndpointResult("not-checked", spawn_error),) * len(indexes)
        else:
            self._restart_workers(len(indexes))
            configs = [EndpointConfig(ports[index].device, ports[index].number) for index in indexes]
            results = self._call_workers("query_port", configs)

        errors = []
        for index, result in zip(indexes, results, strict=True):
            # NCCL loads the same library, so it could not open the port either.
            reason = "there is no libibverbs" if "libibverbs.so" in result.detail else result.unusable_reason
            gids = fabric.read_gids(ports[index])
            ports[index] = replace(ports[index], gids=gids, unusable_reason=reason, mtu=result.mtu)
            if not reason:
                errors.append(result.detail)
        return replace(inventory, ports=tuple(ports), probe_error=errors[0] if errors and all(errors) else "")

    def open_endpoints(self, configs: Sequence[EndpointConfig]) -> tuple[EndpointResult, ...]:
        """Start a new round, with a worker and a queue pair for each of `configs`."""
        self._restart_workers(len(configs))
        return self._call_workers("open", configs)

    def run_step(self, request: StepRequest) -> tuple[EndpointResult, ...]:
        return self._call_workers(request.name, request.peer_addresses, request.timeout_s)

    def _restart_workers(self, worker_count: int) -> None:
        """Replace the workers of the previous round with `worker_count` new ones.

        The old ones exit only now, because a peer's write needs our queue pair until the peer has finished its round.
        """
        self._stop_workers()
        for _ in range(min(worker_count, MAX_ENDPOINTS)):
            parent_socket, worker_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            parent_socket.setblocking(False)
            self._worker_sockets.append(parent_socket)
            with worker_socket, contextlib.suppress(OSError):  # `_receive_result` reports a dead child
                socket.send_fds(self._control_socket, [b"!"], [worker_socket.fileno()])

    def _call_workers(
        self, method: str, arguments: Sequence[object], timeout_s: float = 0.0
    ) -> tuple[EndpointResult, ...]:
        """Call `method` on each worker's `QueuePair` with its item of `arguments`. An empty item skips the worker."""
        deadline = time.monotonic() + WORKER_TIMEOUT_S
        calls = list(zip(self._worker_sockets, arguments, strict=True))
        for sock, argument in calls:
            if argument:
                with contextlib.suppress(OSError):
                    sock.send(codec.encode([method, argument, timeout_s]))
        return tuple(self._receive_result(sock, deadline) if argument else EndpointResult() for sock, argument in calls)

    def _receive_result(self, sock: socket.socket, deadline: float) -> EndpointResult:
        if not self._loop.wait_readable(sock, deadline):
            return EndpointResult("not-checked", "the probe hung")
        try:
            return codec.decode(EndpointResult, sock.recv(_MAX_MESSAGE_BYTES))
        except (OSError, codec.DecodeError):
            return EndpointResult("not-checked", "the probe crashed")

    def _spawn_child(self) -> str:
        """Start `child.py`, and return "" or an error message."""
        spec = importlib.util.find_spec("ibverbs")
        if not spec or not spec.origin:
            return "the Python package ibverbs is not installed"
        if getattr(sys, "frozen", False):  # sys.executable is the job itself
            return "this program has no Python interpreter to start"
        site_directory = Path(spec.origin).parents[1]
        self._control_socket, child_socket = socket.socketpair()
        self._control_socket.setblocking(False)
        with child_socket:
            try:
                child = subprocess.Popen(
                    [sys.executable, "-S", _CHILD_SCRIPT, str(child_socket.fileno()), site_directory],
                    env=self._environ,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[child_socket.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                self._control_socket.close()
                return f"the probe could not be started: {error.strerror}"
        self._loop.spawn(self._stop_child_on_cancel(child))
        return ""

    async def _stop_child_on_cancel(self, child: "subprocess.Popen[bytes]") -> None:
        """Wait until the event loop is closed, and then stop `child` and its workers."""
        try:
            await asyncio.Event().wait()
        finally:
            self._stop_workers()
            self._control_socket.close()
            try:
                child.wait(_CHILD_EXIT_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):  # it may be blocked in the kernel
                    child.wait(LONG_TIMEOUT_S)

    def _stop_workers(self) -> None:
        """Close the workers' sockets, which makes them exit."""
        while self._worker_sockets:
            self._worker_sockets.pop().close()
