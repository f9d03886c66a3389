"""What users' programs depend on: Python names, JSON keys, diagnosis codes and saved files.

interfaces.json lists what has been released. Add to it, and never remove from it.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import msgspec.inspect
import pytest

import netpick
from netpick.cli.explain import load_catalog
from netpick.model import ParticipantInfo, codec
from netpick.model.doctor_report import DoctorReport
from netpick.model.reports import BenchResult
from netpick.output import saving
from netpick.rendezvous.messages import Heartbeat

RELEASED = Path(__file__).with_name("interfaces.json")
SAVED_FILES = sorted((Path(__file__).parents[2] / "saved").glob("*.json"))


def list_json_keys(type_info, prefix=""):
    """Yield the dotted path of every JSON key in `type_info`."""
    for field in getattr(type_info, "fields", ()):
        yield prefix + field.encode_name
        yield from list_json_keys(field.type, f"{prefix}{field.encode_name}.")
    for nested in (*getattr(type_info, "types", ()), *filter(None, [getattr(type_info, "item_type", None)])):
        yield from list_json_keys(nested, prefix)


def list_python_names():
    for name in netpick.__all__:
        value = getattr(netpick, name)
        yield name
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        elif inspect.isfunction(value):
            yield from (f"{name}({parameter})" for parameter in inspect.signature(value).parameters)


def describe_interfaces():
    json_types = {"doctor": DoctorReport, "bench": BenchResult, "heartbeat": Heartbeat, "join record": ParticipantInfo}
    return {
        "python": sorted(list_python_names()),
        "codes": sorted(load_catalog()),
        **{name: sorted(list_json_keys(msgspec.inspect.type_info(kind))) for name, kind in json_types.items()},
    }


def assert_contains(actual, expected, path="$"):
    """Assert that every value in the JSON document `expected` is at the same path in `actual`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, f"{path}[{index}]")
    else:
        assert actual == expected, path


@pytest.mark.parametrize("interface", ["python", "codes", "doctor", "bench", "heartbeat", "join record"])
def test_no_released_name_is_removed(interface):
    assert set(json.loads(RELEASED.read_text())[interface]) - set(describe_interfaces()[interface]) == set()


@pytest.mark.parametrize("path", SAVED_FILES, ids=lambda path: path.stem)
def test_a_saved_file_keeps_every_value_when_it_is_loaded_and_saved_again(path):
    original, loaded = json.loads(path.read_text()), saving.load_file(str(path))
    if isinstance(loaded, BenchResult):
        assert_contains(json.loads(codec.encode(loaded)), original)
    else:
        saved_again = json.loads(saving.encode_survey(loaded.results, loaded.checks))
        assert_contains(saved_again | {"time": loaded.time, "release": loaded.release}, original)
