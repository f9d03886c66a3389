"""The output formats of `netpick env`."""

import json
import subprocess

import pytest

from netpick.cli.shell_formats import format_changes, get_failure_statement
from tests.support.helpers import run_cli


@pytest.mark.parametrize(("shell", "output_format"), [("sh", "sh"), ("bash", "sh"), ("zsh", "sh"), ("fish", "fish")])
@pytest.mark.parametrize("value", ["a;b$(c)", "=eth1", 'it\'s "x" `y` \\ \u2019 $HOME *', ""])
def test_real_shells_read_values_literally(require_program, shell, output_format, value):
    require_program(shell, shell)
    script = format_changes(output_format, {"A": value, "B": None, "NEVER_SET": None})
    environ = {"B": "x", "PATH": "/usr/bin:/bin:/usr/local/bin"}
    command = [shell, "-c", f"{script}\nprintenv A; printenv B"]
    assert subprocess.run(command, text=True, capture_output=True, env=environ, check=False).stdout == f"{value}\n"
    assert subprocess.run([shell, "-c", get_failure_statement(output_format)], check=False).returncode == 1


def test_powershell_docker_and_json_formats():
    changes = {"A": "it's \u2019$(x)", "B": None}
    assert format_changes("powershell", changes) == "$env:A = 'it''s \u2019\u2019$(x)';\n$env:B = $null;"
    assert format_changes("docker", changes) == "A=it's \u2019$(x)"
    assert json.loads(format_changes("json", changes)) == changes


@pytest.mark.parametrize(
    ("arguments", "statement"),
    [
        (["--bad"], "false"),
        (["--nnodes", "0"], "false"),
        (["--shell", "PWSH", "--bad"], "throw 'netpick env failed'"),
    ],
)
def test_failed_env_prints_a_failing_statement(arguments, statement):
    result = run_cli("env", *arguments)
    assert (result.code, result.out) == (2, f"{statement}\n")
