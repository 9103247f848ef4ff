#!/usr/bin/env bash
# Run the conformance suite on the Arm tiers, under emulation. Arguments go to pytest.
# Needs Debian's gcc-aarch64-linux-gnu, qemu-user and mmdebstrap.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/.build/arm root=$PWD/.build/arm/root

CC=aarch64-linux-gnu-gcc python build.py --folder "$folder" --strict
if [ ! -d "$root/packages" ]; then
    mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3,libstdc++6 bookworm "$root"
    python -m pip install --quiet --target "$root/packages" --python-version 3.11 --only-binary=:all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 cffi gguf hypothesis pytest
fi
export NORIA_LIB_DIR=$folder/lib NORIA_TEST_GPUS='' PYTHONPATH=$root/packages PYTHONHOME=$root/usr
emulate() { qemu-aarch64 -L "$root" -cpu "$1" "$root/usr/bin/python3.11" "${@:2}"; }

tiers() { PYTHONPATH+=:cli emulate "$1" -c 'from noria.engine.runtime import cpu_tiers; print(*cpu_tiers())'; }
[ "$(tiers cortex-a72)" = portable ]
[ "$(tiers neoverse-n1)" = "neon portable" ]
emulate neoverse-n1 -m pytest -q tests/conformance "$@"
