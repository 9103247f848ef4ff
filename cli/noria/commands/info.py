"""`noria info`"""

import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from noria.commands.console import Console, table
from noria.commands.declare import switch
from noria.commands.options import (
    ContextOptions,
    JsonOptions,
    MachineOptions,
    ModelOptions,
    ReportOptions,
    StreamingOptions,
)
from noria.errors import NoriaError

if TYPE_CHECKING:
    from noria.files.gguf_reader import ModelFile

LONGEST_ARRAY = 128
LONGEST_LINE = 80


@dataclass
class InfoOptions:
    """Output"""

    program: bool = switch("--program", help="Also list the operations of one forward step.")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _describe_file(file: "ModelFile") -> dict[str, Any]:
    from noria.files.gguf_reader import type_name

    lengths = {key: file.metadata.array_length(key) or 0 for key in file.metadata}
    tensors = file.tensors.values()
    return {
        "files": [str(path) for path in file.paths],
        "metadata": {
            key: {"length": length} if length > LONGEST_ARRAY else _finite(file.metadata[key])
            for key, length in lengths.items()
        },
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "weight_bytes": sum(tensor.size for tensor in tensors),
        "tensor_types": dict(Counter(type_name(tensor.type) for tensor in tensors).most_common()),
    }


def _describe_machine() -> dict[str, Any]:
    from noria.engine.devices import list_gpus
    from noria.engine.machine import default_threads
    from noria.engine.runtime import cpu_tiers, default_cpu_tier

    tier, tiers, gpus = default_cpu_tier(), cpu_tiers(), list(list_gpus())
    if tier not in tiers:
        raise NoriaError(f"NORIA_ISA is {tier!r}, but this processor's tiers are {', '.join(tiers)}")
    return {
        "cpu_tier": tier,
        "cpu_tiers": tiers,
        "threads": default_threads(),
        "backends": ["cpu", *dict.fromkeys(gpu.vendor for gpu in gpus)],
        "gpus": [vars(gpu) | {"plugin": str(gpu.plugin)} for gpu in gpus],
    }


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return f"[{value['length']} values]"
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_LINE else text[: LONGEST_LINE - 3] + "..."


def _as_text(facts: dict[str, Any], plan: dict[str, str]) -> str:
    from noria.engine.plan import show_size

    types = ", ".join(f"{count} {name}" for name, count in facts["tensor_types"].items()) or "none"
    sections = {
        "Metadata": {ascii(key)[1:-1]: _shown(value) for key, value in facts["metadata"].items()},
        "Model": {
            "files": ", ".join(facts["files"]),
            "weights": f"{facts['parameters']:,} parameters, {show_size(facts['weight_bytes'])}",
            "tensors": types,
        },
        "Machine": {
            "CPU tier": f"{facts['cpu_tier']} (of {', '.join(facts['cpu_tiers'])})",
            "threads": str(facts["threads"]),
            "back ends": ", ".join(facts["backends"]),
            **{
                f"{gpu['vendor']}:{gpu['index']}": f"{gpu['name']}, {show_size(gpu['free_bytes'])} free"
                for gpu in facts["gpus"]
            },
        },
        "Memory plan": plan,
    }
    blocks = [
        f"{title}\n" + table([["", label, line] for label, line in lines.items()], "<<<")
        for title, lines in sections.items()
        if lines
    ]
    return "\n\n".join(blocks + (["\n".join(["Program", *facts["program"]])] if "program" in facts else []))


def info(
    model: ModelOptions,
    window: ContextOptions,
    machine: MachineOptions,
    streaming: StreamingOptions,
    options: InfoOptions,
    output: JsonOptions,
    report: ReportOptions,
) -> None:
    """Show a model's metadata, its memory plan under the given options, and this machine. Loads no weights.

    If the model cannot run, the rest is still printed, and the reason follows as an error.
    """
    from noria.commands import opening

    console = Console(report.quiet, report.verbose)
    file = opening.open_file(model, console)
    facts = _describe_file(file) | _describe_machine() | {"plan": None}
    described: dict[str, str] = {}
    try:
        if file.tensors or options.program:  # a vocabulary has no plan
            blueprint = opening.plan(file, machine, streaming, console, context=window.context)
            described = blueprint.plan.describe()
            facts |= {"plan": blueprint.plan.as_json(), "threads": blueprint.settings.threads}
            if options.program:
                facts["program"] = str(blueprint.plan.program).splitlines()
    finally:
        console.print(json.dumps(facts) if output.json else _as_text(facts, described))
