"""Malformed and forged data in the store. The tests produce all of it themselves, in their own network namespaces."""

import json
import socket
import time
import zlib

import pytest
from msgspec.structs import replace
from torch.distributed import TCPStore

from netpick.model import Edit
from netpick.rendezvous.messages import SessionKeys
from netpick.selection.decider import Decider
from tests.support.helpers import (
    TWO_HOST_CLUSTER,
    assert_trained_on,
    configure_with_leak_check,
    get_error_messages,
    get_return_values,
    make_configure_job,
    make_training_job,
)

STORE_ADDRESS = ("10.0.0.1", 29500)


def write_malformed_join_records():
    """Write to the leader's store with torch's own client, which adds the leading slash of each key itself."""
    store = TCPStore(*STORE_ADDRESS, None, False)
    while not (heartbeat := store.get("netpick/pulse")):  # it is empty until the leader's first heartbeat
        time.sleep(0.01)
    keys = SessionKeys(json.loads(heartbeat)["session"])
    participant_payloads = [b"junk", zlib.compress(b"[" * 100_000), zlib.compress(b" " * (50 << 20))]
    records = [b"", b"\x1b[2J$(reboot)", b"A0\nx", b"A0\n1", b"L0\n", b"V\xff\n", None]
    records += [b"S0\n" + payload for payload in participant_payloads]
    for record in records:
        record_number = store.add(keys.record_count_key[1:], 1)
        if record is not None:  # None stands for a participant that died between its two writes
            store.set(keys.get_record_key(record_number)[1:], record)
    store.set(keys.notify_key[1:], "")


def test_malformed_data_at_the_store_does_not_stop_the_job(run_cluster):
    def job(rank):
        if rank.rank == 1:
            write_malformed_join_records()
            for data in (b"\xff" * 999, b"GET / HTTP/1.0\r\n\r\n"):
                with socket.create_connection(STORE_ADDRESS) as sock:
                    sock.sendall(data)
            rank.idle_connection = socket.create_connection(STORE_ADDRESS)
        return make_training_job()(rank)

    assert_trained_on(get_return_values(run_cluster(TWO_HOST_CLUSTER, job)), 2)


@pytest.mark.parametrize(
    "forged_fields",
    [
        {"edits": (Edit("GLOO_SOCKET_IFNAME", None, "$(touch x)", ""),)},
        {"edits": (Edit("LD_PRELOAD", None, "x.so", ""),)},
        {"kept_variables": {"GLOO_SOCKET_IFNAME": "eth0\nA=1"}},
        {"master_addr": "a;b"},
        {"address": "`id`"},
    ],
)
def test_a_forged_node_config_never_reaches_the_environment(run_cluster, forged_fields):
    def job(rank):
        make_decision = Decider.make_decision

        def make_forged_decision(self, results):
            decision = make_decision(self, results)
            leader_config, participant_config = decision.node_configs
            return replace(decision, node_configs=(leader_config, replace(participant_config, **forged_fields)))

        Decider.make_decision = make_forged_decision
        configure_with_leak_check()

    (message,) = get_error_messages(run_cluster(TWO_HOST_CLUSTER, job)[1:], "meeting-stranger")
    assert "sent an invalid setting" in message


def test_control_characters_in_a_peers_hostname_are_escaped(run_cluster):
    def job(rank):
        socket.sethostname(f"n{rank.rank}\x1b[2J\n")
        return make_configure_job()(rank)

    results = run_cluster(TWO_HOST_CLUSTER, job, env={"WORLD_SIZE": [2, 3]})
    for message in get_error_messages(results, "launch-world-size"):
        assert "world size 3: n1\\x1b[2J\\n." in message
