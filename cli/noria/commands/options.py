"""The groups of options that commands share. A group's docstring is its heading in the help."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from noria.commands.declare import option, switch
from noria.commands.inputs import STDIN
from noria.commands.values import INT32_MAX, choice, file_name, size, unicode_text, whole
from noria.errors import UsageError
from noria.files.quants import QUANT_CHOICES

MAX_THREADS = 1024
MAX_BATCH = 1 << 20
MAX_CONTEXT = 1 << 30


def _gpu_layers(text: str) -> int:
    """As in llama.cpp, -1 leaves the choice open."""
    return {"all": INT32_MAX, "auto": -1}.get(text) or whole(-1)(text)


@dataclass
class ModelOptions:
    """Model"""

    model: str | None = option(
        "-m",
        "--model",
        "--model-dir",
        parse=file_name,
        metavar="PATH",
        help="A GGUF file, any of its shards, or a safetensors folder.",
    )
    repo: str | None = option(
        "-hf", "--hf-repo", metavar="REPO[:QUANT]", help="A Hugging Face repository of either kind."
    )
    quant: str | None = option("--quant", metavar="TYPE", help=f"For safetensors: {QUANT_CHOICES}. Default: q8_0.")
    offline: bool = switch("--offline", help="Use only what is downloaded already.")


@dataclass
class VocabularyOptions:
    """Model"""

    vocab: str | None = option(
        "--vocab", parse=file_name, metavar="FILE", help="A tokenizer.json that replaces the model's tokenizer."
    )


@dataclass
class TextOptions:
    """Prompt"""

    prompt: str | None = option("-p", "--prompt", parse=unicode_text, metavar="TEXT", help="The text.")
    file: str | None = option(
        "-f",
        "--file",
        "--prompt-file",
        parse=file_name,
        metavar="FILE",
        help="A file with the text; - is stdin, as is a pipe alone.",
    )

    def __post_init__(self) -> None:
        if self.prompt is not None and self.file is not None:
            raise UsageError("-p and -f each give the text; use one of them")

    def read(self, read_file: Callable[[str], str]) -> str:
        if self.prompt is not None:
            return self.prompt
        if self.file is None and os.isatty(0):
            raise UsageError("give the text with -f, with -p or through a pipe")
        return read_file(STDIN if self.file is None else self.file)


@dataclass
class ContextOptions:
    """Length"""

    context: int | None = option(
        "-c",
        "--ctx-size",
        "--max-seq",
        parse=whole(0, MAX_CONTEXT),
        help="Tokens in the window. Default: the model's own, as far as memory allows; 512 for perplexity.",
    )


@dataclass
class BudgetOptions:
    """Length"""

    budget: int | None = option(
        "--kv-budget",
        parse=whole(1, MAX_CONTEXT),
        help="Let the text grow without end, while the model sees only its first and latest tokens, N in all.",
    )
    keep: int | None = option(
        "--keep",
        parse=whole(0, MAX_CONTEXT),
        help="The first tokens that --kv-budget keeps. Default: the system prompt.",
    )

    def __post_init__(self) -> None:
        if self.keep is not None and self.budget is None:
            raise UsageError("--keep needs --kv-budget")


@dataclass
class MachineOptions:
    """Machine"""

    threads: int | None = option(
        "-t", "--threads", parse=whole(-1, MAX_THREADS), help="CPU threads. Default: the cores that are available."
    )
    batch: int | None = option("-b", "--batch-size", parse=whole(1, MAX_BATCH), help="Rows in one step.")
    device: str = option("-dev", "--device", metavar="NAME", default="auto", help="auto, cpu, cuda[:N], rocm[:N] or N.")
    gpu_layers: int | None = option(
        "-ngl", "--gpu-layers", "--n-gpu-layers", parse=_gpu_layers, help="Layers on the GPU. Default: all that fit."
    )
    cpu_moe: bool = switch("-cmoe", "--cpu-moe", help="Run the experts on the CPU.")
    repack: str = option(
        "--repack",
        parse=choice("auto", "on", "off"),
        metavar="auto|on|off",
        default="auto",
        help="Copy the weights into a faster layout; the output is the same. -nr and --no-repack mean off.",
    )
    mlock: bool = switch("--mlock", help="Lock the weights in memory.")
    no_mmap: bool = switch("--no-mmap", help="Read the weights instead of mapping them.")
    direct_io: bool = switch("-dio", "--direct-io", help="Read the weights past the page cache.")
    cache_type_k: str = option(
        "-ctk",
        "--cache-type-k",
        parse=choice("f16", "q8_0"),
        metavar="f16|q8_0",
        default="f16",
        help="How keys are stored.",
    )
    cache_type_v: str = option(
        "-ctv",
        "--cache-type-v",
        parse=choice("f16", "q8_0"),
        metavar="f16|q8_0",
        default="f16",
        help="How values are stored.",
    )
    num_layers: int | None = option("--num-layers", parse=whole(1), help="Run only the first N layers, for testing.")
    passes: int | None = option("--passes", parse=whole(1), help="Passes of a looped or two-pass model (default: all).")


@dataclass
class StreamingOptions:
    """Streaming"""

    stream_experts: str = option(
        "--stream-experts",
        parse=choice("auto", "on", "off"),
        metavar="auto|on|off",
        default="auto",
        help="Read experts from disk as they are needed; auto does so if the model does not fit.",
    )
    expert_cache: int | None = option(
        "--expert-cache", parse=size, metavar="SIZE", help="Memory for streamed experts, such as 600M or 20G."
    )
    gpu_expert_cache: int | None = option(
        "--gpu-expert-cache", parse=size, metavar="SIZE", help="GPU memory for streamed experts."
    )
    memory: int | None = option("--memory", parse=size, metavar="SIZE", help="Memory for the whole process.")


@dataclass
class ReportOptions:
    """Output"""

    quiet: bool = switch("-q", "--quiet", help="No progress bars or speed line.")
    verbose: bool = switch("-v", "--verbose", help="Show the memory plan, timings and streaming statistics.")


@dataclass
class ProfileOptions:
    """Output"""

    profile: bool = switch("--profile", help="Show the time spent in each kind of operation.")


@dataclass
class JsonOptions:
    """Output"""

    json: bool = switch("--json", help="Print each result as one line of JSON.")
