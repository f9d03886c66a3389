"""The catalog of diagnosis codes, and `netpick explain CODE`."""

import json
import re
from pathlib import Path

import pytest

from netpick.cli.explain import load_catalog
from netpick.diagnostics.codes import Code
from tests.support.helpers import run_cli

ROOT = Path(__file__).parents[3]


def test_the_catalog_has_a_row_for_each_code():
    _, _, retired_rows = (ROOT / "docs/diagnoses.md").read_text().partition("## Older releases")
    assert {code for code in load_catalog() if f"| `{code}` |" not in retired_rows} == set(Code)


def test_the_source_uses_each_code():
    source = "".join(path.read_text() for path in (ROOT / "netpick").rglob("*.py"))
    assert set(Code.__members__) - set(re.findall(r"Code\.([A-Z_]+)", source)) == set()


@pytest.mark.parametrize("typed", ["network-mtu", " [Network-MTU]\r", "network_mtu"])
def test_a_code_is_explained(typed):
    code, out, err = run_cli("explain", typed)
    assert (code, err) == (0, "")
    assert out.startswith("network-mtu (a fault or warning)\n  Small messages pass, but full frames vanish.")
    assert "What to do\n  Raise the switch's" in out
    assert json.loads(run_cli("explain", typed, "--json").out)["code"] == "network-mtu"


def test_a_mistyped_code_gets_the_nearest_one():
    code, out, err = run_cli("explain", "network-mut")
    assert (code, out) == (2, "")
    assert "neither a diagnosis code nor a file" in err and "Did you mean network-mtu?" in err


def test_a_file_that_is_named_like_a_code_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bench-gate").write_bytes((ROOT / "tests/saved/bench-1.json").read_bytes())
    assert "node2 is slow on eth1." in run_cli("explain", "bench-gate").out
