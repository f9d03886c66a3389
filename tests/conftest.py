"""Fixtures and hooks for all tests."""

import os
import shutil
from pathlib import Path

import pytest

from tests import support
from tests.support.nccl import library
from tests.support.runner import TOOL_SEARCH_PATH

pytest.register_assert_rewrite("tests.support.helpers")  # so that a failed assertion there shows its values
os.environ.setdefault("KMP_INIT_AT_FORK", "FALSE")  # conda's OpenMP aborts when forked into a new PID namespace
_SITECUSTOMIZE_DIRECTORY = Path(__file__).parent / "support/quick_start"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITECUSTOMIZE_DIRECTORY), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def run_cluster():
    """Return `tests.support.run_cluster`, or skip the test if this machine cannot create network namespaces."""
    if skip_reason := support.get_skip_reason():
        pytest.skip(skip_reason)
    import torch.distributed  # noqa: F401  (imported once, before the ranks are forked)

    return support.run_cluster


@pytest.fixture(params=library.RELEASES)
def nccl_release(request):
    """Parametrize the test with each release of the real NCCL. See `tests.support.nccl`."""
    if skip_reason := library.get_skip_reason([request.param]):
        pytest.skip(skip_reason)
    return request.param


@pytest.fixture
def require_program():
    """Return a function that skips the test if `program` is missing, or if it needs `root` and the user is not."""

    def skip_unless_available(program, package, root=False):
        if not shutil.which(program, path=TOOL_SEARCH_PATH):
            pytest.skip(f"install {package}")
        if root and os.geteuid() != 0:
            pytest.skip(f"{program} needs root")

    return skip_unless_available


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, report a skip as a failure, because it would hide a missing tool. Tests marked `gpu` are exempt."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[-1]}"
    return report
