"""The text of doctor's report, built from a saved survey."""

import io
import json

import pytest
from msgspec.structs import replace
from rich.console import Console
from rich.text import Text

from netpick.commands.doctor import rendering, reporting
from netpick.model import Diagnosis, Edit
from netpick.output import layout, saving
from tests.support.helpers import run_cli
from tests.support.reports import SAVED_DIRECTORY, unwrap_text

HEALTHY_SURVEY_PATH = SAVED_DIRECTORY / "survey-1-sound.json"


@pytest.fixture
def report():
    survey = saving.load_file(HEALTHY_SURVEY_PATH)
    return reporting.build_report(survey.results, survey.checks)


@pytest.mark.parametrize("width", [50, 80, 200])
def test_a_terminal_report_has_colour_and_wraps_at_words(report, width):
    console = Console(file=io.StringIO(), width=width, force_terminal=True, color_system="standard", no_color=False)
    layout.print_blocks(console, rendering.render_report(report, layout.get_report_width(console)))
    plain_text = Text.from_ansi(console.file.getvalue()).plain
    assert "\x1b[32m*  eth1" in console.file.getvalue()
    assert max(map(len, plain_text.splitlines())) <= min(width, 80)
    assert report.conclusion in unwrap_text(plain_text)
    assert "NCCL_SOCKET_IFNAME=eth1" in plain_text and "The == is intentional" not in plain_text


def test_a_command_in_a_diagnosis_is_never_wrapped():
    command = "ufw allow proto tcp from 2001:db8:aaaa:bbbb:cccc:dddd:eeee:ffff to any port 32768:60999"
    diagnosis = Diagnosis("network-firewall", "a firewall drops connections.", (f"  {command}",))
    assert layout.render_diagnosis(diagnosis, 80).plain.endswith(f"\n    {command}")


@pytest.mark.parametrize(("launcher", "expected_label"), [("nothing", "none"), ("torchrun", "torchrun")])
def test_the_header_names_the_launcher(report, launcher, expected_label):
    header, *_ = rendering.render_report(replace(report, launcher=launcher), 80)
    assert f"Launcher: {expected_label}." in header.plain


def test_the_report_explains_an_exact_match_prefix(report):
    blocks = rendering.render_report(replace(report, variables={"NCCL_SOCKET_IFNAME": "=eth1"}), 80)
    assert any("The == is intentional" in block.plain for block in blocks)


def test_the_report_lists_each_edit_and_each_unchanged_variable(report):
    report = replace(
        report,
        edits=(Edit("GLOO_SOCKET_IFNAME", "eth9", "eth1", "no node has eth9"),),
        variables={"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "eth"},
        auto_streams_gain=3.1,
    )
    (block,) = (block for block in rendering.render_report(report, 80) if block.plain.startswith("With netpick"))
    assert block.plain.splitlines()[1:] == [
        "  GLOO_SOCKET_IFNAME=eth1 (was eth9)",
        "    no node has eth9",
        "  NCCL_SOCKET_IFNAME=eth (your setting, unchanged)",
        '  With streams="auto" (--streams auto), Gloo would be 3.1 times as fast.',
    ]


def test_a_survey_without_throughput_tests_is_reported_as_incomplete(tmp_path):
    document = json.loads(HEALTHY_SURVEY_PATH.read_text())
    document["survey"]["trials"] = []
    (tmp_path / "survey.json").write_text(json.dumps(document))
    text = unwrap_text(run_cli("explain", tmp_path / "survey.json").out)
    assert "This survey lacks" in text and "is healthy" not in text
