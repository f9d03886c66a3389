"""TLS between netpick's and torch's clients and servers, and in whole jobs."""

import contextlib
import os
import shutil
import ssl
import subprocess

import pytest
from torch.distributed import TCPStore

from netpick.store.builtin_server import BuiltinStoreServer
from netpick.store.client import StoreClient, StoreLostError
from netpick.store.tls import MIN_TORCH_WITH_TLS, load_tls_contexts
from netpick.store.torch_server import TorchStoreServer
from netpick.store.torch_version import get_torch_version
from tests.support import Cluster, get_return_values
from tests.support.helpers import (
    TRAINING_SCRIPT,
    UNSHAPED_NETWORK,
    assert_trained_on,
    configure_with_leak_check,
    get_error_messages,
    make_cli_job,
    make_training_job,
    run_training_command,
)
from tests.support.timeouts import override_timeouts

pytestmark = pytest.mark.skipif(
    get_torch_version() < MIN_TORCH_WITH_TLS or not getattr(ssl, "HAS_PSK", False),
    reason="needs torch 2.16 and Python 3.13",
)

TWO_HOSTS = Cluster(2, [UNSHAPED_NETWORK])
PSK_VARIABLE = "TORCH_TCPSTORE_TLS_PSK"
KEY, OTHER_KEY = "s3cret-a" * 4, "s3cret-b" * 4
TLS_ENVIRONMENT = {PSK_VARIABLE: KEY, "TORCH_TCPSTORE_TLS_REQUIRE": "1"}


def create_credentials(kind, directory):
    """Return the variables for new credentials of `kind`, whose files are in `directory`."""
    directory.mkdir()
    if kind == "key file":
        (directory / "key").write_text(os.urandom(16).hex() + "\n")  # the newline is part of the key
        (directory / "key").chmod(0o600)
        return {"TORCH_TCPSTORE_TLS_PSK_FILE": str(directory / "key")}
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    script = f"{request} -subj /CN=ca -keyout ca.key -out CA && {request} -subj /CN=node -CA CA -CAkey ca.key -keyout KEY -out CERT"
    subprocess.run(script, shell=True, cwd=directory, check=True, capture_output=True)
    return {f"TORCH_TCPSTORE_TLS_{name}": str(directory / name) for name in ("CERT", "KEY", "CA")}


@pytest.mark.parametrize("kind", ["key file", "certificates"])
@pytest.mark.parametrize("server_type", [BuiltinStoreServer, TorchStoreServer])
def test_store_serves_only_clients_with_its_credentials(server_type, kind, tmp_path, monkeypatch):
    environ, other_environ = (create_credentials(kind, tmp_path / name) for name in ("own", "other"))
    if kind == "certificates":  # this client trusts the server, which must still reject it
        other_environ["TORCH_TCPSTORE_TLS_CA"] = environ["TORCH_TCPSTORE_TLS_CA"]
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    value = os.urandom(3 << 20)
    with contextlib.closing(server_type(0, load_tls_contexts(environ))) as server:
        server.defers_torch_clients = False
        server.client.set_values([("/secret", value)])
        assert TCPStore("127.0.0.1", server.port).get("secret") == value
        assert server.client.get_values(["/secret"]) == [value]
        for tls in (None, load_tls_contexts(other_environ)):
            with (
                pytest.raises((OSError, StoreLostError)),
                contextlib.closing(StoreClient.connect("127.0.0.1", server.port, 1, tls)) as client,
            ):
                client.get_values(["/secret"])


def test_client_with_a_key_rejects_a_server_that_has_only_a_certificate(tmp_path):
    tls = load_tls_contexts(create_credentials("certificates", tmp_path / "server"))
    tls.server.verify_mode = ssl.CERT_NONE
    with contextlib.closing(BuiltinStoreServer(0, tls)) as server, pytest.raises(ssl.SSLCertVerificationError):
        StoreClient.connect("127.0.0.1", server.port, 5, load_tls_contexts(TLS_ENVIRONMENT))


def test_configure_selects_a_network_over_tls(run_cluster):
    results = run_cluster(TWO_HOSTS, make_training_job(), env={**TLS_ENVIRONMENT, "NETPICK_DEBUG": 1})
    reports = get_return_values(results)
    assert_trained_on(reports, 2, "eth0")
    assert all(not report["choice"].warnings for report in reports)
    assert all("discovery:" in result.log and "s3cret" not in result.log for result in results)


def test_run_and_torchruns_workers_use_tls(run_cluster):
    line = f"netpick run --master node0 --nnodes 2 -- torchrun {TRAINING_SCRIPT} --configure"
    assert_trained_on(run_training_command(run_cluster, TWO_HOSTS, line, env=TLS_ENVIRONMENT), 2, "eth0")


def test_configure_reports_a_wrong_key(run_cluster):
    def job(rank):
        override_timeouts(port_release_s=0.3)
        configure_with_leak_check()

    results = run_cluster(TWO_HOSTS, job, env={PSK_VARIABLE: [KEY, OTHER_KEY]}, unawaited_ranks=[0])
    (message,) = get_error_messages(results[1:], "meeting-tls-handshake")
    assert f"The credentials in {PSK_VARIABLE} do not match" in message and "s3cret" not in message


@pytest.mark.parametrize(
    ("keys", "expected_messages"),
    [
        ([KEY, OTHER_KEY], ["A client at 10.0.0.2 failed the TLS handshake", "[meeting-tls-handshake]"]),
        ([KEY, ""], ["A client at 10.0.0.2 failed the TLS handshake", "requires TLS, but node1 has no key"]),
        (["", KEY], ["[launch-missing]", "a store without TLS closes such connections"]),
    ],
    ids=["wrong key", "no key on node 1", "no key on node 0"],
)
def test_command_names_a_tls_mismatch(run_cluster, keys, expected_messages):
    def job(rank):
        override_timeouts(port_release_s=0.3)
        return make_cli_job("env", "--timeout", 2 if rank.host else 4)(rank)

    results = get_return_values(run_cluster(TWO_HOSTS, job, set_rank_variables=False, env={PSK_VARIABLE: keys}))
    for result, expected_message in zip(results, expected_messages, strict=True):
        assert expected_message in " ".join(result.err.split()) and "s3cret" not in result.err
