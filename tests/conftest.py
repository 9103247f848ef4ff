"""Fixtures that every test file shares."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tiny_models import TinyModel

ROOT = Path(__file__).resolve().parents[1]

# A background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated_caches(tmp_path_factory, monkeypatch):
    """No test, and no process that one starts, sees the user's caches or reaches the real hub."""
    home = tmp_path_factory.mktemp("caches")
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NORIA_CACHE", str(home / "noria"))
    monkeypatch.setenv("HF_HOME", str(home / "huggingface"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "cli"), prepend=os.pathsep)
    return home


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """`tiny_gguf("qwen3", "Q8_0", layers=3, metadata={...})` is the path of a shared file: do not change it.

    `metadata` and `tensors` go to TinyModel.write_gguf, and the rest to TinyModel.
    """
    folder, numbers, written = tmp_path_factory.mktemp("models"), itertools.count(), {}

    def make(*arguments, metadata=None, tensors=None, **options):
        model = TinyModel(*arguments, **options)
        key = repr((model, metadata))
        if tensors or key not in written:
            path = model.write_gguf(folder / f"{model.family}-{next(numbers)}.gguf", metadata, tensors)
            if tensors:
                return path
            written[key] = path
        return written[key]

    return make


@pytest.fixture(scope="session")
def format_files():
    """The folder of public tokenizer vectors and chat templates."""
    if not (folder := os.environ.get("NORIA_FORMAT_FILES")):
        pytest.skip("NORIA_FORMAT_FILES is not set")
    return Path(folder)


class Noria:
    """The command line, as a subprocess."""

    def command(self, *arguments):
        return [sys.executable, "-m", "noria", *(item if isinstance(item, bytes) else str(item) for item in arguments)]

    def run(self, *arguments, input="", env=None, timeout=120, **options):
        """Run to the end, whatever the exit code. Output is text unless `input` is bytes; `env` adds variables."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        if isinstance(input, str):
            options["encoding"] = "utf-8"
        if "stdin" not in options:
            options["input"] = input
        return subprocess.run(self.command(*arguments), env=os.environ | (env or {}), timeout=timeout, **options)

    def __call__(self, *arguments, **options):
        """Run, and expect success."""
        result = self.run(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result

    def error(self, *arguments, code=1, **options):
        """Run, expect a clean error, and return stderr."""
        result = self.run(*arguments, **options)
        message = os.fsdecode(result.stderr)
        assert result.returncode == code, message
        assert message.strip()
        assert "Traceback" not in message
        assert not result.stdout
        return message


@pytest.fixture(scope="session")
def noria():
    return Noria()
