"""Seeded fuzzing of netpick's parsers. Each returns a result or raises its own error."""

import contextlib
import json
import random
import re
import zlib
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

import pytest

from netpick import UsageError, options
from netpick.backends import nccl
from netpick.host import settings
from netpick.launch import mpi, slurm
from netpick.launch.command import parse_command
from netpick.model import Node, NodeConfig, ParticipantInfo, addresses, codec
from netpick.options import MasterAddress
from netpick.remote import hostlist
from netpick.rendezvous import messages
from tests.support.helpers import run_cli

TEXT_FRAGMENTS = [
    *"[],-:=^!/*. \r\n\t\0'\"%\\²٣é\udc80",
    "eth",
    "0",
    "12",
    "999999999999999999999",
    "tcp://",
    "::",
    "--nnodes",
    "NCCL_",
]
HOST_FRAGMENTS = [*"[],-:=@%#/ \r\n'²", "n", "0", "12", "[0-3]", "[0-1023]", "slots=", "port=", "user=", "fe80::1"]
TORCHRUN_WORDS = """torchrun torchrun env python -m torch.distributed.run --nnodes --nnodes=1:4 2 --no --new --new=1 --
    --standalone --master-addr --rdzv-endpoint {master_addr} a.py a.sh bash -c $( ) ` ' " ; && \\ # A=1""".split()  # noqa: SIM905
SAVED_FILES = sorted((Path(__file__).parents[1] / "saved").glob("*.json"))
UNEXPECTED_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    1e308,
    float("nan"),
    "",
    "x",
    "\x1b[2J",
    "10.0.0.1",
    "::",
    [],
    {},
    [[]],
    [0],
]


def generate_texts(seed, count=3000):
    generator = random.Random(seed)
    return ("".join(generator.choices(TEXT_FRAGMENTS, k=generator.randrange(9))) for _ in range(count))


def mutate_document(document, generator):
    document = json.loads(json.dumps(document))
    container = document
    while True:
        key = generator.choice(list(container) if isinstance(container, dict) else range(len(container)))
        if not (isinstance(container[key], (dict, list)) and container[key]) or generator.random() < 0.1:
            break
        container = container[key]
    if generator.random() < 0.2:
        del container[key]
    else:
        container[key] = generator.choice(UNEXPECTED_VALUES)
    return json.dumps(document)


def generate_valid_option(name, generator):
    """Return a valid text for the option `name`, and its parsed value."""
    if name == "master":
        host = generator.choice(
            [
                f"n{generator.randrange(999)}.x-y",
                str(IPv4Address(generator.getrandbits(32))),
                str(IPv6Address(generator.getrandbits(128))),
            ]
        )
        port = generator.choice([None, generator.randrange(1, 65536)])
        return generator.choice(["", "tcp://"]) + (
            addresses.format_host_port(host, port) if port else host
        ), MasterAddress(host, port)
    if name == "interfaces":
        words = generator.choices(
            ["eth*", "!eth0", "ib[01]", "10.1.0.0/16", "!fd00::/8", "Ethernet 2"], k=generator.randrange(1, 5)
        )
        return generator.choice([",", " , "]).join(words), tuple(words)
    if name in ("backend", "override"):
        parsed_by_text = (
            {"NCCL": "nccl", "cpu:gloo": "gloo"} if name == "backend" else {"On": True, "1": True, "false": False}
        )
        return generator.choice(list(parsed_by_text.items()))
    number = generator.uniform(0.001, 1e6) if name == "timeout" else generator.randrange(1, 17)
    return str(number), number


def format_option(value):
    if isinstance(value, MasterAddress):
        return ",".join(addresses.format_host_port(host, value.port) if value.port else host for host in value.hosts)
    return ",".join(value) if isinstance(value, tuple) else str(value)


def try_parse_option(name, text):
    """Return the parsed value and None, or None and the error message."""
    try:
        parsed = options.parse_options({}, **{name: text})
    except UsageError as error:
        return None, error.diagnosis.headline
    return parsed.unsupported_backend or getattr(parsed, name), None


OPTIONS = ["backend", "master", "rank", "nnodes", "interfaces", "timeout", "override", "streams"]


@pytest.mark.parametrize("name", OPTIONS)
def test_a_valid_option_is_parsed_alike_with_any_quotes_and_whitespace(name):
    generator = random.Random(name)
    for _ in range(200):
        text, expected = generate_valid_option(name, generator)
        saved = generator.choice(["{}", " {} ", "{}\r\n", '"{}"', "'{}'\r", "\t{}"]).format(text)
        assert try_parse_option(name, saved) == (expected, None), saved
        assert getattr(options.parse_options({f"NETPICK_{name.upper()}": saved}), name) == expected, saved


@pytest.mark.parametrize("name", OPTIONS)
def test_a_mutated_option_is_rejected_by_name_or_survives_a_round_trip(name):
    generator, error_count = random.Random(name), 0
    for _ in range(400):
        text = generate_valid_option(name, generator)[0]
        cut = generator.randrange(len(text) + 1)
        text = text[:cut] + generator.choice(TEXT_FRAGMENTS) + text[cut + generator.randrange(2) :]
        value, error_message = try_parse_option(name, text)
        if error_message:
            error_count += 1
            assert error_message.startswith(f"{name}={text!r:.80} "), text
        else:
            assert try_parse_option(name, format_option(value)) == (value, None), text
    assert 0 < error_count < 400


def test_a_master_holds_nothing_that_a_shell_or_a_url_would_misread():
    for text in generate_texts("master"):
        master = try_parse_option("master", text)[0]
        assert not master or all(re.fullmatch(r"[\w.:%-]+", host, re.ASCII) for host in master.hosts), text


def test_node_lists_and_mpirun_addresses():
    for text in generate_texts(1):
        with contextlib.suppress(ValueError):
            assert set(slurm.parse_first_host(text)) <= set("eth0129-.nodsNCL_"), text
        assert all(map(addresses.is_numeric, mpi.parse_mpirun_addresses(f"1.0;tcp://{text}:47")))


def test_nccl_syntax():
    for text in generate_texts(2):
        if not text.strip().startswith("^"):
            assert nccl.compile_name_filter(text)("eth0") != nccl.compile_name_filter("^" + text)("eth0"), text
        assert all(name.startswith("NCCL_") for name in settings.parse_conf(text))


@pytest.mark.parametrize("message", [ParticipantInfo("a", "b", 2, presets={"x": "y"}), Node("a", ()), NodeConfig()])
def test_a_mutated_message_decodes_or_raises_decode_error(message):
    generator, encoded = random.Random(3), messages.encode_payload(message)
    assert messages.decode_payload(type(message), encoded) == message
    for _ in range(1000):
        changed = zlib.compress(mutate_document(json.loads(codec.encode(message)), generator).encode())
        for data in (changed, encoded[: generator.randrange(len(encoded))], generator.randbytes(20)):
            with contextlib.suppress(codec.DecodeError):
                assert isinstance(messages.decode_payload(type(message), data), type(message))


@pytest.mark.parametrize(
    "data", [b"[" * 1_000_000, b" " * (100 << 20) + b"{}", b"9" * 100_000], ids=["deep", "huge", "long"]
)
def test_oversized_messages_are_rejected(data):
    with pytest.raises(codec.DecodeError):
        messages.decode_payload(NodeConfig, zlib.compress(data, 1))


@pytest.mark.parametrize("saved", SAVED_FILES, ids=lambda path: path.stem)
def test_a_mutated_saved_file_is_explained_or_rejected(saved, tmp_path):
    generator, document = random.Random(4), json.loads(saved.read_text())
    for _ in range(250):
        (tmp_path / "f").write_text(text := mutate_document(document, generator))
        code, out, err = run_cli("explain", tmp_path / "f")
        assert out or (code == 2 and "[usage-file]" in err), text
        assert "\x1b" not in out + err


@pytest.mark.parametrize(
    ("key", "value"), [("ranks", -1), ("cpus", -8), ("prefix", 129), ("prefix", 33), ("rtt", -0.5), ("port", "mlx5_99")]
)
def test_a_survey_with_an_out_of_range_value_is_rejected(key, value, tmp_path):
    def replace_value(record):
        return record | {key: value} if type(record.get(key)) is type(value) else record

    (saved,) = (path for path in SAVED_FILES if path.stem == "survey-1-rdma-rails")
    (tmp_path / "f").write_text(json.dumps(json.loads(saved.read_text(), object_hook=replace_value)))
    code, _, err = run_cli("explain", tmp_path / "f")
    assert code == 2 and "[usage-file]" in err and key in err


def test_a_host_list_is_rejected_or_survives_a_round_trip(tmp_path):
    generator, parsed_count = random.Random(5), 0
    for _ in range(1500):
        text = "n" + "".join(generator.choices(HOST_FRAGMENTS, k=generator.randrange(6)))
        try:
            hosts = hostlist.parse_host_flags([text])
        except UsageError:
            continue
        parsed_count += 1
        (tmp_path / "hosts").write_text("\n".join(host.hostfile_line for host in hosts))
        assert hostlist.read_hostfiles([str(tmp_path / "hosts")]) == hosts, text
    assert parsed_count > 100


@pytest.mark.parametrize(
    "text",
    [
        "[" * 1_000_000,
        "n" + "[0-1023]" * 200_000,
        "n" * 1_000_000 + "[0-1023]",
        "n[0-1023]," * 200_000,
        "n[0-1023] slots=0," * 100_000,
        "n slots=" + "9" * 5000,
    ],
    ids=["unclosed", "product", "long-name", "repeated", "excluded", "long-number"],
)
def test_an_oversized_host_file_is_rejected_without_expanding_it(text, tmp_path):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(UsageError, match="line 1"):
        hostlist.read_hostfiles([str(tmp_path / "hosts")])


def test_any_torchrun_line_is_parsed_and_keeps_its_words():
    generator, torchrun_count = random.Random(6), 0
    for _ in range(1000):
        words = ["torchrun", *generator.choices(TORCHRUN_WORDS, k=generator.randrange(8))]
        command = parse_command(words, {})
        torchrun_count += command.torchrun.is_on_command_line
        assert command.words == tuple(words) and command.flags_end < len(words), words
        script = parse_command(["bash", "-c", " ".join(words)], {})
        assert all(line.is_on_command_line for line in script.find_torchruns_in_scripts()), words
    assert torchrun_count > 100
