"""The process that runs one chat template, which is a program from a stranger.

Jinja's sandbox keeps it from Python's internals; the system's limits bound its time and memory, whichever filter
or operator it abuses. The first line of stdin is the template and each later line its variables, all as JSON.
Each is answered by a line with "text" or "error". This file runs as a script and imports nothing of Noria.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

MEGABYTE = 1 << 20


class GenerationTag(Extension):
    """Marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Sandbox(SandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja's own would print as nothing."""
        raise jinja2.TemplateError(f"it reads {attribute!r}, which is internal to Python")


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def compile_template(source: str) -> jinja2.Template:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols])
    sandbox.filters.update(tojson=to_json, from_json=json.loads)
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.from_string(source)


def set_limits(input_bytes: int) -> None:
    """Processor time is counted, not the clock's, so a busy machine trips nothing. SIGPROF ends the process."""
    signal.setitimer(signal.ITIMER_PROF, 1.0 + 4.0 * input_bytes / MEGABYTE)
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = 128 * MEGABYTE + 64 * input_bytes
    resource.setrlimit(
        resource.RLIMIT_DATA, (wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling), ceiling)
    )


def answer(template: jinja2.Template | str, request: bytes) -> dict[str, str]:
    if isinstance(template, str):
        return {"error": template}
    set_limits(len(request))
    try:
        text = template.render(json.loads(request))
    except Exception as error:
        return {"error": describe(error)}
    limit = MEGABYTE + 16 * len(request)
    return {"text": text} if len(text) <= limit else {"error": f"it made more than {limit} characters of text"}


def describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "it needs too much memory"
    line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
    return f"{line}{error}"[:500]


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    set_limits(0)
    template: jinja2.Template | str
    try:
        template = compile_template(json.loads(sys.stdin.buffer.readline()))
    except Exception as error:
        template = describe(error)
    for request in sys.stdin.buffer:
        print(json.dumps(answer(template, request)), flush=True)


if __name__ == "__main__":
    main()
