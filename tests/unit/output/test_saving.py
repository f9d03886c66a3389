"""Writing and loading saved surveys and bench results."""

import json
import os
import re
import shutil
import time
import tracemalloc
from datetime import datetime
from unittest import mock

import pytest

import netpick
from netpick.model import Node, ProbeResults, codec
from netpick.output import saving
from tests.support.helpers import run_cli
from tests.support.reports import SAVED_DIRECTORY


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.json"


@pytest.mark.parametrize(
    ("name", "exit_code", "expected_text"),
    [
        ("survey-1-sound", 0, "*  eth1     10.1.0.1"),
        ("survey-1-nat", 1, "[network-nat]"),
        ("survey-1-slow-node", 0, "node2 is slow on eth1."),
        ("bench-1-all-at-once", 0, "node2 is slow on eth1."),
        ("bench-1", 0, "node2 is slow on eth1."),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_of_every_released_version_load(path, name, exit_code, expected_text, encoding):
    path.write_text((SAVED_DIRECTORY / f"{name}.json").read_text(), encoding, newline="\r\n")
    output = run_cli("explain", path)
    assert output.code == exit_code
    assert expected_text in output.out


def is_json_subset(expected, actual):
    """Return whether every value in the JSON document `expected` is at the same path in `actual`."""
    if isinstance(expected, dict):
        return all(key in actual and is_json_subset(value, actual[key]) for key, value in expected.items())
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(is_json_subset, expected, actual))
    return expected == actual


@pytest.mark.parametrize("released_path", sorted(SAVED_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_loading_a_released_file_keeps_every_field(released_path):
    loaded = saving.load_file(str(released_path))
    if isinstance(loaded, saving.SurveyFile):  # only encode_survey() writes nodes in their saved, flat form
        document = json.loads(saving.encode_survey(loaded.results, loaded.checks))
        document |= {"time": loaded.time, "release": loaded.release}
    else:
        document = json.loads(codec.encode(loaded))
    assert is_json_subset(json.loads(released_path.read_text()), document)


def test_a_file_with_a_retired_diagnosis_code_loads(path):
    document = json.loads((SAVED_DIRECTORY / "bench-1.json").read_text())
    document["findings"].append({"code": "advice-socket-threads", "headline": "two streams carry more.", "lines": []})
    path.write_text(json.dumps(document))
    assert "two streams carry more. [advice-socket-threads]" in run_cli("explain", path).out


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        pytest.param(None, "cannot be read: No such file", id="missing"),
        pytest.param("", "is damaged, or is not a netpick survey", id="empty"),
        pytest.param((SAVED_DIRECTORY / "survey-1-sound.json").read_text()[:500], "is damaged", id="truncated"),
        pytest.param("[" * 100_000, "is damaged", id="deeply-nested"),
        pytest.param('{"a": 1}', "is not a netpick survey", id="other-json"),
        pytest.param(
            json.dumps({"format": "netpick-survey", "version": 2}),
            "has format version 2, from a newer netpick",
            id="newer-version",
        ),
        pytest.param(saving.MAX_FILE_BYTES + 1, "is larger than 64 MiB", id="too-large"),
    ],
)
def test_an_invalid_file_is_a_usage_error(path, content, expected_message):
    """`content` is the file's text, its size in bytes, or None for no file."""
    if isinstance(content, str):
        path.write_text(content)
    elif isinstance(content, int):
        with path.open("w") as file:
            file.truncate(content)
    output = run_cli("explain", path)
    assert (output.code, output.out) == (2, "")
    assert expected_message in output.err and "[usage-file]" in output.err


def test_a_file_with_too_many_records_is_rejected_before_it_is_parsed(path):
    path.write_bytes(b"[" + b"{}," * 20_000_000 + b"{}]")
    tracemalloc.start()
    try:
        output = run_cli("explain", path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert output.code == 2
    assert "records, the limit for a survey. [usage-file]" in output.err
    assert peak_bytes < 200 << 20


@pytest.mark.parametrize(
    "rounds",
    [
        pytest.param([], id="no-rounds"),
        pytest.param([([], [])], id="empty-order"),
        pytest.param([([0, 1, 9], [1, 1, 1])], id="unknown-rank"),
        pytest.param([([0, 1, 1], [1, 1, 1])], id="duplicate-rank"),
        pytest.param([([0, 1, 2], [1])], id="missing-throughput"),
        pytest.param([([0, 1, 2], [0, 0, 0])], id="zero-throughput"),
    ],
)
@pytest.mark.parametrize("name", ["survey-1-slow-node", "bench-1-all-at-once"])
def test_a_file_with_an_invalid_ring_is_rejected(path, name, rounds):
    document = json.loads((SAVED_DIRECTORY / f"{name}.json").read_text())
    invalid_ring = {"network": "eth1", "rounds": [{"order": order, "gbit": gbit} for order, gbit in rounds]}
    document.get("checks", document)["ring"] = invalid_ring
    path.write_text(json.dumps(document))
    output = run_cli("explain", path)
    assert output.code == 2
    assert "is damaged" in output.err


def test_a_blocked_write_times_out_with_a_warning(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(saving, "_WRITE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(saving.log, "warn", warnings.append)
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    idle_reader = os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        saving.write_file_or_warn(str(pipe_path), bytes(1 << 21))
    finally:
        os.close(idle_reader)
    (warning,) = warnings
    assert "was not written within" in warning.headline


@pytest.mark.parametrize(
    ("environ", "name_pattern"),
    [
        ({"SLURM_JOB_ID": "41", "TORCHELASTIC_RUN_ID": "x"}, "41"),
        ({"PBS_JOBID": "../7/a"}, r"_\._7_a"),
        ({"TORCHELASTIC_RUN_ID": "none"}, r"\d{4}-\d\d-\d\dT\d{6}Z-\d+"),
    ],
)
def test_a_saved_survey_has_its_job_id_time_and_release(tmp_path, environ, name_pattern):
    with mock.patch.dict(os.environ, {"HOME": str(tmp_path), **environ}, clear=True):
        saving.write_file_or_warn("~/{job}.json", saving.encode_survey(ProbeResults((Node("node0", ()),)), None))
    (survey_path,) = tmp_path.iterdir()
    survey = saving.load_file(str(survey_path))
    assert re.fullmatch(name_pattern, survey_path.stem)
    assert survey.release == netpick.__version__
    assert abs(datetime.strptime(survey.time, "%Y-%m-%dT%H:%M:%S%z").timestamp() - time.time()) < 60


def test_a_leading_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(SAVED_DIRECTORY / "bench-1.json", tmp_path)
    assert run_cli("explain", "~/bench-1.json", "--html=~/page.html").code == 0
    assert "node2 is slow on eth1." in (tmp_path / "page.html").read_text()
