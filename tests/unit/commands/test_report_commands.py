"""What the `doctor` and `bench` commands share: the default timeout, and JSON output after an error."""

import json
import sys
from types import SimpleNamespace

import pytest

from netpick.cli import arguments, report_commands
from tests.support.helpers import run_cli


@pytest.mark.parametrize(
    ("is_terminal", "flags", "environ", "expected_timeout_s"),
    [
        (True, [], {}, 120),
        (False, [], {}, 1800),
        (True, ["--timeout", "1800"], {}, 1800),
        (True, [], {"NETPICK_TIMEOUT": "600"}, 600),
    ],
)
@pytest.mark.parametrize("command", ["doctor", "bench"])
def test_the_default_timeout_on_a_terminal_is_two_minutes(
    monkeypatch, command, is_terminal, flags, environ, expected_timeout_s
):
    args = arguments.parse_arguments([command, "--nnodes", "1", *flags])
    args.environ = environ
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(isatty=lambda: is_terminal))
    assert report_commands.build_job(args).options.timeout == expected_timeout_s


@pytest.mark.parametrize(("command", "error_key"), [("bench", "stopped"), ("doctor", "fault")])
def test_json_is_printed_for_a_usage_error(command, error_key):
    output = run_cli(command, "--json", "--min-gbit", "fast")
    assert (output.code, json.loads(output.out)[error_key]["code"]) == (2, "usage-input")
    assert "[usage-input]" in output.err


@pytest.mark.parametrize(
    ("ssh_command", "diagnosis_code", "exit_code", "failed_hosts", "expected_good_hosts"),
    [("false", "launch-ssh", 1, ["box8", "box9"], ""), ("no-such-ssh", "usage-input", 2, [], "box0\n")],
)
def test_a_failed_run_prints_json_and_only_a_usage_error_keeps_the_old_host_list(
    tmp_path, ssh_command, diagnosis_code, exit_code, failed_hosts, expected_good_hosts
):
    good_hosts_path = tmp_path / "good"
    good_hosts_path.write_text("box0\n")
    flags = ("--hosts", "box[8-9]", "--ssh", ssh_command, "--json")
    bench_output = run_cli("bench", *flags, "--good-hosts", good_hosts_path)
    doctor_output = run_cli("doctor", *flags)
    assert (bench_output.code, doctor_output.code) == (exit_code, exit_code)
    assert good_hosts_path.read_text() == expected_good_hosts
    bench_result, doctor_report = json.loads(bench_output.out), json.loads(doctor_output.out)
    assert (bench_result["bad_hosts"], doctor_report["sound"]) == (failed_hosts, False)
    for diagnosis in (bench_result["stopped"], doctor_report["fault"]):
        assert (diagnosis["code"], diagnosis["nodes"]) == (diagnosis_code, failed_hosts)
