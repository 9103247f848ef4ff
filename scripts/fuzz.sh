#!/usr/bin/env bash
# Run libFuzzer under AddressSanitizer and UndefinedBehaviorSanitizer. Needs clang and `pip install atheris`.
# Usage: fuzz.sh SECONDS [gguf|program|state ...]. Corpora and findings stay in .build/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=$1
shift
[ $# -gt 0 ] || set -- gguf program state

CC=clang CFLAGS="-O1 -fno-sanitize-recover=all" \
    python build.py --folder .build/fuzz --tiers avx2,neon --sanitize fuzzer-no-link,address,undefined
runtime=$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so
export NORIA_LIB_DIR=.build/fuzz/lib PYTHONPATH=cli:tests NORIA_TEST_GPUS='' OPENBLAS_NUM_THREADS=1
for target in "$@"; do
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 LD_PRELOAD=$runtime setarch --addr-no-randomize \
        python tests/fuzzing.py "$target" ".build/fuzz/$target" -max_total_time="$seconds" -timeout=30 -rss_limit_mb=4096
done
