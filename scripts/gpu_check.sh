#!/bin/sh
# Proves and times a GPU back end on this machine's card, offline. See --help for the stages.
exec "${PYTHON:-python3}" -u "$(dirname "$0")/gpu_check.py" "$@"
