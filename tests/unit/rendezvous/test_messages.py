"""The keys and bytes by which different releases recognise each other. The expected values must never change."""

import json
import zlib

from netpick.model import Diagnosis, codec
from netpick.rendezvous.messages import (
    HEARTBEAT_KEY,
    Abort,
    Message,
    MessageKind,
    SessionKeys,
    decode_heartbeat,
    decode_payload,
    encode_payload,
)

DIAGNOSIS_JSON = {"code": "launch-mixed", "headline": "x", "lines": [], "nodes": [], "network": ""}


def test_store_keys():
    keys = SessionKeys("s")
    assert HEARTBEAT_KEY == "/netpick/pulse"
    assert (keys.record_count_key, keys.get_record_key(1)) == ("/netpick/s/entries", "/netpick/s/1")
    assert (keys.notify_key, keys.end_key) == ("/netpick/s/bell", "/netpick/s/end")
    assert (keys.get_inbox_key("p", 2), keys.get_reply_key("p", 2)) == ("/netpick/p/2", "/netpick/p/2r")


def test_message_framing():
    kinds = (
        MessageKind.JOIN,
        MessageKind.CHALLENGE,
        MessageKind.CHALLENGE_RESPONSE,
        MessageKind.ABORT,
        MessageKind.REPLY,
    )
    assert [Message(kind, "p", b"1\n").encode() for kind in kinds] == [
        b"Sp\n1\n",
        b"Cp\n1\n",
        b"Ap\n1\n",
        b"Vp\n1\n",
        b"Rp\n1\n",
    ]
    assert Message.decode(b"Sp\n1\n") == Message(MessageKind.JOIN, "p", b"1\n")


def test_heartbeat_json_keys():
    document = {"session": "s", "protocol": 2, "name": "node0", "job": "job 1", "beat": 7}
    document |= {"beside_job": True, "of_workers": False, "gathering": True, "falls_back_on_mismatch": True}
    document["absence"] = {"awaited": "rank 1", "diagnosis": DIAGNOSIS_JSON, "evident": True}
    assert json.loads(codec.encode(decode_heartbeat(json.dumps(document).encode()))) == document


def test_abort_writes_the_fault_key():
    payload = encode_payload(Abort(Diagnosis("launch-mixed", "x")))
    assert json.loads(zlib.decompress(payload)) == {"fault": DIAGNOSIS_JSON}


def test_abort_of_an_earlier_release_is_decoded():
    payload = zlib.compress(json.dumps({"answer": {"edits": []}, "place": {}, "fault": DIAGNOSIS_JSON}).encode())
    assert decode_payload(Abort, payload).diagnosis == Diagnosis("launch-mixed", "x")
