"""TLS for the rendezvous store, configured by the variables that torch reads for its own from release 2.16.

No message or log line contains a key.
"""

import os
import ssl
import stat
import sys
from collections.abc import Mapping
from typing import NamedTuple

from netpick.diagnostics.codes import Code
from netpick.errors import NetpickError, create_error
from netpick.model import Diagnosis

MIN_TORCH_WITH_TLS = (2, 16)

_PREFIX = "TORCH_TCPSTORE_TLS_"
_PSK, _PSK_FILE, _REQUIRE = _PREFIX + "PSK", _PREFIX + "PSK_FILE", _PREFIX + "REQUIRE"
_CERT, _KEY, _CA = _CERTIFICATE_VARIABLES = _PREFIX + "CERT", _PREFIX + "KEY", _PREFIX + "CA"
_PSK_IDENTITY = "torch.distributed.TCPStore.psk.v1"
_MIN_PSK_SIZE, _MAX_PSK_SIZE = 32, 256


class TlsContexts(NamedTuple):
    """Each side authenticates the other. `variables` names those that hold the credentials, for messages."""

    client: ssl.SSLContext
    server: ssl.SSLContext
    variables: str


def load_tls_contexts(environ: Mapping[str, str]) -> TlsContexts | None:
    """Return the contexts that `environ` configures, or None if it does not ask for TLS.

    Raises `meeting-tls` if it asks for TLS that netpick cannot provide, since a plaintext store is never a substitute.
    """
    psk_variables = [name for name in (_PSK, _PSK_FILE) if environ.get(name)]
    certificate_variables = [name for name in _CERTIFICATE_VARIABLES if environ.get(name)]
    if len(psk_variables) + bool(certificate_variables) > 1:
        names = ", ".join(psk_variables + certificate_variables)
        raise create_tls_error(f"the store has conflicting TLS credentials: {names}.", "Set only one kind.")
    if psk_variables:
        return _create_psk_contexts(_read_psk(psk_variables[0], environ), psk_variables[0])
    if certificate_variables:
        return _create_certificate_contexts(environ)
    if environ.get(_REQUIRE, "").strip() not in ("", "0"):
        raise create_tls_error(
            f"{_REQUIRE} is set, but no TLS key or certificate is.",
            f"Set {_PSK_FILE}, or {_CERT}, _KEY and _CA, before netpick starts.",
        )
    return None


def create_tls_error(headline: str, fix: str) -> NetpickError:
    lines = ("netpick never opens a plaintext store for a job that asks for TLS.", fix)
    return create_error(Diagnosis(Code.RENDEZVOUS_TLS, headline, lines))


def _read_psk(variable: str, environ: Mapping[str, str]) -> bytes:
    """Return the raw bytes of the key that `variable` gives. Like torch, this neither strips nor decodes them."""
    key = environ[variable].encode(errors="surrogateescape") if variable == _PSK else _read_psk_file(environ[variable])
    if not _MIN_PSK_SIZE <= len(key) <= _MAX_PSK_SIZE:
        size = len(key) if len(key) < _MIN_PSK_SIZE else f"more than {_MAX_PSK_SIZE}"
        fix = f"Use a key of {_MIN_PSK_SIZE} to {_MAX_PSK_SIZE} bytes, for example from `openssl rand -hex 32`."
        raise create_tls_error(f"the key in {variable} has {size} bytes.", fix)
    return key


def _read_psk_file(path: str) -> bytes:
    """Return the start of the file at `path`. No message shows `path`, which may be the key itself by mistake."""
    try:
        status = os.stat(path)
        is_private = sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)
        if not (stat.S_ISREG(status.st_mode) and is_private):
            raise create_tls_error(
                f"{_PSK_FILE} names a file with mode {stat.filemode(status.st_mode)} and owner {status.st_uid}.",
                "torch accepts only a regular file that you own and that others cannot access: use `chmod 600`.",
            )
        with open(path, "rb") as key_file:
            return key_file.read(_MAX_PSK_SIZE + 1)
    except OSError as error:
        headline = f"the file that {_PSK_FILE} names cannot be read: {error.strerror}."
        raise create_tls_error(headline, "Correct its path or its permissions.") from None


def _create_psk_contexts(key: bytes, variable: str) -> TlsContexts:
    if not getattr(ssl, "HAS_PSK", False):
        raise create_tls_error(
            f"{variable} is set, but this Python's ssl module lacks support for pre-shared keys.",
            f"Run netpick with Python 3.13 or later, or use certificates: {_CERT}, _KEY and _CA.",
        )
    # The client trusts no certificate authority, so a server cannot avoid the key by presenting a certificate.
    client, server = _create_context(ssl.PROTOCOL_TLS_CLIENT), _create_context(ssl.PROTOCOL_TLS_SERVER)
    client.minimum_version = server.minimum_version = ssl.TLSVersion.TLSv1_3
    client.set_psk_client_callback(lambda _hint: (_PSK_IDENTITY, key))  # type: ignore[attr-defined]
    server.set_psk_server_callback(  # type: ignore[attr-defined]
        lambda identity: key if identity == _PSK_IDENTITY else b""
    )
    return TlsContexts(client, server, variable)


def _create_certificate_contexts(environ: Mapping[str, str]) -> TlsContexts:
    if missing_variables := [name for name in _CERTIFICATE_VARIABLES if not environ.get(name)]:
        headline = f"the store's TLS certificate settings lack {' and '.join(missing_variables)}."
        raise create_tls_error(headline, f"Set all of {_CERT}, _KEY and _CA.")
    client, server = _create_context(ssl.PROTOCOL_TLS_CLIENT), _create_context(ssl.PROTOCOL_TLS_SERVER)
    for context in (client, server):
        try:
            variables = _CA
            context.load_verify_locations(environ[_CA])
            variables = f"{_CERT} and {_KEY}"
            context.load_cert_chain(environ[_CERT], environ[_KEY], password=b"")  # never prompts for a passphrase
        except OSError as error:
            headline = f"{variables} cannot be loaded: {describe_tls_error(error)}."
            raise create_tls_error(headline, "Name readable PEM files, with an unencrypted private key.") from None
    return TlsContexts(client, server, f"{_CERT}, _KEY and _CA")


def _create_context(protocol: "ssl._SSLMethod") -> ssl.SSLContext:
    """Return a context that verifies the peer but, like torch, not its host name.

    ssl.create_default_context() would add strict X.509 checks, which reject certificates that torch accepts.
    """
    context = ssl.SSLContext(protocol)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    if protocol == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    return context


def describe_tls_error(error: OSError) -> str:
    """Return OpenSSL's or the system's reason for `error`, in lower case."""
    reason = getattr(error, "verify_message", None) or getattr(error, "reason", None) or error.strerror or str(error)
    return str(reason).replace("_", " ").lower()
