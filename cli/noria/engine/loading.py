"""From a model file and the user's wishes to an engine that is ready to run jobs."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from noria.engine.devices import select_gpu
from noria.engine.pages import PagedSequence, PagePool
from noria.engine.plan import MemoryPlan, PlanRequest, plan_memory
from noria.engine.program import F16, Place, Program
from noria.engine.runtime import Control, Repack, Runtime, Settings
from noria.engine.scheduler import Scheduler
from noria.engine.sliding import SlidingSequence
from noria.engine.slots import SlotChain, SlotPool
from noria.engine.window import ENDLESS, MOST_ROWS, plan_window
from noria.errors import Cancelled
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from noria.models.sharding import WHOLE, Shard, shard_program

T = TypeVar("T")


@dataclass(frozen=True)
class Post:
    """A rank's share of the model, and the ranks (itself included) that it shares its host with."""

    shard: Shard = WHOLE
    local_ranks: int = 1
    ranks_on_these_cores: int = 1
    gpu_turn: Shard = WHOLE  # among the ranks that see the same GPUs


@dataclass(frozen=True)
class Blueprint:
    """Everything that is decided before a weight is read."""

    file: ModelFile
    program: Program  # as the family wrote it; the plan holds the one that runs
    plan: MemoryPlan
    settings: Settings
    shard: Shard


def draw_up(
    file: ModelFile,
    request: PlanRequest,
    settings: Settings,
    device: str,
    num_layers: int | None,
    notify: Callable[[str], None],
    post: Post | None = None,
    passes: int | None = None,
) -> Blueprint:
    post = post or Post()
    program = build_program(file, num_layers=num_layers, lookahead=True, passes=passes)
    if request.cache_types != (F16, F16):
        program = program.storing(*request.cache_types)
        if any(state.type == state.value_type == F16 for state in program.states):
            notify("-ctk and -ctv do not apply to a latent cache, which stays in f16")
    gpu = select_gpu("cpu" if device == "auto" and request.gpu_layers == 0 else device, notify, *post.gpu_turn)
    window = plan_window(program, request.budget, request.revisits, notify) if request.budget else None
    if window:
        rows = min(request.rows or MOST_ROWS, window.budget)
        request = replace(request, context=request.context or ENDLESS, rows=rows, pool=window.positions(rows))
    plan = plan_memory(shard_program(program, post.shard), replace(request, local_ranks=post.local_ranks), gpu)
    plan = replace(plan, window=window)
    for notice in plan.notices:
        notify(notice)
    if settings.repack is Repack.AUTO and plan.host.spare + plan.host.state < 0:
        settings = replace(settings, repack=Repack.OFF)  # the system can drop mapped weights, but not a copy of them
    return Blueprint(file, program, plan, plan.apply(settings), post.shard)


class Engine:
    """A loaded model with its pages and its scheduler."""

    def __init__(self, blueprint: Blueprint, control: Control | None = None) -> None:
        self.blueprint = blueprint
        self.context, self.window = blueprint.plan.context, blueprint.plan.window
        self.runtime = Runtime(blueprint.plan.program, blueprint.settings, control)
        self.pool = PagePool(blueprint.settings.max_pages, self.runtime.copy_page)
        self.slot_pool = (
            SlotPool(blueprint.plan.slots, blueprint.plan.sequences) if blueprint.program.fixed_states else None
        )
        self.scheduler = Scheduler(self.runtime)

    @property
    def visible(self) -> int:
        """The most tokens that the model sees at once."""
        return min(self.window.budget, self.context) if self.window else self.context

    def held_of(self, tokens: Sequence[int]) -> Sequence[int]:
        return self.window.held_of(tokens) if self.window and self.window.skipped(len(tokens)) else tokens

    def keep(self, count: int, sequence: PagedSequence) -> None:
        """From now on, a rolling window keeps that many first tokens, as far as it can."""
        if self.window:
            self.window = self.window.keeping(count)
            if isinstance(sequence, SlidingSequence):
                sequence.change_window(self.window)

    def new_sequence(self) -> PagedSequence:
        if self.window and self.window.slides:
            return SlidingSequence(self.pool, self.window)
        return PagedSequence(self.pool, SlotChain(self.slot_pool) if self.slot_pool else None)

    @property
    def backend(self) -> str:
        gpu, places = self.blueprint.plan.gpu_device, {op.place for op in self.runtime.program.ops}
        names = [f"{gpu.vendor}:{gpu.index}"] if gpu else []
        return "+".join(names + [self.runtime.cpu_tier] * (Place.CPU in places))


def load_alongside(blueprint: Blueprint, control: Control, work: Callable[[], T]) -> tuple[Engine, T]:
    """Load the weights, which needs no GIL, while another thread does `work`. If that fails, the load is cancelled."""
    results: list[T] = []
    failures: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as failure:
            failures.append(failure)
            control.cancel()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        engine = Engine(blueprint, control)
    except Cancelled:
        if failures:
            raise failures[0] from None
        raise
    thread.join()
    if failures:
        raise failures[0]
    return engine, results[0]
