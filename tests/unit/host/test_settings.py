"""Reading the user's settings from the environment and NCCL's configuration files."""

import sys
from types import SimpleNamespace

import pytest

from netpick.backends import gloo, nccl
from netpick.host import settings
from tests.support.multihomed_node import format_addresses, make_multihomed_node


@pytest.fixture(autouse=True)
def conf_directory(tmp_path, monkeypatch):
    """Return a directory that replaces /etc, and make torch appear to use NVIDIA's NCCL."""
    monkeypatch.setattr(settings, "SYSTEM_CONF_DIRECTORY", tmp_path)
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda="12.8", hip=None))
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        b"NCCL_SOCKET_IFNAME==eth10",
        b"\xef\xbb\xbf\r\nNCCL_SOCKET_IFNAME==eth10\r\n\r\n",
        b"# NCCL_SOCKET_IFNAME=no \xe9\nNCCL_SOCKET_IFNAME==eth10\nNCCL_SOCKET_IFNAME=later\n",
        b'NCCL_SOCKET_IFNAME= "=eth10"  # fast\n',
    ],
)
def test_conf_file_tolerates_encodings_comments_and_quotes(tmp_path, content):
    (tmp_path / ".nccl.conf").write_bytes(content)
    environ = {"HOME": str(tmp_path)}
    node = make_multihomed_node(settings.read_backend_settings(environ))
    assert format_addresses(nccl.get_preset_endpoints(node)) == "10.10.0.1"
    assert settings.find_typos(environ) == {}


@pytest.mark.parametrize(
    "name", ["export NCCL_IB_DISABLE", "\ufeffNCCL_IB_DISABLE", "NCCL_IB_DISABLE ", "\tNCCL_IB_DISABLE"]
)
def test_line_that_nccl_ignores_is_reported_and_not_applied(conf_directory, name):
    (conf_directory / "nccl.conf").write_text(f"{name}=1\n", "utf-8")
    assert settings.read_backend_settings({}) == {}
    [(location, correction)] = settings.find_typos({}).items()
    assert location == f"{name!a} in {conf_directory}/nccl.conf"
    assert correction.startswith("NCCL_IB_DISABLE=")


def test_precedence_is_environment_then_user_file_then_system_file(conf_directory):
    (conf_directory / "nccl.conf").write_text(
        "NCCL_SOCKET_IFNAME=system\nNCCL_NET=system\nNCCL_IB_HCA=system\nNCCL_DEBUG=x"
    )
    user_file = conf_directory / "user.conf"
    user_file.write_text("NCCL_SOCKET_IFNAME=user\nNCCL_NET=user")
    environ = {"NCCL_CONF_FILE": str(user_file), nccl.IFNAME_VARIABLE: "env", "SECRET": "x"}
    expected = {nccl.IFNAME_VARIABLE: "env", "NCCL_NET": "user", "NCCL_IB_HCA": "system"}
    assert settings.read_backend_settings(environ) == expected


def test_rccl_reads_its_own_conf_files(conf_directory, monkeypatch):
    for library in ("nccl", "rccl"):
        (conf_directory / f"{library}.conf").write_text(f"NCCL_IB_HCA={library}")
        (conf_directory / f".{library}.conf").write_text(f"NCCL_NET={library}")
    environ = {"HOME": str(conf_directory)}
    assert settings.read_backend_settings(environ) == {"NCCL_IB_HCA": "nccl", "NCCL_NET": "nccl"}
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda=None, hip="6.4"))
    assert settings.read_backend_settings(environ) == {"NCCL_IB_HCA": "rccl", "NCCL_NET": "rccl"}


@pytest.mark.parametrize(
    ("value", "expected"), [("3", 3), (" -1 # auto", -1), ("0x7fff", 32767), ("010", 8), ("yes", 0), ('"1"', 0)]
)
def test_integers_are_parsed_as_nccl_parses_them(value, expected):
    node = make_multihomed_node(settings.read_backend_settings({"NCCL_IB_PKEY": value}))
    assert node.get_integer_setting("NCCL_IB_PKEY", 5) == expected


def test_misspelled_variables_are_distinguished_from_valid_ones():
    corrections = {
        "NCCL_SOCKET_IFNAM": nccl.IFNAME_VARIABLE,
        "gloo_socket_ifname": gloo.IFNAME_VARIABLE,
        "NETPICK_INTERFACE": "NETPICK_INTERFACES",
    }
    valid_names = """NCCL_OOB_NET_IFNAME NCCL_SOCKET_RETRY_CNT NCCL_P2P_DISABLE NCCL_SHM_DISABLE NCCL_PXN_DISABLE NCCL_IB_HCA
        NCCL_SOCKET_NTHREADS NCCL_SOCKET_INLINE NETPICK NETPICK_CHOICE MASTER_HOST NCCL_FASTRAK_IFNAME NCCL_GDR_DISABLE"""
    assert settings.find_typos(dict.fromkeys([*corrections, *valid_names.split()], "x")) == corrections
