"""Fixtures for the tests of --hosts, which use a real sshd. By default, a cluster's last host is the terminal."""

import pytest

from tests.support import ssh


@pytest.fixture
def run_on_terminal(run_cluster, require_program):
    """Return `tests.support.ssh.run_on_terminal_host`, or skip the test if OpenSSH or namespaces are unavailable."""
    require_program("sshd", "openssh-server", root=True)
    require_program("ssh", "openssh-client")
    return ssh.run_on_terminal_host
