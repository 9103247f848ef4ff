#!/usr/bin/env bash
# Run the tests that call the library in their own process under AddressSanitizer and UndefinedBehaviorSanitizer.
# --quick takes one vector tier, and the tests that reach the most code.
set -euo pipefail
cd "$(dirname "$0")/.."

tests=(tests/test_{encode,every_family,gguf_reader,mutations,runtime,sampling}.py)
if [ "${1:-}" = --quick ]; then
    options=(--tiers avx2,neon)
    tests+=(-k 'not every_family or test_streaming')
    export NORIA_MUTATIONS=100
else
    tests+=(tests/conformance tests/test_{generation,slots,streaming,window}.py)
fi

CFLAGS="-O1 -fno-sanitize-recover=all ${CFLAGS:-}" \
    python build.py --folder .build/memory --sanitize address,undefined "${options[@]}"
export NORIA_LIB_DIR=.build/memory/lib PYTHONPATH=cli NORIA_TEST_GPUS=
# Older sanitizers cannot start with the address randomisation of newer kernels.
setarch --addr-no-randomize env LD_PRELOAD="$("${CC:-cc}" -print-file-name=libasan.so)" \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 python -m pytest -q -n auto --capture=sys "${tests[@]}"
