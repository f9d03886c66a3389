"""Parsing of --hosts and --hostfile."""

import random

import pytest

from netpick import UsageError
from netpick.remote import hostlist
from netpick.remote.hostlist import SshHost


@pytest.fixture
def read_hostfile(tmp_path):
    """Return a function that writes `content` to a host file, and parses it."""

    def write_and_read(content):
        (tmp_path / "rack").write_bytes(content)
        return hostlist.read_hostfiles([str(tmp_path / "rack")])

    return write_and_read


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["b,a"], "b a"),
        (["b", "a"], "b a"),
        ([" b , a,\r\n"], "b a"),
        (["b a"], "b a"),
        (["['b', 'a']"], "b a"),
        (["me@gpu1,me@corp.example@gpu2"], "me@gpu1 me@corp.example@gpu2"),
        (["node[0-2]"], "node0 node1 node2"),
        (["me@n[08-10, 3].ib,last"], "me@n08.ib me@n09.ib me@n10.ib me@n3.ib last"),
        (["r[1-2]n[1,3]"], "r1n1 r1n3 r2n1 r2n3"),
        (["10.0.0.[9-10]"], "10.0.0.9 10.0.0.10"),
        (["[fd00::1]"], "fd00::1"),
        (["b:8,me@10.0.0.1:4,n[1-2]:8,[fd00::1]:8,fd00::1:8"], "b me@10.0.0.1 n1 n2 fd00::1 fd00::1:8"),
        (["b slots=8,a slots=8 user=u port=2222"], "b u@a:2222"),
        (["[fd00::1],me@[fd00::2],fe80::1%eth0"], "fd00::1 me@fd00::2 fe80::1%eth0"),
    ],
)
def test_host_list_preserves_order(values, expected):
    assert [str(host) for host in hostlist.parse_host_flags(values)] == expected.split()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (" , ", "lists no host"),
        ("a,b,A", "A is listed twice"),
        ("-oProxyCommand=x", "is not a host name"),
        ("me@-J", "is not a host name"),
        ("-l@a", "is not a user name"),
        ("a;b", "is not a host name"),
        ("$(x)", "is not a host name"),
        ("a\x1b[2J", "is not a host name"),
        ("a,8", "'8' is not a host name"),
        ("a:2222", "For a port, write 'a port=2222'"),
        ("slots=8", "is not a host name"),
        ("n[3-1]", "is not an ascending range"),
        ("n[1-", "is not a host name"),
        ("n[0-999999999]", "more than 1024 hosts"),
        ("n[0-999][0-999][0-999]", "more than 1024 hosts"),
        ("a[0-999],b[0-999]", "more than 1024 hosts"),
    ],
)
def test_invalid_host_list_raises_with_its_cause(value, message):
    with pytest.raises(UsageError, match=message):
        hostlist.parse_host_flags([value])


@pytest.mark.parametrize(
    "content",
    [
        b"b slots=8\na slots=8\n",
        b"\xef\xbb\xbf# the rack\r\nb slots=8\r\n\r\n  a\tslots = 8   # new\r\n",
        b"b\ra",
        b"b:8\na:8\n",
        b"b slots=8,a slots=8\n",
        b"b, a,\n",
        b"b slots=4 max-slots=8\na cpu=2 // Open MPI accepts this comment too",
        b"b\nb\na\na\nb\n",
        b"# caf\xe9\nhead slots=0\nb\xc2\xa0Slots=8\n'a'\n",
    ],
)
def test_hostfile_accepts_any_encoding_and_syntax_variant(read_hostfile, content):
    assert read_hostfile(content) == [SshHost("b"), SshHost("a")]


def test_hostfile_accepts_users_ports_and_ranges(read_hostfile):
    expected = [SshHost("a", "me"), SshHost("b", "you", 2222), SshHost("c1"), SshHost("c2")]
    assert read_hostfile(b"me@a\nb user=you port=2222\nc[1-2] slots=8") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# none\n", "lists no host"),
        ("a slots=8\n".encode("utf-16"), "save it as UTF-8"),
        (b"a\n10.0.0.2 b\n", "line 2: 'b' follows the host"),
        (b"a,8\n", "line 1: '8' is not a host name"),
        (b"a slots=8 b slots=8\n", "'b' follows the host"),
        (b"a slots=8;b\n", "not a number"),
        (b"me@a user=you\n", "two different users"),
        (b"a user=-oProxyCommand\n", "is not a user name"),
        (b"a port=ssh\n", "the port must be"),
        (b"-oProxyCommand=x slots=1\n", "is not a host name"),
    ],
)
def test_invalid_hostfile_raises_with_its_line_number(read_hostfile, content, message):
    with pytest.raises(UsageError, match=message):
        read_hostfile(content)


def test_ignored_hostfile_entries_are_logged(read_hostfile, caplog):
    assert read_hostfile(b"head slots=0\na:8 ifhn=a-ib\nlogin:0") == [SshHost("a")]
    assert "ignoring head (0 slots), ifhn=a-ib and login (0 slots)." in caplog.text


def test_hostfiles_are_concatenated_and_hostfile_lines_round_trip(tmp_path):
    hosts = [SshHost("a", "me", 22), SshHost("fd00::1"), SshHost("b", port=2222)]
    paths = [tmp_path / str(index) for index in range(len(hosts))]
    for path, host in zip(paths, hosts, strict=True):
        path.write_text(host.hostfile_line)
    assert hostlist.read_hostfiles([str(path) for path in paths]) == hosts


def test_infinite_hostfile_is_rejected():
    with pytest.raises(UsageError, match="larger than 4 MiB"):
        hostlist.read_hostfiles(["/dev/zero"])


def test_random_text_never_yields_an_ssh_option_or_a_shell_metacharacter():
    rng = random.Random(1)
    for _ in range(3000):
        try:
            hosts = hostlist.parse_host_flags(["".join(rng.choices("ab01-@[],:% ;$'\n", k=rng.randint(1, 7)))])
        except UsageError:
            continue
        for host in hosts:
            assert not host.name.startswith("-") and not host.destination.startswith("-")
            assert not set(host.destination) & set("[], ;$'\n")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("me@a,b port=2222,10.0.0.1", "a b 10.0.0.1"),
        ("a,a port=2222,me@b", "a a:2222 b"),
        ("me@a,you@A", "me@a you@A"),
    ],
)
def test_node_names_include_the_user_and_port_only_to_stay_distinct(value, expected):
    assert list(hostlist.assign_node_names(hostlist.parse_host_flags([value])).values()) == expected.split()
