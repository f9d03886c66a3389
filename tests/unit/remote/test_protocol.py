"""Framing of a node's messages, and the master address that is built from them."""

import io

import pytest

from netpick.remote.protocol import Frame, FrameKind, NodeInfo, parse_frames
from netpick.remote.session import build_master_flag


def test_frames_are_parsed_between_login_script_output():
    nested_frame = Frame(FrameKind.STDOUT, Frame(FrameKind.EXIT, b"1").encode())
    end_frame = Frame(FrameKind.END)
    truncated_frame = nested_frame.encode()[:-1]
    stream = io.BytesIO(b"late\n" + nested_frame.encode() + b"no newline" + end_frame.encode() + truncated_frame)
    assert list(parse_frames(stream)) == [
        Frame(FrameKind.MESSAGE, b"late\n"),
        nested_frame,
        Frame(FrameKind.MESSAGE, b"no newline\n"),
        end_frame,
    ]


@pytest.mark.parametrize(
    ("master_addresses", "other_addresses", "expected"),
    [
        (("10.0.0.1", "172.17.0.1", "fd00::1"), ("10.0.0.2", "172.17.0.1"), "10.0.0.1:7,[fd00::1]:7"),
        (("10.0.0.1",), ("10.0.0.1",), "10.0.0.1:7"),
        ((), (), "127.0.0.1:7"),
    ],
)
def test_master_flag_lists_the_addresses_unique_to_node_0(master_addresses, other_addresses, expected):
    assert build_master_flag([NodeInfo(master_addresses, 7), NodeInfo(other_addresses)]) == expected
