#!/usr/bin/env bash
# The checks that are too slow for CI. Usage: matrix.sh [CHECK ...], with the checks named below; all by default.
# They run in the active environment, which needs the `dev` extra; scripts/test.sh makes one in .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -d .venv ] && PATH=$PWD/.venv/bin:$PATH
export PYTHONPATH=$PWD/cli

# Every GPU target compiles without a warning. Needs nvcc and hipcc, but no card.
check_gpu_targets() { python build.py --folder .build/targets --strict --cuda all --rocm all; }

# Every conformance test on every type, CPU tier, layout and emulated GPU.
check_conformance() {
    python build.py --strict
    NORIA_TEST_FULL=1 python -m pytest -q -n auto tests/conformance
}

check_clang() {
    CC=clang python build.py --folder .build/clang --strict
    NORIA_LIB_DIR=.build/clang/lib NORIA_TEST_GPUS='' python -m pytest -q -n auto tests/conformance tests/test_encode.py
}

check_memory() { scripts/memory_check.sh; }

check_fuzz() { scripts/fuzz.sh 600; }

check_threads() { scripts/thread_check.sh; }

# Processors that this machine is not, under qemu-user.
check_tiers() {
    qemu-x86_64 --version >/dev/null
    python build.py --strict
    python -m pytest -q -n auto tests/test_cpu_tiers.py
    scripts/check_arm.sh
}

check_arm() { scripts/check_arm.sh; }

check_install() { scripts/check_install.sh; }

all=(gpu_targets conformance clang memory fuzz threads tiers arm install)
[ $# -gt 0 ] || set -- "${all[@]}"
for name in "$@"; do
    [[ " ${all[*]} " = *" $name "* ]] || { echo "$name is not one of ${all[*]}" >&2 && exit 2; }
done
for name in "$@"; do
    echo "== $name"
    "check_$name"
done
