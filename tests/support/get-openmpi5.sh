#!/bin/sh
# Installs conda-forge's Open MPI 5 under .cache/openmpi5, once. Debian has only version 4.
exec sh "$(dirname "$0")/get-conda.sh" openmpi5 mpirun 'openmpi=5'
