"""The package as users install it, and the links in its documentation."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import TRAINING_SCRIPT, TWO_HOST_CLUSTER, assert_trained_on, run_training_command

REPOSITORY_ROOT = Path(__file__).parents[3]
PIP_COMMAND = (sys.executable, "-m", "pip", "-q")
PIP_OFFLINE_FLAGS = ("--no-deps", "--no-build-isolation", "--no-index")


def build_requirement(source, directory):
    """Package a copy of the project in `directory` as a "wheel" or a "git" repository. Return pip's argument for it."""
    project_directory = directory / "project"
    shutil.copytree(
        REPOSITORY_ROOT / "netpick", project_directory / "netpick", ignore=shutil.ignore_patterns("__pycache__")
    )
    for file_name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / file_name, project_directory)
    if source == "wheel":
        subprocess.run([*PIP_COMMAND, "wheel", *PIP_OFFLINE_FLAGS, "-w", directory, project_directory], check=True)
        return next(directory.glob("*.whl"))
    command = "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm copy"
    subprocess.run(command, shell=True, cwd=project_directory, check=True)
    return f"git+file://{project_directory}"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_a_job_outside_the_checkout(run_cluster, require_program, tmp_path, source):
    require_program("git", "git")
    requirement, site_directory = build_requirement(source, tmp_path), tmp_path / "site"
    subprocess.run([*PIP_COMMAND, "install", *PIP_OFFLINE_FLAGS, "--target", site_directory, requirement], check=True)
    for data_file in ("py.typed", "output/diagnoses.md"):
        assert (site_directory / "netpick" / data_file).exists()
    command = f"""set -e; cd {tmp_path}; export PYTHONPATH={site_directory}
        python -c 'import netpick; assert netpick.__file__.startswith("{site_directory}")'
        site/bin/netpick run --master node0 --nnodes 2 -- torchrun {TRAINING_SCRIPT} --configure"""
    assert_trained_on(run_training_command(run_cluster, TWO_HOST_CLUSTER, command), world_size=2)


def test_requirements_have_only_lower_bounds():
    """An upper bound could make pip replace a job's newer torch, or reject its Python."""
    metadata = (REPOSITORY_ROOT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[0]
    assert set(re.findall(r"([<>=~!]=?)\d", metadata)) == {">="}


def test_relative_links_in_the_docs_resolve():
    for page in [*REPOSITORY_ROOT.glob("*.md"), *(REPOSITORY_ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
