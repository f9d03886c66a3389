"""Calls NCCL's built-in socket transport, through the table of functions that a network plugin would fill in."""

import ctypes
import re
from ctypes import byref, c_int, c_size_t, c_void_p

from tests.support.nccl.library import NcclError

# The leading fields of ncclNet_t, which are the same in every version.
_TABLE_FIELDS = (
    "name init devices getProperties listen connect accept regMr regMrDmaBuf deregMr isend irecv iflush test"
)
_KNOWN_VERSIONS = range(8, 13)
_HANDLE_SIZE = 128


class SocketTransport:
    """NCCL's socket transport. ncclCommInitRank must have run, because it makes the transport list its interfaces.

    No call blocks. `connect` and `accept` return None until the connection is ready, and must be called again.
    """

    def __init__(self, library):
        matches = (re.search(r"SocketGetProperties.*_v(\d+)_t", name) for name in library.symbols)
        self._version = max(int(match[1]) for match in matches if match)
        if self._version not in _KNOWN_VERSIONS:
            raise NcclError(f"transport.py does not support the signatures of ncclNet_v{self._version}_t")
        names = _TABLE_FIELDS.split()
        table = (c_void_p * len(names)).from_address(library.symbols["ncclNetSocket"])
        self._functions = {
            name: ctypes.CFUNCTYPE(c_int)(address) for name, address in zip(names, table, strict=True) if address
        }
        self._context = (None,) if self._version >= 11 else ()  # the socket transport ignores it

    def get_interface_name(self, device):
        properties = (ctypes.c_char_p * 64)()  # the name is the first field
        self._call("getProperties", device, properties)
        return properties[0].decode()

    def listen(self, device):
        """Listen on `device`. Return the listener, and the handle with which a peer connects to it."""
        listener, handle = c_void_p(), ctypes.create_string_buffer(_HANDLE_SIZE)
        self._call("listen", *self._context, device, handle, byref(listener))
        return listener, handle.raw

    def connect(self, device, handle):
        """Connect to `handle`. NCCL stores its progress there, so pass the same buffer in each call."""
        connection = c_void_p()
        traffic_class = (byref(c_int(-1)),) if self._version == 10 else ()
        self._call("connect", *self._context, device, *traffic_class, handle, byref(connection), byref(c_void_p()))
        return connection or None

    def accept(self, listener):
        connection = c_void_p()
        self._call("accept", listener, byref(connection), byref(c_void_p()))
        return connection or None

    def send(self, connection, address, size):
        request, tag, registration = c_void_p(), 0, None
        profiler = (None,) if self._version >= 10 else ()
        self._call("isend", connection, c_void_p(address), c_size_t(size), tag, registration, *profiler, byref(request))
        return request

    def receive(self, connection, address, size):
        request = c_void_p()
        addresses, sizes, tags, registrations = map(byref, (c_void_p(address), c_size_t(size), c_int(), c_void_p()))
        profilers = (byref(c_void_p()),) if self._version >= 10 else ()
        self._call("irecv", connection, 1, addresses, sizes, tags, registrations, *profilers, byref(request))
        return request

    def is_done(self, request):
        """Return whether `request` has completed. It makes progress only during this call."""
        done = c_int()
        self._call("test", request, byref(done), byref(c_int()))
        return bool(done)

    def _call(self, name, *arguments):
        if code := self._functions[name](*arguments):
            raise NcclError(f"the socket transport's {name} returned {code}")
