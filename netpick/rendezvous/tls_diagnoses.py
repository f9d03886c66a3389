"""Diagnoses for nodes that disagree on the store's TLS settings."""

import dataclasses

from msgspec.structs import replace

from netpick.diagnostics.codes import Code
from netpick.model import Diagnosis, addresses
from netpick.node_name import get_node_name
from netpick.rendezvous.endpoint_status import Endpoint
from netpick.rendezvous.messages import WaitStatus
from netpick.store.tls import TlsContexts, describe_tls_error

_FIX = "Set the same TORCH_TCPSTORE_TLS_* variables on every node."


def diagnose_tls_mismatch(endpoint: Endpoint, error: OSError | ValueError, tls: TlsContexts | None) -> Diagnosis:
    """Report that the store at `endpoint` uses TLS, and that this node's settings `tls` gave `error` there.

    Without `tls`, the job may still get its credentials from its script, so that code allows a fallback.
    """
    store_address, node_name = addresses.format_host_port(*endpoint), get_node_name()
    if tls is None:
        headline = f"the store at {store_address} requires TLS, but {node_name} has no key or certificate."
        return Diagnosis(Code.RENDEZVOUS_TLS, headline, (_FIX,), (node_name,))
    assert isinstance(error, OSError)
    headline = f"the TLS handshake of {node_name} with the store at {store_address} failed."
    lines = (
        f"OpenSSL reports: {describe_tls_error(error)}.",
        f"The credentials in {tls.variables} do not match the master's, or that store belongs to another job.",
        _FIX,
    )
    return Diagnosis(Code.RENDEZVOUS_TLS_HANDSHAKE, headline, lines, (node_name,))


def add_plaintext_store_hint(status: WaitStatus, tls: TlsContexts) -> WaitStatus:
    """Return `status` for a node with `tls`, whose connections the master closes during the handshake."""
    line = f"This node uses TLS ({tls.variables}), and a store without TLS closes such connections."
    return _add_evidence(status, line)


def add_rejected_client_hint(status: WaitStatus, client_address: str) -> WaitStatus:
    """Return the leader's `status`, whose store has rejected the client at `client_address`."""
    return _add_evidence(status, f"A client at {client_address} failed the TLS handshake with this node's store.")


def _add_evidence(status: WaitStatus, line: str) -> WaitStatus:
    diagnosis = dataclasses.replace(status.diagnosis, lines=(*status.diagnosis.lines, line, _FIX))
    return replace(status, diagnosis=diagnosis, has_evidence=True)
