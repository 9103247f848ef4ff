"""A loaded program: runs steps and holds the pages of state."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from enum import IntEnum
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from noria.engine.binding import call, ffi, lib, text
from noria.engine.native_program import NativeProgram
from noria.engine.program import PAGE_POSITIONS, Op, Program
from noria.engine.window import Window
from noria.errors import Cancelled, NoriaError

NARROW_ROWS: int = lib.NORIA_NARROW_ROWS


class LoadMode(IntEnum):
    MAPPED = lib.NORIA_LOAD_MAPPED
    READ = lib.NORIA_LOAD_READ
    DIRECT = lib.NORIA_LOAD_DIRECT


class Repack(IntEnum):
    AUTO = lib.NORIA_REPACK_AUTO
    ON = lib.NORIA_REPACK_ON
    OFF = lib.NORIA_REPACK_OFF


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The fields of `noria_settings`."""

    threads: int = 1
    cpu_tier: str | None = None  # NORIA_ISA, or else the best one
    max_rows: int = 512
    max_outputs: int = 1
    max_sequences: int = 1
    max_pages: int = 64
    max_slots: int = 64
    load_mode: LoadMode = LoadMode.MAPPED
    repack: Repack = Repack.AUTO
    lock_memory: bool = False
    profile: bool = False
    rolling: bool = False
    gpu_plugin: Path | None = None
    gpu_index: int = 0
    expert_cache_bytes: int = 0
    gpu_expert_cache_bytes: int = 0
    ranks: Any = ffi.NULL  # a `noria_ranks *`
    nccl_library: str | None = None


@dataclass(frozen=True)
class Stats:
    """The fields of `noria_stats`: totals since the load."""

    weight_bytes: int
    expert_hits: int
    expert_misses: int
    bytes_read: int
    bytes_uploaded: int
    prefetched: int
    prefetches_used: int
    stalled_seconds: float
    exchange_seconds: float


class Leg(NamedTuple):
    """The fields of `noria_leg`."""

    n_rows: int
    source: int
    target: int
    settled_before: int
    settled_after: int


class Span(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    position: int  # of the first token
    pages: Sequence[int]  # the sequence's page table, at least as far as the last token
    outputs: int = 1  # how many of the last tokens want logits
    legs: Sequence[Leg] = ()  # without any, fixed state is settled in place, in the slot with the first page's number
    window: Window | None = None  # one that slides; the pages that it has passed are not read


class Logits:
    """A step's logits, in the order of its rows. The next step overwrites them."""

    def __init__(self, pointer: Any, rows: int, width: int) -> None:
        self.pointer, self.rows, self.width = pointer, rows, width

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> Any:
        """One row, as a `const float *` to `width` values."""
        return self.pointer + range(self.rows)[row] * self.width

    def buffer(self) -> memoryview:
        """Every row's float32 bytes, without a copy."""
        return memoryview(ffi.buffer(self.pointer, 4 * self.rows * self.width) if self.rows else b"")


class Control:
    """Cancels and watches a load or a step from another thread."""

    def __init__(self) -> None:
        self.pointer = ffi.new("noria_control *")

    def cancel(self) -> None:
        """Make the running call, and every call until `resume`, raise Cancelled."""
        lib.noria_control_cancel(self.pointer, True)

    def resume(self) -> None:
        lib.noria_control_cancel(self.pointer, False)

    @property
    def cancelled(self) -> bool:
        return bool(lib.noria_control_read(self.pointer).cancel)

    @property
    def progress(self) -> tuple[int, int]:
        """Done and total: bytes during a load, units of work during a step."""
        state = lib.noria_control_read(self.pointer)
        return state.done, state.total


def cpu_tiers() -> list[str]:
    """The tiers that this processor can run, best first."""
    return [text(name) for name in takewhile(bool, map(lib.noria_cpu_tier, count()))]


def default_cpu_tier() -> str:
    return os.environ.get("NORIA_ISA") or cpu_tiers()[0]


class Runtime:
    """Loads a program's weights and runs it. Calls release the GIL; make one at a time."""

    def __init__(self, program: Program, settings: Settings, control: Control | None = None) -> None:
        self.program, self.settings, self.control = program, settings, control or Control()
        self.cpu_tier = settings.cpu_tier or default_cpu_tier()
        self._strings = {
            "cpu_tier": ffi.new("char[]", os.fsencode(self.cpu_tier)),
            "gpu_plugin": ffi.new("char[]", bytes(settings.gpu_plugin)) if settings.gpu_plugin else ffi.NULL,
            "nccl_library": ffi.new("char[]", os.fsencode(settings.nccl_library))
            if settings.nccl_library
            else ffi.NULL,
        }
        native_settings = ffi.new(
            "noria_settings *", vars(settings) | self._strings | {"control": self.control.pointer}
        )
        native_program = NativeProgram(program)
        try:
            opened = call(lib.noria_model_open, native_program.pointer, native_settings)
        except NoriaError:
            if self.control.cancelled:
                raise Cancelled("cancelled") from None
            raise
        self._handle = ffi.gc(opened, lambda model, _outlives=self.control: lib.noria_model_close(model))
        self._n_logits = program.n_logits
        self._logits, self._tokens = ffi.new("const float **"), ffi.new("const int32_t **")

    @property
    def _model(self) -> Any:
        if self._handle is None:
            raise NoriaError("the model is closed")
        return self._handle

    def close(self) -> None:
        if self._handle is not None:
            ffi.release(self._handle)
            self._handle = None

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def step(self, spans: Sequence[Span], passes: int = 0) -> Logits:
        """Run one ragged batch. `passes` limits how often a looped model goes over its layers."""
        n_outputs = self._run(lib.noria_model_step, spans, self._logits, passes)
        return Logits(self._logits[0], n_outputs, self._n_logits)

    def step_greedy(self, spans: Sequence[Span]) -> list[int]:
        """Each output row's token of largest logit, or -1 where there is a NaN. A GPU copies only these."""
        n_outputs = self._run(lib.noria_model_step_greedy, spans, self._tokens)
        return list(self._tokens[0][0:n_outputs]) if n_outputs else []

    def _run(self, function: Any, spans: Sequence[Span], result: Any, passes: int = 0) -> int:
        """Returns the number of rows that want logits."""
        rows: list[tuple[int, int, int, bool, int, int]] = []
        page_lists: list[Sequence[int]] = []
        all_legs: list[Leg] = []
        for tokens, position, pages, outputs, legs, window in spans:
            end = position + len(tokens)
            if end > len(pages) * PAGE_POSITIONS:
                raise NoriaError(f"{len(pages)} pages cannot hold {end} positions")
            if not 0 <= outputs <= len(tokens):
                raise NoriaError(f"{len(tokens)} tokens cannot give {outputs} rows of logits")
            # To the library, each place of a window is a sequence with a table of its own.
            for run in window.runs(position, end) if window else [range(position, end)]:
                sequence, kept, evicted, table = len(page_lists), 0, 0, pages
                if window and (evicted := window.evicted(run.start)):
                    kept, first = window.kept, window.first_page(run.start)
                    table = [*pages[: kept // PAGE_POSITIONS], *pages[first : run.start // PAGE_POSITIONS + 1]]
                elif window:
                    table = pages[: window.budget // PAGE_POSITIONS]
                rows += [
                    (sequence, at - evicted, tokens[at - position], at >= end - outputs, kept, evicted) for at in run
                ]
                page_lists.append(table)
            if self.program.fixed_states:
                all_legs += legs or [Leg(len(tokens), pages[0], pages[0], position, end)]
        stride, tables = max(map(len, page_lists), default=0), []
        for table in page_lists:
            tables += [*table, *[0] * (stride - len(table))]
        native_rows, native_tables = ffi.new("noria_row[]", rows), ffi.new("int32_t[]", tables)
        native_legs = ffi.new("noria_leg[]", all_legs)
        batch = ffi.new(
            "noria_batch *",
            (len(rows), len(page_lists), stride, native_rows, native_tables, len(all_legs), native_legs, passes),
        )
        call(function, self._model, batch, result)
        return sum(span.outputs for span in spans)

    @contextmanager
    def using_idle_time(self) -> Iterator[None]:
        """While the caller waits for something else, repack the weights that later steps would."""
        worker = threading.Thread(target=lib.noria_model_use_idle_time, args=(self._model,))
        worker.start()
        try:
            yield
        finally:
            self.control.cancel()
            worker.join()
            self.control.resume()

    @property
    def page_bytes(self) -> int:
        return int(lib.noria_model_page_bytes(self._model))

    def read_page(self, page: int) -> bytearray:
        data = bytearray(self.page_bytes)
        call(lib.noria_model_read_page, self._model, page, ffi.from_buffer(data))
        return data

    def write_page(self, page: int, data: bytes | bytearray | memoryview) -> None:
        source = ffi.from_buffer(data)
        if len(source) != self.page_bytes:
            raise NoriaError(f"a page has {self.page_bytes} bytes, not {len(source)}")
        call(lib.noria_model_write_page, self._model, page, source)

    @property
    def slot_bytes(self) -> int:
        return int(lib.noria_model_slot_bytes(self._model))

    def read_slot(self, slot: int, settled: int, length: int) -> bytearray:
        """Takes a checkpoint's fields. Whatever else the slot holds reads as zeros."""
        data = bytearray(self.slot_bytes)
        call(lib.noria_model_read_slot, self._model, slot, settled, length, ffi.from_buffer(data))
        return data

    def write_slot(self, slot: int, data: bytes | bytearray | memoryview) -> None:
        source = ffi.from_buffer(data)
        if len(source) != self.slot_bytes:
            raise NoriaError(f"a slot has {self.slot_bytes} bytes, not {len(source)}")
        call(lib.noria_model_write_slot, self._model, slot, source)

    def copy_page(self, source: int, target: int) -> None:
        self.write_page(target, self.read_page(source))

    def follow(self) -> None:
        """On a rank after the first: take part in rank 0's calls until it closes the model."""
        call(lib.noria_model_follow, self._model)

    def stats(self) -> Stats:
        native = lib.noria_model_stats(self._model)
        return Stats(*(getattr(native, field.name) for field in fields(Stats)))

    def profile(self) -> list[tuple[Op, float]]:
        """Each operation with the seconds spent in it so far; empty unless the settings asked for a profile."""
        if not self.settings.profile:
            return []
        seconds = lib.noria_model_profile(self._model)
        return [(op, seconds[index]) for index, op in enumerate(self.program.ops)]

    def notices(self) -> list[str]:
        """The notices not yet taken, oldest first."""
        return [text(notice) for notice in takewhile(bool, (lib.noria_model_notice(self._model) for _ in count()))]
