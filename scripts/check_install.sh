#!/usr/bin/env bash
# Install the last commit in each way that users do, outside the checkout, and ask the default model a question.
# Usage: check_install.sh [clone] [wheel] [git]. Downloads about 0.7 GB.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH NORIA_LIB_DIR
export NORIA_CACHE=$work/cache HF_HOME=$work/huggingface PIP_DISABLE_PIP_VERSION_CHECK=1

install() {
    case $1 in
    clone) venv/bin/pip install --quiet ./clone ;;
    wheel) venv/bin/pip wheel --quiet --no-deps ./clone && venv/bin/pip install --quiet ./noria-*.whl ;;
    git) venv/bin/pip install --quiet "git+file://$work/clone" ;;
    *) echo "$1 is not one of clone, wheel, git" >&2 && return 2 ;;
    esac
}

[ $# -gt 0 ] || set -- clone wheel git
for way in "$@"; do
    git clone --quiet "$root" clone
    TIMEFORMAT="$way: installed in %0R s (%0U s user, %0S s system)"
    time {
        "${PYTHON:-python3}" -m venv venv
        install "$way"
    }
    rm -rf clone
    venv/bin/noria -p "What is the capital of France?" --seed 1 | grep Paris
    # From now on it must do without the hub.
    HF_HUB_OFFLINE=1 venv/bin/noria -p "What is the capital of France?" --seed 1 | grep Paris
    rm -rf venv
done
