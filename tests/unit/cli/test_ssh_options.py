"""Usage errors that --hosts reports before any login."""

import json

import pytest

from tests.support.helpers import run_cli


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("doctor --hosts a --hostfile f", "not both"),
        ("doctor --python python3", "can only be used with --hosts"),
        ("doctor --hosts a b", "--hosts gpu1,gpu2"),
        ("doctor --hosts a,b --nnodes 3", "2 hosts are listed"),
        ("doctor --hosts a,b --node-rank 1", "the order of the hosts"),
        ("doctor --hosts a,b --timeout soon", "must be a number"),
        ("doctor --hosts a,b --env NO_SUCH_VARIABLE", "not set on this machine"),
        ("doctor --hosts a,b --env a;b=1", "not a valid variable name"),
        ("doctor --hosts a,b --save /no/such/file", "cannot be written"),
        ("bench --hosts a,b --html /no/such/file", "cannot be written"),
        ("bench --hosts a,b --min-gbit fast", "must be a number"),
        ("bench --hosts a,b", "'no-such-ssh' was not found"),
        ("run --hosts a,b", "run needs a command"),
    ],
)
def test_invalid_flags_are_rejected_before_any_login(command_line, message):
    result = run_cli(*command_line.split(), "--ssh", "no-such-ssh")
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--hosts a box1 -- true", "'box1' comes before the --"),
        ("--hosts a, box1 --log-dir logs -- true", "with commas and no spaces"),
        ("--hosts a --shutdown-timeout 1m -- true", "must be an integer"),
        ("--hosts a --log-dir /dev/null -- true", "is not a writable directory"),
        ("--log-dir logs -- true", "--log-dir can only be used with --hosts"),
    ],
)
def test_invalid_run_flags_are_rejected_before_any_login(command_line, message):
    result = run_cli("run", "--ssh", "false", *command_line.split())
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize("subcommand", ["doctor", "bench"])
def test_usage_error_is_also_printed_as_json(subcommand):
    result = run_cli(subcommand, "--hosts", "a,a", "--json")
    assert result.code == 2 and "listed twice" in json.dumps(json.loads(result.out))
