#!/bin/sh
# Fetches the named releases of NCCL into .cache/nccl, once. Remove that directory to fetch the newest again.
set -eu
cd "$(dirname "$0")/../.."
# The system's Python may lack pip, so a temporary virtual environment downloads them.
work=.cache/nccl/fetching
[ $# != 0 ] || set -- newest 2.21.5
for release in "$@"; do
  [ -e ".cache/nccl/$release/libnccl.so.2" ] && continue
  [ "$release" = newest ] && requirement=nvidia-nccl-cu12 || requirement=nvidia-nccl-cu12==$release
  [ -e "$work/venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$work/venv"
  "$work/venv/bin/pip" install --quiet --no-deps --upgrade --target "$work/$release" "$requirement"
  mkdir -p ".cache/nccl/$release"
  mv "$work/$release/nvidia/nccl/lib/libnccl.so.2" ".cache/nccl/$release/"
done
rm -rf "$work"
