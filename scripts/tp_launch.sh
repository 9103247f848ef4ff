#!/usr/bin/env bash
# Run noria on N ranks in all. On several hosts, run it on each of them, with the same NORIA_JOB_SECRET.
set -euo pipefail

launcher_options=()
while [[ ${1:-} == --nnodes* || ${1:-} == --node[-_]rank* || ${1:-} == --master[-_]* ]]; do
    if [[ $1 == *=* || $# == 1 ]]; then count=1; else count=2; fi
    launcher_options+=("${@:1:count}")
    shift $count
done
if [[ ! ${1:-} =~ ^[0-9]+$ ]]; then
    echo "usage: $0 N [--nnodes HOSTS --node-rank I --master-addr HOST [--master-port PORT]] [noria's arguments]" >&2
    exit 2
fi

# The checkout's own environment serves where no other is active.
PATH="$PATH:$(dirname "$0")/../.venv/bin" exec noria "${launcher_options[@]}" --tp-size "$@"
