#!/bin/sh
# Installs conda-forge's Apptainer under .cache/apptainer, once.
exec sh "$(dirname "$0")/get-conda.sh" apptainer apptainer apptainer
