"""Help, version and usage errors."""

import subprocess
import sys

import pytest

import netpick
from netpick.cli.arguments import parse_arguments
from tests.support.helpers import run_cli

SUBCOMMANDS = ["run", "env", "bench", "doctor", "explain"]


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_help_has_an_example_for_each_subcommand(subcommand):
    assert f"netpick {subcommand}" in run_cli("--help").out.partition("examples:")[2]
    assert f"netpick {subcommand}" in run_cli(subcommand, "--help").out.partition("examples:")[2]


def test_version_is_printed():
    result = subprocess.run([sys.executable, "-m", "netpick", "--version"], text=True, capture_output=True, check=True)
    assert result.stdout == f"netpick {netpick.__version__}\n"


@pytest.mark.parametrize("flag", ["-v", "--verbose"])
@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_every_subcommand_accepts_verbose(subcommand, flag):
    positionals = ["network-mtu"] if subcommand == "explain" else []
    assert parse_arguments([subcommand, flag, *positionals]).verbose
    assert not parse_arguments([subcommand, *positionals]).verbose


@pytest.mark.parametrize("command", [["--", "python", "-v"], ["python", "-v"]])
def test_verbose_in_the_job_command_is_not_netpicks_flag(command):
    args = parse_arguments(["run", *command])
    assert not args.verbose and args.command[-2:] == ["python", "-v"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "run needs a command"),
        (["run", "--nnodes", "2", "--", "true"], "no master address"),
        (["bench"], "bench needs at least two nodes"),
        (["bench", "--duration", "600"], "must be from 0.01 to 60 seconds"),
        (["bench", "--peers", "2", "--all-pairs"], "but not both"),
        (["bench", "--min-gbit", "1,5"], "='1,5' must be a number"),
        (["doctor", "--save", "/no/such/directory/x"], "cannot be written"),
    ],
)
def test_usage_error_exits_with_2(arguments, message):
    result = run_cli(*arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_unknown_flag_prints_the_usage_of_its_subcommand():
    result = run_cli("bench", "--min-gbits", "9")
    assert result.code == 2
    assert "usage: netpick bench" in result.err and "--min-gbit X" in result.err
    assert "arguments: --min-gbits 9" in result.err
