#!/usr/bin/env bash
# Run the tests, first making .venv and building the library as needed. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! cmp -s pyproject.toml .venv/installed.toml; then
    "${PYTHON:-python3}" -m venv .venv
    NORIA_CUDA=none NORIA_ROCM=none .venv/bin/pip install --quiet --disable-pip-version-check --editable '.[dev]'
    cp pyproject.toml .venv/installed.toml
fi
export PATH="$PWD/.venv/bin:$PATH"
python build.py
exec pytest --numprocesses=auto --dist=worksteal "$@"
