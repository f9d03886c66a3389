"""The commands need no torch. `configure()` does, on node 0."""

import importlib.metadata
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

from tests.support import Cluster
from tests.support.commands import run_shell_on_hosts
from tests.support.helpers import UNSHAPED_NETWORK, configure_with_leak_check, get_error_messages

REPOSITORY_ROOT = Path(__file__).resolve().parents[3]
TWO_HOSTS = Cluster(2, [UNSHAPED_NETWORK])


def link_requirements(distribution, site_packages):
    """Link the installed packages that `distribution` needs without extras into `site_packages`, recursively."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        dependency = importlib.metadata.distribution(requirement.name)
        for name in {path.parts[0] for path in dependency.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(dependency.locate_file(name))
        link_requirements(dependency, site_packages)


def test_wheel_in_an_empty_environment_runs_the_commands_on_two_hosts(run_cluster, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", "-w", tmp_path, REPOSITORY_ROOT], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [
            *pip,
            "--python",
            environment / "bin/python",
            "install",
            "--no-index",
            "--no-deps",
            "--ignore-installed",
            wheel,
        ],
        check=True,
    )
    # pip would need a package index for the dependencies, so those that the wheel declares are linked instead.
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (distribution,) = importlib.metadata.distributions(path=[str(site_packages)])
    link_requirements(distribution, site_packages)

    script = f"""set -e; unset PYTHONPATH; cd {environment}; flags='--master node0 --nnodes 2'
        bin/python -c 'import importlib.util as util; assert not util.find_spec("torch")'
        bin/netpick bench $flags; bin/netpick doctor $flags; bin/netpick run $flags -- echo started"""
    results = run_shell_on_hosts(run_cluster, TWO_HOSTS, script, timeout_s=120)
    assert [result.returncode for result in results] == [0, 0], results
    assert "2 nodes, 2 links" in results[0].stdout and "torch is not installed" in " ".join(results[0].stdout.split())
    assert all(result.stdout.splitlines()[-1] == "started" for result in results)


def test_configure_without_torch_on_node_0_is_a_usage_error(run_cluster):
    def job(rank):
        sys.modules["torch.distributed"] = None
        configure_with_leak_check()

    (message,) = get_error_messages(run_cluster(TWO_HOSTS, job, absent_hosts=[1]), "usage-no-torch")
    assert "netpick[torch]" in message
