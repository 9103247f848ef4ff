#!/usr/bin/env python3
"""Decode real prompts with the experts resident and streamed, in turns, and compare streaming with its limit.

The limit for a token is the slower of its resident time and its missed bytes at the disk's rate.
"""

import argparse
import mmap
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from noria.engine.footprint import host_slot_bytes
from noria.engine.machine import default_threads
from noria.engine.pages import pages_for
from noria.engine.plan import MemoryPlan, PlanRequest, plan_memory
from noria.engine.runtime import Repack, Runtime, Settings, Span, Stats
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from noria.text.template import ChatTemplate
from noria.text.tokenizer import Tokenizer

SECTOR, HUGE_PAGE, DISK_DEPTH, DISK_SECONDS = 4096, 2 << 20, 8, 0.5


@dataclass
class Reply:
    tokens: list[int]
    seconds: float
    stats: Stats  # of the decode alone


def disk_rate(path: Path, size: int) -> float:
    """Bytes a second, for random direct reads of one matrix's size."""
    size -= size % SECTOR
    descriptor, sectors = os.open(path, os.O_RDONLY | os.O_DIRECT), (path.stat().st_size - size) // SECTOR

    stride = size + -size % HUGE_PAGE
    memory = mmap.mmap(-1, DISK_DEPTH * stride, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(bytes(len(memory)))

    def read(thread: int) -> int:
        buffer, offsets, total = memoryview(memory)[thread * stride :][:size], random.Random(), 0
        while time.perf_counter() < start + DISK_SECONDS:
            total += os.preadv(descriptor, [buffer], offsets.randrange(sectors) * SECTOR)
        return total

    with ThreadPoolExecutor(DISK_DEPTH) as pool:
        start = time.perf_counter()
        rate = sum(pool.map(read, range(DISK_DEPTH))) / (time.perf_counter() - start)
    os.close(descriptor)
    return rate


def decode(plan: MemoryPlan, threads: int, prompt: list[int], end_tokens: frozenset[int]) -> Reply:
    pages = range(pages_for(plan.context))
    with Runtime(plan.program, plan.apply(Settings(threads=threads, repack=Repack.ON))) as runtime:
        tokens = list(runtime.step_greedy([Span(prompt, 0, pages)]))
        before, start = runtime.stats(), time.perf_counter()
        while len(prompt) + len(tokens) < plan.context and tokens[-1] not in end_tokens:
            tokens += runtime.step_greedy([Span(tokens[-1:], len(prompt) + len(tokens) - 1, pages)])
        seconds = time.perf_counter() - start
        stats = Stats(**{name: value - getattr(before, name) for name, value in vars(runtime.stats()).items()})
    return Reply(tokens, seconds, stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("prompts", type=Path, nargs="+", help="text files, one message each")
    parser.add_argument("--share", type=float, default=0.5, help="of the experts that the cache holds")
    parser.add_argument("--tokens", type=int, default=256, help="the longest reply")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--no-prefetch", action="store_true")
    options = parser.parse_args()

    file = ModelFile.open(options.model)
    program = build_program(file, lookahead=not options.no_prefetch)
    tokenizer = Tokenizer.from_metadata(file.metadata)
    template = ChatTemplate(file.metadata["tokenizer.chat_template"], tokenizer)
    layers = program.experts_ops
    cache = int(options.share * sum(host_slot_bytes(op) * op.gate.experts for op in layers))
    expert_bytes = statistics.mean(op.expert_bytes for op in layers)

    print("| prompt | tokens | hits | useful prefetches | disk GB/s | resident t/s | streamed t/s | of the limit |")
    print("|---|---|---|---|---|---|---|---|")
    for path in options.prompts:
        prompt = template.encode([{"role": "user", "content": path.read_text(encoding="utf-8")}])
        context = len(prompt) + options.tokens
        requests = [
            PlanRequest(context=context, stream_experts="off"),
            PlanRequest(context=context, expert_cache=cache),
        ]
        plans, rows = [plan_memory(program, request) for request in requests], []
        for _ in range(options.pairs):
            resident, streamed = (decode(plan, options.threads, prompt, tokenizer.end_tokens) for plan in plans)
            if streamed.tokens != resident.tokens:
                raise SystemExit("streaming changed the reply")
            rate, stats, steps = (
                disk_rate(file.paths[-1], int(expert_bytes / 3)),
                streamed.stats,
                len(resident.tokens) - 1,
            )
            limit = max(resident.seconds, stats.expert_misses * expert_bytes / rate)
            hits = stats.expert_hits / (stats.expert_hits + stats.expert_misses)
            useful = stats.prefetches_used / max(stats.prefetched, 1)
            rates = [steps / resident.seconds, steps / streamed.seconds]
            rows.append([steps, hits, useful, rate / 1e9, *rates, limit / streamed.seconds])
        medians = map(statistics.median, zip(*rows, strict=True))
        print("| {} | {:.0f} | {:.1%} | {:.0%} | {:.1f} | {:.1f} | {:.1f} | {:.0%} |".format(path.name, *medians))


if __name__ == "__main__":
    main()
