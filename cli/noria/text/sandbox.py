"""Renders a Jinja template in a process of its own, which also keeps Jinja's import off the start-up path."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from noria.errors import NoriaError


class TemplateError(NoriaError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template failed: {cause} (--raw runs without it, --chat-template-file replaces it)")
        self.cause = cause


class TemplateRefusal(TemplateError):
    """The template raised an error, and may yet take other input."""


def _end(worker: "subprocess.Popen[bytes]") -> None:
    worker.kill()
    with contextlib.suppress(BrokenPipeError), worker:
        pass


class SandboxedTemplate:
    """The worker starts at once and compiles while the caller goes on. It ends with this object or this process."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        # A preloaded sanitizer or allocator would reserve more than the worker's memory limit.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        self._worker = subprocess.Popen(
            [sys.executable, "-S", Path(__file__).with_name("template_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},  # sooner than `site` would find it again
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )
        self._stop = weakref.finalize(self, _end, self._worker)
        self._send(self.source)

    def _send(self, value: Any) -> None:
        assert self._worker.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the missing answer reports it
            self._worker.stdin.write(json.dumps(value).encode() + b"\n")
            self._worker.stdin.flush()

    def render(self, variables: Mapping[str, Any]) -> str:
        with self._lock:
            if not self._stop.alive:
                self._start()
            assert self._worker.stdout is not None
            try:
                self._send(variables)
                line = self._worker.stdout.readline()
                if not line.endswith(b"\n"):
                    status = self._worker.wait()
                    too_slow = status == -signal.SIGPROF
                    raise TemplateError("it runs for too long" if too_slow else f"its process ended with {status}")
            except BaseException:  # after Ctrl-C a late answer would be taken for the next one
                self._stop()
                raise
        answer: dict[str, str] = json.loads(line)
        if "error" in answer:
            raise TemplateRefusal(answer["error"])
        return answer["text"]
