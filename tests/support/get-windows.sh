#!/bin/sh
# Prepares Windows Python with netpick's dependencies in .cache/windows, for the tests that run it under Wine.
# It only downloads and unpacks: Wine itself runs nowhere but in the test clusters, which have no route out.
# Usage: get-windows.sh [PYTHON], where PYTHON has pip and the version of torch to fetch for Windows.
set -eu
cd "$(dirname "$0")/../.."
python=${1:-.venv/bin/python}
cache=$PWD/.cache/windows
version=3.14  # the newest that conda-forge has for Windows
torch=$("$python" -c 'from importlib.metadata import version; print(version("torch").partition("+")[0])')
[ -z "$(find "$cache/ready-$torch" -newer tests/support/get-windows.sh 2>/dev/null)" ] || exit 0
command -v micromamba >/dev/null || { echo "Install micromamba first: it fetches Python for Windows." >&2; exit 1; }

install() {
  "$python" -m pip install --quiet --no-compile --platform win_amd64 --python-version $version --only-binary=:all: \
    --target "$cache/python/Lib/site-packages" "$@"
}

rm -rf "$cache"
micromamba create --yes --quiet --platform win-64 --override-channels --channel conda-forge \
  --prefix "$cache/python" python=$version
# This module calls a function that Wine 8 lacks. Without it, `platform` asks the registry.
rm "$cache/python/DLLs/_wmi.pyd"
# pip judges a wheel's requirements by the system that it runs on, and would ask for torch's Linux libraries.
install --no-deps "torch==$torch"
# NumPy is left out, since it calls a function that Wine 8 lacks.
install filelock typing-extensions sympy networkx jinja2 fsspec ifaddr msgspec psutil dnspython rich
touch "$cache/ready-$torch"
