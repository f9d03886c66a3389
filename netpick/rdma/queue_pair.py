"""One endpoint of a reliable connection, configured as NCCL configures its own. Only `child.py` imports this."""

import ctypes
import errno
import json
import mmap
import os
import socket
import time
from pathlib import Path
from typing import Any

import ibverbs as verbs

Json = dict[str, Any]

_SMALL_WRITE_BYTES = 8
_LARGE_WRITE_BYTES = 16 << 10  # four packets of the largest MTU, and small enough for a low memlock limit
_THROUGHPUT_WRITE_BYTES = 1 << 20
_MAX_BURST_WRITES = 2048  # 43 ms at 400 Gbit/s
_MIN_BURST_DURATION_S = 0.1
# These exponents give 0.13 s and 1.1 s between retransmissions. With NCCL's default, a write fails only after 30 s.
_SHORT_ACK_TIMEOUT_EXPONENT = 15
_LONG_ACK_TIMEOUT_EXPONENT = 18
_MAX_SHORT_TIMEOUT_S = 1.0  # a step with a longer timeout uses the long exponent
_CONNECT_RETRY_INTERVAL_S = 0.05
_COMPLETION_QUEUE_SIZE = 8
_SEND_REQUEST_ID = 1  # receive requests have id 0
_MAX_GID_COUNT = 256  # a queue pair's GID index is one byte
_LINK_LAYER_ETHERNET = 2
_PARTITION_MASK = 0x7FFF  # the top bit of a partition key only marks full membership
# The fields of an InfiniBand GID that hold the LID for routing between subnets, and the subnet's id.
_FLID_BYTES = slice(4, 6)
_SUBNET_BYTES = slice(6, 8)
_UNRESOLVED_ERRNOS = (
    errno.ETIMEDOUT,
    errno.ENETUNREACH,
    errno.EHOSTUNREACH,
    errno.ENODEV,
    errno.ENXIO,
    errno.EADDRNOTAVAIL,
)
_ACCESS_FLAGS = verbs.AccessFlags.LOCAL_WRITE | verbs.AccessFlags.REMOTE_WRITE


class QueuePair:
    """Each public method is one step of the probe.

    It takes an `EndpointConfig` as a dict or the peer's address, and a timeout. It returns the fields of an
    `EndpointResult`, and raises only if the probe itself failed.
    """

    def query_port(self, config: Json, timeout_s: float) -> Json:
        """Return the MTU of the port in `config`, or why NCCL could not open it."""
        try:
            mtu_code = _open_device(config["device"]).query_port(config["port"]).active_mtu
        except LookupError:
            return {"unusable_reason": "libibverbs does not list it, so its provider library is missing"}
        except OSError as error:  # NCCL skips such a device, whatever the error
            return {"unusable_reason": f"its file in /dev/infiniband cannot be opened ({error.strerror or error})"}
        return {"mtu": 128 << mtu_code}  # IBV_MTU_256 is 1

    def open(self, config: Json, timeout_s: float) -> Json:
        """Create a queue pair as `config` describes, and return the address that its peer needs."""
        self._config = config
        context = _open_device(config["device"])
        self._port = context.query_port(config["port"])
        self._is_roce = self._port.link_layer == _LINK_LAYER_ETHERNET
        self._gid = bytes(16)
        if config["gid_index"] < min(self._port.gid_tbl_len, _MAX_GID_COUNT):
            self._gid = context.query_gid(config["port"], config["gid_index"]).raw
        if self._is_roce:
            gid_address = _format_gid(self._gid)
            if gid_address != config["gid"]:
                raise RuntimeError("sysfs and libibverbs show different GIDs")
            if not gid_address:
                return {"outcome": "no-gid"}

        # The connectivity test sends two writes.
        buffer_size, send_queue_depth = _LARGE_WRITE_BYTES, 2
        if config["for_throughput"]:
            buffer_size, send_queue_depth = _THROUGHPUT_WRITE_BYTES, _MAX_BURST_WRITES
        self._buffer = mmap.mmap(-1, buffer_size, flags=mmap.MAP_PRIVATE)
        buffer_address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        protection_domain = context.alloc_pd()
        self._memory_region = protection_domain.reg_mr(buffer_address, buffer_size, _ACCESS_FLAGS)
        self._cq = context.create_cq(_COMPLETION_QUEUE_SIZE)
        self._qp = protection_domain.create_qp(
            verbs.QPInitAttr(send_cq=self._cq, recv_cq=self._cq, max_send_wr=send_queue_depth, max_recv_wr=2)
        )
        self._qp.to_init(config["port"], _ACCESS_FLAGS, pkey_index=_find_pkey_index(config))
        self._qp.post_recv([verbs.RecvWR(), verbs.RecvWR()])  # each write with immediate data consumes one
        # A random packet sequence number keeps the packets of another connection from being accepted.
        self._psn = int.from_bytes(os.urandom(3), "big")
        address = {
            "qp_number": self._qp.qp_num,
            "psn": self._psn,
            "lid": self._port.lid,
            "gid": self._gid.hex(),
            "mtu": self._port.active_mtu,
            "buffer_address": buffer_address,
            "buffer_size": buffer_size,
            "rkey": self._memory_region.rkey,
        }
        return {"address": json.dumps(address)}

    def connect(self, peer_address: str, timeout_s: float) -> Json:
        """Connect to `peer_address`, retrying for `timeout_s` while it does not resolve."""
        self._peer = json.loads(peer_address)
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                self._enter_ready_to_receive()
                break
            except OSError as error:
                if error.errno not in _UNRESOLVED_ERRNOS:
                    raise
                if time.monotonic() >= deadline:
                    return {"outcome": "unresolved", "detail": f"error {error.errno}"}
                time.sleep(_CONNECT_RETRY_INTERVAL_S)
        exponent = _LONG_ACK_TIMEOUT_EXPONENT if timeout_s > _MAX_SHORT_TIMEOUT_S else _SHORT_ACK_TIMEOUT_EXPONENT
        self._qp.to_rts(self._psn, timeout=exponent)
        return {}

    def test_writes(self, peer_address: str, timeout_s: float) -> Json:
        """Send a small and then a large write, to distinguish a dead path from one that drops large frames."""
        for size, failure_outcome in ((_SMALL_WRITE_BYTES, "silent"), (_LARGE_WRITE_BYTES, "big-frames")):
            self._qp.post_send(self._build_write(size, verbs.WROpcode.RDMA_WRITE_WITH_IMM, is_signaled=True))
            if not self._wait_for_ack(timeout_s, poll_interval_s=0.0005):
                return {"outcome": failure_outcome}
        return {}

    def measure_throughput(self, peer_address: str, timeout_s: float) -> Json:
        """Time bursts of writes that double in length, and return the throughput of the last.

        Each burst is posted in one call, so the speed of Python does not affect the result.
        """
        size = min(self._memory_region.length, self._peer["buffer_size"])
        unsignaled_write = self._build_write(size, verbs.WROpcode.RDMA_WRITE, is_signaled=False)
        signaled_write = self._build_write(size, verbs.WROpcode.RDMA_WRITE, is_signaled=True)
        write_count = 1
        while True:
            burst = [unsignaled_write] * (write_count - 1) + [signaled_write]
            start_time = time.perf_counter()
            self._qp.post_send(burst)
            if not self._wait_for_ack(timeout_s, poll_interval_s=0.0001):
                raise RuntimeError("the writes stalled")
            elapsed_s = time.perf_counter() - start_time
            if elapsed_s >= _MIN_BURST_DURATION_S or write_count == _MAX_BURST_WRITES:
                return {"gbit": round(write_count * size * 8 / elapsed_s / 1e9, 6)}
            write_count = min(2 * write_count, _MAX_BURST_WRITES)

    def _enter_ready_to_receive(self) -> None:
        """Move the queue pair to the RTR state.

        `ibverbs`' own `to_rtr` always sends a global route header, but NCCL omits it within an InfiniBand subnet.
        """
        peer_gid, peer_lid = bytes.fromhex(self._peer["gid"]), self._peer["lid"]
        if self._is_roce:
            self._set_path(peer_lid, is_global=True)
        elif peer_gid[_SUBNET_BYTES] != self._gid[_SUBNET_BYTES]:
            self._set_path(int.from_bytes(peer_gid[_FLID_BYTES], "big") or peer_lid, is_global=True)
        else:
            try:
                self._set_path(peer_lid, is_global=False)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._set_path(peer_lid, is_global=True)  # some virtual functions require the header

    def _set_path(self, destination_lid: int, is_global: bool) -> None:
        """Enter RTR with a path to `destination_lid`. With `is_global`, packets get a global route header."""
        config, peer, mask = self._config, self._peer, verbs.QPAttrMask
        address_handle = verbs.AHAttr(
            dgid=bytes.fromhex(peer["gid"]),
            sgid_index=config["gid_index"],
            dlid=destination_lid,
            is_global=is_global,
            port_num=config["port"],
            hop_limit=255,
            traffic_class=config["traffic_class"] if self._is_roce else 0,
            sl=config["service_level"],
        )
        path_mask = mask.STATE | mask.AV | mask.PATH_MTU | mask.DEST_QPN | mask.RQ_PSN
        self._qp.modify(
            path_mask | mask.MAX_DEST_RD_ATOMIC | mask.MIN_RNR_TIMER,
            ah_attr=address_handle,
            qp_state=verbs.QPState.RTR,
            path_mtu=min(self._port.active_mtu, peer["mtu"]),
            dest_qp_num=peer["qp_number"],
            rq_psn=peer["psn"],
            max_dest_rd_atomic=1,
            min_rnr_timer=12,
        )

    def _build_write(self, size: int, opcode: int, is_signaled: bool) -> Any:
        """Return a work request that writes `size` bytes to the peer. It has a completion only if `is_signaled`."""
        return verbs.SendWR(
            wr_id=_SEND_REQUEST_ID,
            sg_list=[self._memory_region.sge(size)],
            opcode=opcode,
            send_flags=verbs.SendFlags.SIGNALED if is_signaled else 0,
            remote_addr=self._peer["buffer_address"],
            rkey=self._peer["rkey"],
        )

    def _wait_for_ack(self, timeout_s: float, poll_interval_s: float) -> bool:
        """Return whether the peer acknowledges the pending signaled write within `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while True:
            # The clock is read before the poll, so that a scheduling delay is never reported as a timeout.
            is_expired = time.monotonic() >= deadline
            for completion in self._cq.poll(_COMPLETION_QUEUE_SIZE):
                if completion.wr_id == _SEND_REQUEST_ID:
                    if completion.status == verbs.WCStatus.RETRY_EXC_ERR:
                        return False
                    completion.raise_for_status()
                    return True
            if is_expired:
                return False
            time.sleep(poll_interval_s)


def _format_gid(gid: bytes) -> str:
    """Return `gid` in the form of `Gid.address`, or "" if it is an empty table entry."""
    if not any(gid.removeprefix(b"\xfe\x80")):
        return ""
    return socket.inet_ntop(socket.AF_INET6, gid).removeprefix("::ffff:")


def _find_pkey_index(config: Json) -> int:
    """Return the index in the port's partition table that `config` selects, by value or else by index."""
    if not (pkey_value := config["pkey_value"]):
        return int(config["pkey_index"])
    table_directory = Path(f"/sys/class/infiniband/{config['device']}/ports/{config['port']}/pkeys")
    for index in sorted(map(int, os.listdir(table_directory))):
        if int((table_directory / str(index)).read_text(), 16) & _PARTITION_MASK == pkey_value & _PARTITION_MASK:
            return index
    raise LookupError(f"NCCL_IB_PKEY_VALUE={pkey_value:#x} is not among the port's partitions")


def _open_device(name: str) -> Any:
    """Open the device called `name`. Raise KeyError if libibverbs does not list it."""
    return {device.name: device for device in verbs.get_device_list()}[name].open()
