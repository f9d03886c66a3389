"""Slow modules are imported only where they are needed."""

import subprocess
import sys

import pytest

from tests.support.commands import run_shell_on_hosts
from tests.support.helpers import TWO_HOST_CLUSTER

# Runs the CLI with the program's arguments, and then prints the slow third-party packages that it imported.
PRINT_IMPORTS = (
    "import sys; from netpick.cli import main; main(sys.argv[1:]); "
    "print(sorted({'torch', 'scapy', 'rich', 'dns'} & set(sys.modules)))"
)


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["env", "--nnodes", "x"], ["nonsense"]])
def test_help_and_usage_errors_import_no_slow_package(arguments):
    command = [sys.executable, "-c", PRINT_IMPORTS, *arguments]
    assert subprocess.run(command, text=True, capture_output=True, check=True).stdout.endswith("[]\n")


def test_a_command_imports_torch_on_no_node(run_cluster):
    script = f'python -c "{PRINT_IMPORTS}" env --master node0 --nnodes 2'
    results = run_shell_on_hosts(run_cluster, TWO_HOST_CLUSTER, script)
    assert [result.stdout.splitlines()[-1] for result in results] == ["[]", "[]"]


@pytest.mark.parametrize("env", [{}, {"NETPICK": "0", "RANK": "0", "WORLD_SIZE": "2"}], ids=["single-process", "off"])
def test_configure_without_a_rendezvous_imports_no_slow_module(env):
    slow_modules = {"psutil", "torch", "argparse"}
    slow_modules |= {"netpick.host", "netpick.rendezvous", "netpick.selection", "netpick.probe"}
    program = "import sys, netpick; netpick.configure(); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True, check=True, env=env)
    assert not slow_modules & set(result.stdout.split())
