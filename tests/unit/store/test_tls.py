"""TLS variables that netpick cannot use. None of them may result in a plaintext store, or in a key in a message."""

import ssl

import pytest

from netpick import NetpickError
from netpick.store.tls import load_tls_contexts

KEY = "s3cret" * 6


def load_contexts(**settings):
    return load_tls_contexts({f"TORCH_TCPSTORE_TLS_{name}": str(value) for name, value in settings.items()})


@pytest.mark.parametrize("settings", [{}, {"REQUIRE": "0"}, {"PSK": "", "CERT": ""}])
def test_unset_or_empty_variables_mean_no_tls(settings):
    assert load_contexts(**settings) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"REQUIRE": 1}, "no TLS key or certificate"),
        ({"PSK": KEY[:31]}, "has 31 bytes"),
        ({"PSK": KEY * 10}, "more than 256 bytes"),
        ({"PSK": KEY, "CA": "ca.pem"}, "conflicting"),
        ({"PSK_FILE": KEY}, "cannot be read: No such file"),
        ({"PSK_FILE": "/dev/null"}, "only a regular file"),
        ({"CERT": "node.pem"}, "lack TORCH_TCPSTORE_TLS_KEY and TORCH_TCPSTORE_TLS_CA"),
        ({"CERT": "a", "KEY": KEY, "CA": __file__}, "TORCH_TCPSTORE_TLS_CA cannot be loaded"),
    ],
)
def test_unusable_settings_are_named(settings, message):
    with pytest.raises(NetpickError, match=message) as raised:
        load_contexts(**settings)
    assert raised.value.code == "meeting-tls" and "s3cret" not in str(raised.value)


def test_key_file_that_others_can_read_is_rejected(tmp_path):
    path = tmp_path / "key"
    path.write_text(KEY)
    path.chmod(0o644)
    with pytest.raises(NetpickError, match="chmod 600"):
        load_contexts(PSK_FILE=path)


def test_python_without_psk_support_is_named(monkeypatch):
    monkeypatch.setattr(ssl, "HAS_PSK", False, raising=False)
    with pytest.raises(NetpickError, match="lacks support for pre-shared keys") as raised:
        load_contexts(PSK=KEY)
    assert raised.value.code == "meeting-tls"
