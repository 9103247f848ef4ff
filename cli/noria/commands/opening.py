"""Turns the shared options into an open file, a plan, a tokenizer and a loaded engine."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from noria.commands.console import Console
from noria.commands.interrupts import cancel_on_interrupt
from noria.commands.options import MachineOptions, ModelOptions, StreamingOptions, VocabularyOptions
from noria.engine.loading import Blueprint, Engine, draw_up, load_alongside
from noria.engine.machine import default_threads, usable_cpus
from noria.engine.plan import PlanRequest
from noria.engine.program import F16, Q8_0
from noria.engine.runtime import Control, LoadMode, Repack, Runtime, Settings
from noria.errors import UsageError
from noria.files.gguf_reader import ModelFile
from noria.files.locate import locate_model
from noria.parallel.job import current_job

if TYPE_CHECKING:
    from noria.text.tokenizer import Tokenizer

T = TypeVar("T")
CACHE_TYPES = {"f16": F16, "q8_0": Q8_0}


def open_file(model: ModelOptions, console: Console) -> ModelFile:
    path = None if model.model is None else Path(model.model)
    return ModelFile.open(locate_model(path, model.repo, model.quant, model.offline, console))


def build_tokenizer(file: ModelFile, vocabulary: VocabularyOptions, console: Console) -> "Tokenizer":
    from noria.text.tokenizer import Tokenizer

    if vocabulary.vocab is None:
        return Tokenizer.from_metadata(file.metadata, console.notice)
    return Tokenizer.from_json(Path(vocabulary.vocab), file.metadata, console.notice)


def _threads(asked: int | None, console: Console) -> int:
    if asked is None or asked < 1:
        post = current_job.get().post
        return default_threads(post.local_ranks, post.ranks_on_these_cores)
    if asked > (usable := usable_cpus()):
        console.status(f"using {usable} of the {asked} threads asked for: this process has no more CPUs")
    return min(asked, usable)


def plan(
    file: ModelFile,
    machine: MachineOptions,
    streaming: StreamingOptions,
    console: Console,
    *,
    context: int | None,
    outputs: int = 1,
    sequences: int = 1,
    pool: int | None = None,
    budget: int | None = None,
    keep: int | None = None,
    revisits: bool = False,
    profile: bool = False,
    draft_passes: int | None = None,
) -> Blueprint:
    request = PlanRequest(
        context=context or None,
        rows=machine.batch,
        outputs=outputs,
        sequences=sequences,
        pool=pool,
        cache_types=(CACHE_TYPES[machine.cache_type_k], CACHE_TYPES[machine.cache_type_v]),
        budget=budget,
        revisits=revisits,
        gpu_layers=None if machine.gpu_layers == -1 else machine.gpu_layers,
        cpu_moe=machine.cpu_moe,
        **vars(streaming),
    )
    settings = Settings(
        threads=_threads(machine.threads, console),
        load_mode=LoadMode.DIRECT if machine.direct_io else LoadMode.READ if machine.no_mmap else LoadMode.MAPPED,
        repack=Repack[machine.repack.upper()],
        lock_memory=machine.mlock,
        profile=profile,
    )
    job = current_job.get()

    def draw(request: PlanRequest, notify: Callable[[str], None]) -> Blueprint:
        return draw_up(file, request, settings, machine.device, machine.num_layers, notify, job.post, machine.passes)

    blueprint = job.agree(draw, request, console.notice)
    if draft_passes and draft_passes >= (passes := blueprint.program.passes):
        raise UsageError(f"--draft-passes must be fewer than the passes that the model makes, which is {passes}")
    trained, window = blueprint.program.context_length, blueprint.plan.window
    if window and keep and keep > (most := window.keeping(keep).kept):
        raise UsageError(f"--keep is {keep}, but a budget of {window.budget} tokens can keep {most} at most")
    if not window and context and trained and context > trained:
        console.notice(f"the window of {context} tokens is longer than the {trained} that the model was trained for")
    return blueprint


def show_notices(runtime: Runtime, console: Console) -> None:
    for notice in runtime.notices():
        console.notice(notice)


def load(blueprint: Blueprint, console: Console, meanwhile: Callable[[], T]) -> tuple[Engine, T]:
    """The engine, and the result of `meanwhile`, which runs while the weights load."""
    console.detail(f"model: {blueprint.file.paths[0]}")
    for label, line in blueprint.plan.describe().items():
        console.detail(f"{label}: {line}")
    control, start = Control(), time.perf_counter()
    with cancel_on_interrupt(control), console.bar("loading", "B", lambda: control.progress):
        engine, result = load_alongside(blueprint, control, meanwhile)
    current_job.get().note_loaded(engine.runtime)
    show_notices(engine.runtime, console)
    seconds = time.perf_counter() - start
    console.detail(f"loaded in {seconds:.2f} s on {engine.backend}, {blueprint.settings.threads} threads")
    return engine, result
