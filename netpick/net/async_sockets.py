"""Awaitable calls on non-blocking sockets, for tasks of an `EventLoop`.

Every `deadline` is a `time.monotonic()` value. The calls work on plain sockets, because the callers need socket options
and exact errno values, and asyncio's streams would add a transport and a protocol to each of hundreds of connections.
"""

import asyncio
import errno
import math
import os
import socket
import ssl

_CONNECT_STARTED_CODES = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


async def wait_readable(sock: socket.socket, deadline: float = math.inf) -> bool:
    """Return whether `sock` became readable by `deadline`."""
    loop, descriptor = asyncio.get_running_loop(), sock.fileno()
    is_ready: asyncio.Future[bool] = loop.create_future()
    loop.add_reader(descriptor, set_result_once, is_ready, True)
    try:
        return await wait_for_flag(is_ready, deadline)
    finally:
        loop.remove_reader(descriptor)


async def wait_writable(sock: socket.socket, deadline: float = math.inf) -> bool:
    """Return whether `sock` became writable by `deadline`."""
    loop, descriptor = asyncio.get_running_loop(), sock.fileno()
    is_ready: asyncio.Future[bool] = loop.create_future()
    loop.add_writer(descriptor, set_result_once, is_ready, True)
    try:
        return await wait_for_flag(is_ready, deadline)
    finally:
        loop.remove_writer(descriptor)


async def wait_for_flag(flag: asyncio.Future[bool], deadline: float) -> bool:
    """Return the result of `flag`, which is set to False if it is still pending at `deadline`.

    asyncio runs I/O callbacks before timers. Unlike with `asyncio.timeout`, a socket that is ready therefore wins over
    an expired deadline, and a process that was suspended or had no CPU does not report a false timeout.
    """
    if deadline == math.inf:
        return await flag
    timer = flag.get_loop().call_at(deadline, set_result_once, flag, False)
    try:
        return await flag
    finally:
        timer.cancel()


def set_result_once[T](future: asyncio.Future[T], value: T) -> None:
    """Set the result of `future` to `value`, unless it already has one or was cancelled."""
    if not future.done():
        future.set_result(value)


async def connect(sock: socket.socket, address: tuple[object, ...], deadline: float = math.inf) -> None:
    """Make `sock` non-blocking, set TCP_NODELAY, and connect it to the numeric `address`.

    Raises:
        TimeoutError: The handshake did not complete by `deadline`.
        OSError: The connection failed. `errno` has the kernel's code.
    """
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    error_code = sock.connect_ex(address)
    if error_code in _CONNECT_STARTED_CODES:
        if not await wait_writable(sock, deadline):
            raise TimeoutError
        error_code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if error_code:
        raise OSError(error_code, os.strerror(error_code))


async def complete_tls_handshake(sock: ssl.SSLSocket, deadline: float) -> None:
    """Run the handshake of the non-blocking `sock`. Raises SSLError if it fails, and TimeoutError at `deadline`."""
    while True:
        try:
            return sock.do_handshake()
        except ssl.SSLWantReadError:
            is_ready = await wait_readable(sock, deadline)
        except ssl.SSLWantWriteError:
            is_ready = await wait_writable(sock, deadline)
        if not is_ready:
            raise TimeoutError


async def receive_exactly(sock: socket.socket, size: int, deadline: float = math.inf) -> bytes:
    """Return the next `size` bytes from `sock`.

    Raises:
        TimeoutError: They did not all arrive by `deadline`.
        ConnectionResetError: The peer closed the connection first.
    """
    data = b""
    while len(data) < size:
        try:
            chunk = sock.recv(size - len(data))
        except (BlockingIOError, ssl.SSLWantReadError):
            if not await wait_readable(sock, deadline):
                raise TimeoutError from None
            continue
        if not chunk:
            raise ConnectionResetError("connection closed by peer")
        data += chunk
    return data


async def send_all(sock: socket.socket, data: bytes, deadline: float = math.inf) -> None:
    """Send all of `data` on `sock`. Raises TimeoutError if the kernel has not accepted it by `deadline`."""
    while data:
        try:
            data = data[sock.send(data) :]
        except (BlockingIOError, ssl.SSLWantWriteError):
            if not await wait_writable(sock, deadline):
                raise TimeoutError from None
