"""The memory plan: what is resident, what streams, and how long the window and a step may be."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

from noria.engine import devices, machine
from noria.engine.footprint import Footprint, host_slot_bytes
from noria.engine.pages import pages_for
from noria.engine.program import F16, PAGE_POSITIONS, Experts, Place, Program
from noria.engine.runtime import Settings
from noria.engine.slots import fewest_slots, most_slots
from noria.engine.window import Window
from noria.errors import NoriaError, UsageError

MIB = 1 << 20
RESIDENT_ROWS = 2048
STREAMED_ROWS = 4096  # a prompt up to this long reads each expert once
FEWEST_DEFAULT_ROWS = 256
SHORTEST_DEFAULT_CONTEXT = 4096  # a model fits if it fits with this window
STREAMED_CONTEXT = 8192  # every position beyond it would be taken from the expert cache


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """What the user asked for. None leaves the choice to the plan."""

    context: int | None = None
    rows: int | None = None  # of one step
    outputs: int = 1  # rows of logits in one step
    sequences: int = 1  # in one step
    pool: int | None = None  # the positions that all sequences and cached prefixes share
    cache_types: tuple[int, int] = (F16, F16)  # of keys and of values
    budget: int | None = None  # the positions that a rolling window holds
    revisits: bool = False  # as in Window
    stream_experts: str = "auto"  # or "on" or "off"
    expert_cache: int | None = None
    gpu_expert_cache: int | None = None
    memory: int | None = None
    gpu_layers: int | None = None
    cpu_moe: bool = False
    local_ranks: int = 1  # the processes that share this host's free memory


@dataclass(frozen=True, kw_only=True)
class Budget:
    """One kind of memory, in bytes. `state` is for a full window and is committed as the window fills."""

    limit: int
    weights: int
    expert_cache: int = 0
    state: int
    work: int
    runtime: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.expert_cache + self.state + self.work + self.runtime

    @property
    def spare(self) -> int:
        return self.limit - self.total

    def __str__(self) -> str:
        names = {"expert_cache": "expert cache", "state": "KV", "work": "buffers"}
        parts = [f"{names.get(k, k)} {show_size(size)}" for k, size in vars(self).items() if size and k != "limit"]
        return f"{show_size(self.total)} of {show_size(self.limit)} ({', '.join(parts)})"


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    program: Program  # placed, and with routing guesses only where experts stream
    context: int
    rows: int
    outputs: int
    sequences: int
    pool: int  # positions; at least one window
    slots: int  # of fixed-size state
    host: Budget
    gpu: Budget | None
    gpu_device: devices.Gpu | None
    cached_share: float | None  # of the streamed experts, in the largest cache; None if all are resident
    notices: Sequence[str] = ()
    window: Window | None = None

    @property
    def streams(self) -> bool:
        return self.cached_share is not None

    def apply(self, settings: Settings) -> Settings:
        """The settings with everything that the plan decides filled in."""
        slides = bool(self.window and self.window.slides)
        return replace(
            settings,
            max_rows=self.rows,
            max_outputs=self.outputs,
            max_sequences=pages_for(self.rows) + 1 if slides else self.sequences,
            rolling=slides,
            max_pages=pages_for(self.pool),
            max_slots=most_slots(self.sequences),  # the same on every rank
            gpu_plugin=self.gpu_device.plugin if self.gpu_device else None,
            gpu_index=self.gpu_device.index if self.gpu_device else 0,
            expert_cache_bytes=self.host.expert_cache,
            gpu_expert_cache_bytes=self.gpu.expert_cache if self.gpu else 0,
        )

    def describe(self) -> dict[str, str]:
        """Labelled lines for people."""
        lines = {"window": f"{self.context} tokens, up to {self.rows} a step", "host memory": str(self.host)}
        if self.window:
            how = "rolling" if self.window.slides else "computed again whenever it is full"
            lines["window"] = f"{self.window.budget} tokens, {how}, up to {self.rows} a step"
        elif self.sequences > 1 or self.pool > self.context:
            lines["pool"] = f"{self.pool} tokens for up to {self.sequences} requests at once"
        if self.program.fixed_states:
            size = show_size(sum(state.slot_bytes for state in self.program.fixed_states))
            lines["recurrent state"] = f"up to {self.slots} slots of {size}, counted with the KV"
        if self.gpu:
            lines["GPU memory"] = str(self.gpu)
        if self.program.experts_ops:
            lines["experts"] = f"streamed, {self.cached_share:.0%} cached" if self.streams else "resident"
        return lines

    def as_json(self) -> dict[str, Any]:
        budgets = {"host": self.host, "gpu": self.gpu}
        return {
            "context": self.context,
            "rows": self.rows,
            "stream_experts": self.streams,
            "cached_share": self.cached_share,
            **{name: budget and asdict(budget) | {"total": budget.total} for name, budget in budgets.items()},
        }


def show_size(size: int) -> str:
    unit, scale = next((u, s) for u, s in (("GiB", 1 << 30), ("MiB", MIB), ("KiB", 1024)) if size >= s or s == 1024)
    return f"{size / scale:.1f} {unit}"


def _as_option(size: int) -> str:
    """A size that can be typed back, rounded up."""
    return f"{-(-size // MIB)}M" if size > 16 * MIB else f"{-(-size // 1024)}K"


class _Memory:
    """One device's share of a program against its limit."""

    def __init__(self, program: Program, place: Place, limit: int, request: PlanRequest, runtime: int = 0) -> None:
        self.needs = Footprint(program, place)
        self.limit, self.runtime, self.outputs = limit, runtime, request.outputs
        self.streams = False
        self.state_slots = fewest_slots(request.sequences)
        self.slots = [(self.needs.slot_bytes(op), op.gate.experts) for op in self.needs.experts_ops]
        self.cached: list[tuple[int, int]] = []  # slot size and count for each layer that this memory caches
        self.asked_cache = request.expert_cache if place == Place.CPU else request.gpu_expert_cache

    def stream(self) -> None:
        self.streams = True
        self.cached += self.slots

    @property
    def full_cache(self) -> int:
        return sum(size * count for size, count in self.cached)

    @property
    def least_cache(self) -> int:
        return max((size for size, _ in self.cached), default=0)

    def budget(self, context: int, rows: int) -> Budget:
        """With the cache that was asked for, or else the smallest."""
        return Budget(
            limit=self.limit,
            weights=self.needs.other_weight_bytes + (0 if self.streams else self.needs.expert_bytes),
            expert_cache=min(self.asked_cache or self.least_cache, self.full_cache),
            state=self.needs.state_bytes(context) + self.state_slots * self.needs.fixed_bytes,
            work=self.needs.work_bytes(rows, min(self.outputs, rows), self.streams),
            runtime=self.runtime,
        )

    def longest_context(self, rows: int) -> int | None:
        """The window that fits, leaving most of the room to a cache of open size. None if no state is held here."""
        if not self.needs.page_bytes:
            return None
        spare = self.budget(0, rows).spare
        return (spare // 4 if self.cached and not self.asked_cache else spare) // self.needs.page_bytes * PAGE_POSITIONS

    def filled_budget(self, context: int, rows: int) -> Budget:
        budget = self.budget(context, rows)
        if self.asked_cache:
            return budget
        return replace(budget, expert_cache=min(budget.expert_cache + max(budget.spare, 0), self.full_cache))


class _Planner:
    def __init__(self, program: Program, request: PlanRequest, gpu: devices.Gpu | None, host_limit: int) -> None:
        self.program, self.request, self.gpu_device = program, request, gpu
        self.trained_context = program.context_length or SHORTEST_DEFAULT_CONTEXT
        self.trained_context = min(self.trained_context, request.pool or self.trained_context)
        # The interpreter, the libraries and a tokenizer, which grows with the vocabulary; a GPU's driver.
        runtime = 96 * MIB + 1024 * program.n_logits + (512 * MIB if gpu else 0)
        runtime += 64 * MIB if program.vocabulary else 0  # MPI
        self.host = _Memory(program, Place.CPU, host_limit, request, runtime)
        self.memories = [self.host]
        self.gpu = None
        if gpu:
            reserve = max(256 * MIB, gpu.total_bytes // 25)
            self.gpu = _Memory(program, Place.GPU, max(gpu.free_bytes - reserve, 0), request)
            self.memories.append(self.gpu)
            self._choose_streaming(self.gpu, forced=bool(request.gpu_expert_cache or request.expert_cache))
            if self.gpu.streams:
                self.host.cached += [(host_slot_bytes(op), op.gate.experts) for op in self.gpu.needs.experts_ops]
        # One host cache serves both devices, so where the GPU needs it the CPU's experts use it too.
        self._choose_streaming(self.host, forced=bool(request.expert_cache or self.host.cached))

    @property
    def least_context(self) -> int:
        return self.request.pool or self.request.context or min(self.trained_context, SHORTEST_DEFAULT_CONTEXT)

    def fits(self, memory: _Memory) -> bool:
        return memory.budget(self.least_context, self.request.rows or FEWEST_DEFAULT_ROWS).spare >= 0

    def _choose_streaming(self, memory: _Memory, forced: bool) -> None:
        choice = self.request.stream_experts
        if memory.slots and (choice == "on" or (choice == "auto" and (forced or not self.fits(memory)))):
            memory.stream()

    def _rows(self) -> int:
        """Halved until a step's buffers take little from the window and the cache."""
        if self.request.rows:
            return self.request.rows
        rows = STREAMED_ROWS if self.host.cached else RESIDENT_ROWS
        for memory in self.memories:
            while rows > FEWEST_DEFAULT_ROWS:
                budget = memory.budget(self.least_context, rows)
                if budget.spare >= (7 * budget.work if memory.cached and not memory.asked_cache else 0):
                    break
                rows //= 2
        return rows

    def _add_checkpoints(self, rows: int) -> int:
        """The slots of fixed-size state, as far as spare ones take a quarter of the memory or an eighth of a cache."""
        slots = most_slots(self.request.sequences)
        for memory in self.memories:
            if memory.needs.fixed_bytes:
                share = 8 if memory.cached and not memory.asked_cache else 4
                spare = max(memory.budget(self.least_context, rows).spare, 0)
                slots = min(slots, memory.state_slots + spare // share // memory.needs.fixed_bytes)
        for memory in self.memories:
            memory.state_slots = slots
        return slots

    def _context(self, rows: int) -> int:
        if self.request.context:
            return self.request.context
        context = self.trained_context
        for memory in self.memories:
            longest = memory.longest_context(rows)
            if longest is None:
                continue
            if memory.budget(context, rows).spare < memory.full_cache and not memory.asked_cache and memory.cached:
                longest = min(longest, STREAMED_CONTEXT)
            # A model beyond memory still runs from the page cache, unless the limit is the user's own.
            is_soft = memory is self.host and not self.request.memory and longest < PAGE_POSITIONS
            context = min(context, self.least_context if is_soft else max(longest, PAGE_POSITIONS))
        return context

    def _pool(self, context: int, rows: int) -> int:
        """A window for each sequence, as far as that takes half the spare memory, or an eighth of an expert cache."""
        if self.request.pool:
            return self.request.pool
        extra = (self.request.sequences - 1) * context
        for memory in self.memories:
            if memory.needs.page_bytes:
                share = 8 if memory.cached and not memory.asked_cache else 2
                pages = max(memory.budget(context, rows).spare, 0) // share // memory.needs.page_bytes
                extra = min(extra, pages * PAGE_POSITIONS)
        return context + extra

    def _check(self, host: Budget, gpu: Budget | None, context: int, notices: list[str]) -> None:
        for memory, option in zip(self.memories, ("--expert-cache", "--gpu-expert-cache"), strict=False):
            if memory.asked_cache and memory.asked_cache < memory.least_cache:
                raise UsageError(f"{option} is too small: the minimum is {_as_option(memory.least_cache)}, one expert")
        if gpu and gpu.spare < 0:
            raise NoriaError(f"the GPU would need {gpu}; lower -ngl or -c, or use --cpu-moe or --device cpu")
        if host.spare < 0 and self.request.memory:
            raise NoriaError(f"--memory is too small: a window of {context} needs {_as_option(host.total)} at least")
        if host.spare < 0:
            notices.append(f"the model may need more memory than is free, and run slowly or be killed: {host}")

    def _without_unused_guesses(self) -> Program:
        streamed = {memory.needs.place for memory in self.memories if memory.streams}
        ops = list(self.program.ops)
        experts = [(index, op) for index, op in enumerate(ops) if isinstance(op, Experts)]
        dropped = set()
        for (index, op), (_, following) in pairwise(experts):
            if op.lookahead and not {op.place, following.place} <= streamed:
                ops[index] = replace(op, lookahead=None)
                dropped.add(next(at for at in reversed(range(index)) if ops[at].output is op.lookahead))
        return replace(self.program, ops=[op for index, op in enumerate(ops) if index not in dropped])

    def finish(self, notices: list[str]) -> MemoryPlan:
        rows = self._rows()
        slots = self._add_checkpoints(rows)
        context = self._context(rows)
        rows = min(rows, context)
        pool = self._pool(context, rows)
        budgets = [memory.filled_budget(pool, rows) for memory in self.memories]
        host, gpu = budgets[0], budgets[1] if self.gpu else None
        self._check(host, gpu, context, notices)
        shares = [b.expert_cache / m.full_cache for m, b in zip(self.memories, budgets, strict=True) if m.cached]
        return MemoryPlan(
            program=self._without_unused_guesses(),
            context=context,
            rows=rows,
            outputs=min(self.request.outputs, rows),
            sequences=self.request.sequences,
            pool=pool,
            slots=slots,
            host=host,
            gpu=gpu,
            gpu_device=self.gpu_device,
            cached_share=max(shares, default=None),
            notices=notices,
        )


def _host_limit(request: PlanRequest) -> int:
    if request.memory:
        return request.memory
    available = machine.available_memory(request.local_ranks)
    return available - min(available // 16, 2048 * MIB)  # the rest of the system needs some page cache too


def plan_memory(program: Program, request: PlanRequest, gpu: devices.Gpu | None = None) -> MemoryPlan:
    """Plan for an unplaced program that was built with `lookahead`. Loads nothing."""
    caches = (request.expert_cache, request.gpu_expert_cache)
    if request.stream_experts == "off" and any(caches):
        raise UsageError("an expert cache cannot be given with --stream-experts off")
    if 0 in (*caches, request.memory):
        raise UsageError("--memory and the expert caches cannot be 0")
    if request.pool and request.pool < (request.context or 0) and not request.budget:
        raise UsageError(f"--pool must hold one window at least, and {request.pool} is less than {request.context}")
    notices = []
    if not program.experts_ops and (request.stream_experts == "on" or any(caches)):
        notices.append("the model has no experts to stream")
    limit = _host_limit(request)
    if not gpu or request.gpu_layers == 0:
        return _Planner(program, request, None, limit).finish(notices)

    automatic = request.gpu_layers is None
    for layers in range(program.n_layers, 0, -1) if automatic else [request.gpu_layers]:
        planner = _Planner(devices.place(program, layers, request.cpu_moe), request, gpu, limit)
        if not automatic or (planner.gpu and planner.fits(planner.gpu)):
            if automatic and layers != program.n_layers:
                notices.append(f"{layers} of {program.n_layers} layers fit on {gpu}; the rest run on the CPU")
            return planner.finish(notices)
    if request.gpu_expert_cache:
        raise NoriaError(f"--gpu-expert-cache does not fit in the {show_size(gpu.free_bytes)} that {gpu} has free")
    notices.append(f"no layer fits in the {show_size(gpu.free_bytes)} that {gpu} has free; using the CPU")
    return _Planner(program, request, None, limit).finish(notices)
