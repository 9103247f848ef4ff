#!/usr/bin/env bash
# Run the tests of threaded code under ThreadSanitizer. --quick runs only those that race the most.
set -euo pipefail
cd "$(dirname "$0")/.."

tests=(tests/test_streaming.py tests/test_disk_faults.py tests/conformance/test_one_answer.py)
if [ "${1:-}" = --quick ]; then
    tests=(tests/test_streaming.py tests/test_disk_faults.py -k 'cancel or slow_reads or other_settings')
fi

CFLAGS="-O1 ${CFLAGS:-}" python build.py --folder .build/thread --sanitize thread
# OpenBLAS synchronises its threads in a way that the sanitizer cannot see.
export NORIA_LIB_DIR=.build/thread/lib PYTHONPATH=cli OPENBLAS_NUM_THREADS=1 NORIA_TEST_GPUS=
export TSAN_OPTIONS="halt_on_error=1 exitcode=66 die_after_fork=0 ${TSAN_OPTIONS:-}"
# Older sanitizers cannot start with the address randomisation of newer kernels.
setarch --addr-no-randomize env LD_PRELOAD="$("${CC:-cc}" -print-file-name=libtsan.so)" \
    python -m pytest -q --capture=sys "${tests[@]}"
