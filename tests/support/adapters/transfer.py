"""Sends and verifies a message between two soft-RoCE guests, through the NCCL transport that the variables select."""

import contextlib
import ctypes
import os
import random
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from multiprocessing.connection import Client, Listener
from types import SimpleNamespace

from tests.support.nccl import library
from tests.support.nccl.communicator import UniqueId
from tests.support.nccl.transport import SocketTransport

RELEASE = "newest"
_MESSAGE_BYTES = 64 << 10
_HOST_MEMORY = 1
_TIMEOUT_S = 30


class Transport(SocketTransport):
    """The NCCL transport named `net_symbol`. IB has the function table of sockets, but needs registered buffers."""

    def __init__(self, nccl, net_symbol):
        super().__init__(SimpleNamespace(symbols=nccl.symbols | {"ncclNetSocket": nccl.symbols[net_symbol]}))
        nccl.call("ncclGetUniqueId", byref(UniqueId()))  # initializes the parts of NCCL that a transport needs
        device_count, context, traffic_class = c_int(), c_void_p(), c_int(-1)
        self._call("init", byref(context), c_size_t(0), byref(traffic_class), None, None)
        self._call("devices", byref(device_count))
        self.devices = range(device_count.value)

    def transfer_buffer(self, connection, buffer, is_sender):
        memory_handle, request = c_void_p(), c_void_p()
        self._call("regMr", connection, buffer, c_size_t(_MESSAGE_BYTES), _HOST_MEMORY, byref(memory_handle))

        def post_request():
            if is_sender:
                self._call(
                    "isend", connection, buffer, c_size_t(_MESSAGE_BYTES), 0, memory_handle, None, byref(request)
                )
            else:
                array_arguments = map(
                    byref,
                    (c_void_p(ctypes.addressof(buffer)), c_size_t(_MESSAGE_BYTES), c_int(), memory_handle, c_void_p()),
                )
                self._call("irecv", connection, 1, *array_arguments, byref(request))
            return request

        _poll_until_truthy(post_request)
        _poll_until_truthy(lambda: self.is_done(request))


def send_over_each_device(guest_index, port):
    """Send a message from guest 1 to guest 0 over each device that NCCL opens, and return the devices' names."""
    is_sender = guest_index == 1
    peer = _poll_until_truthy(lambda: _try_connect(port)) if is_sender else Listener(("10.0.0.1", port)).accept()
    net_symbol = "ncclNetSocket" if os.environ.get("NCCL_NET") == "Socket" else "ncclNetIb"
    transport = Transport(library.load_library(RELEASE), net_symbol)
    for device in transport.devices:
        message = random.Random(device).randbytes(_MESSAGE_BYTES)
        buffer = ctypes.create_string_buffer(message if is_sender else bytes(_MESSAGE_BYTES), _MESSAGE_BYTES)
        transport.transfer_buffer(_open_connection(transport, device, peer, is_sender), buffer, is_sender)
        assert buffer.raw == message
        peer.send("done")
        peer.recv()
    return [transport.get_interface_name(device) for device in transport.devices]


def _try_connect(port):
    with contextlib.suppress(ConnectionRefusedError):
        return Client(("10.0.0.1", port))


def _open_connection(transport, device, peer, is_sender):
    if is_sender:
        handle = ctypes.create_string_buffer(peer.recv())
        return _poll_until_truthy(lambda: transport.connect(device, handle))
    listener, handle = transport.listen(device)
    peer.send(handle)
    return _poll_until_truthy(lambda: transport.accept(listener))


def _poll_until_truthy(attempt):
    deadline = time.monotonic() + _TIMEOUT_S
    while not (result := attempt()):
        if time.monotonic() > deadline:
            raise library.NcclError(f"NCCL made no progress for {_TIMEOUT_S} s")
        time.sleep(0.005)
    return result
