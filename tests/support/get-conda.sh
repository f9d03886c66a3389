#!/bin/sh
# Takes NAME PROGRAM PACKAGE... Installs the packages from conda-forge under .cache/NAME, unless PROGRAM is there.
set -eu
cd "$(dirname "$0")/../.."
prefix=$PWD/.cache/$1
[ ! -x "$prefix/bin/$2" ] || exit 0
shift 2
if ! command -v micromamba >/dev/null; then
  echo "Install micromamba first: the tests take $* from conda-forge." >&2
  exit 1
fi
micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
