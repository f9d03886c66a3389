"""Which NCCL version a command reports where several are installed."""

import os
import subprocess
import sys

import pytest

from tests.support.nccl import library

RELEASE = "2.21.5"
SCRIPT = "from netpick import host, options; print(host.describe_node({}, options.Options()).versions['NCCL'])"


def test_a_preloaded_library_determines_the_version():
    if skip_reason := library.get_skip_reason():
        pytest.skip(skip_reason)
    environ = os.environ | {"LD_PRELOAD": str(library.get_library_path(RELEASE))}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=environ, text=True).strip() == RELEASE


@pytest.mark.parametrize("directories", [("12", "13"), ("13", "12")])
def test_the_first_wheel_on_the_import_path_determines_the_version(tmp_path, directories):
    for cuda in directories:
        metadata = tmp_path / cuda / f"nvidia_nccl_cu{cuda}-2.{cuda}.0.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text(f"Name: nvidia-nccl-cu{cuda}\nVersion: 2.{cuda}.0\n")
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(str(tmp_path / cuda) for cuda in directories)}
    version = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environ, text=True).strip()
    assert version == f"2.{directories[0]}.0"
