"""Runs Windows Python under Wine, on a host of an emulated cluster. `get-windows.sh` installs it."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

from tests.support import Cluster, get_return_values, run_cluster
from tests.support.helpers import UNSHAPED_NETWORK, CommandOutput
from tests.support.topology import STATE_DIRECTORY

_REPOSITORY_ROOT = Path(__file__).parents[2]
_CACHE_DIRECTORY = _REPOSITORY_ROOT / ".cache/windows"
_PYTHON_EXECUTABLE = _CACHE_DIRECTORY / "python/python.exe"
_PREFIX_TEMPLATE = _CACHE_DIRECTORY / "prefix"
_WINE_ENVIRON = {
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",  # no .NET, no browser and no desktop entries
    "KMP_AFFINITY": "disabled",  # otherwise torch's OpenMP calls a function that Wine lacks
    "PYTHONDONTWRITEBYTECODE": "",  # otherwise every process compiles torch again
}
# In a process without a Windows parent, os.getppid() calls a function that Wine 8 lacks.
_PARENT_PROCESS_SOURCE = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"


def is_installed():
    """Return whether get-windows.sh has completed."""
    return any(_CACHE_DIRECTORY.glob("ready-*"))


def to_windows_path(path):
    """Return the name of the Linux `path` under Wine."""
    return "Z:" + str(path).replace("/", "\\")


def create_prefix_template():
    """Create the Wine prefix that each host copies, unless it exists. Wine runs in a cluster, with no external route."""

    def job(rank):
        environ = {**os.environ, **_WINE_ENVIRON, "WINEPREFIX": str(_PREFIX_TEMPLATE)}
        subprocess.run("wine winecfg -v win10 && wineserver --wait", shell=True, env=environ, check=True)

    with (_CACHE_DIRECTORY / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # parallel tests all call this function
        if not (_PREFIX_TEMPLATE / "ready").exists():
            shutil.rmtree(_PREFIX_TEMPLATE, ignore_errors=True)
            get_return_values(run_cluster(Cluster(1, [UNSHAPED_NETWORK]), job, set_rank_variables=False, timeout_s=300))
            (_PREFIX_TEMPLATE / "ready").touch()


def run_python(rank, *arguments):
    """Run Windows Python with `arguments` and this checkout's netpick on the host of `rank`. Return its output."""
    # A prefix has one wineserver, which creates all of its sockets. So each host needs its own prefix.
    prefix = STATE_DIRECTORY / f"wine{rank.host}"
    program_directories = [_PYTHON_EXECUTABLE.parent, _PYTHON_EXECUTABLE.parent / "Library/bin"]
    module_directories = [_REPOSITORY_ROOT, Path(__file__).with_name("quick_start")]
    environ = {
        **os.environ,
        **_WINE_ENVIRON,
        "WINEPREFIX": str(prefix),
        "WINEPATH": ";".join(map(to_windows_path, program_directories)),
        "PYTHONPATH": ";".join(map(to_windows_path, module_directories)),
    }
    if not prefix.exists():
        _start_wine(prefix, environ)
    process = subprocess.run(
        ["wine", _PYTHON_EXECUTABLE, "-c", _PARENT_PROCESS_SOURCE, *map(str, arguments)],
        env=environ,
        cwd=prefix / "drive_c",  # on drive C:, the paths /proc and /sys do not resolve to Linux's
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    return CommandOutput(process.returncode, process.stdout, process.stderr)


def _start_wine(prefix, environ):
    """Copy the template to `prefix`, and start Wine's services, which exit with the cluster.

    If the first command started them, they would inherit its pipes and keep them open.
    """
    shutil.copytree(_PREFIX_TEMPLATE, prefix, symlinks=True, ignore=shutil.ignore_patterns("drive_c", "wineserver"))
    (prefix / "drive_c/users").mkdir(parents=True)
    (prefix / "drive_c/windows").symlink_to(_PREFIX_TEMPLATE / "drive_c/windows")
    # The first attempt can fail under load. Wine's errors go to the log, in case the retry fails too.
    command = "wineserver --persistent && (wine cmd /c exit || wine cmd /c exit)"
    subprocess.run(command, shell=True, env={**environ, "WINEDEBUG": "fixme-all"}, check=True)
