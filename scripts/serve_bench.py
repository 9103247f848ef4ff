#!/usr/bin/env python3
"""Measure `noria serve` from a client's side, over loopback.

    scripts/serve_bench.py parallel -m FILE --peer 'llama-batched-bench -rtr 1'   16 requests, one, and the peer
    scripts/serve_bench.py single   -m FILE                                       one request against `noria -p`
    scripts/serve_bench.py prefix   -m FILE                                       the first token after a known prefix
    scripts/serve_bench.py soak     -m FILE --pool 1024 -c 512                    mixed requests that come and go

Runs alternate, and each ratio is the median of the pairs'. Other options are passed on to `noria`.
"""

import argparse
import asyncio
import json
import os
import random
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from race import median_interval

from noria.engine.generation import Generation, Request
from noria.engine.loading import Engine, draw_up
from noria.engine.plan import PlanRequest
from noria.engine.runtime import Settings
from noria.engine.sampling import SamplingOptions
from noria.files.gguf_reader import ModelFile
from noria.text.tokenizer import Tokenizer

NORIA = [sys.executable, "-m", "noria"]
STORY = "Once upon a time, a lighthouse keeper"
SAME_STEP_SECONDS = 0.002
Json = dict[str, Any]


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self.port, self.pid = port, pid

    async def stream(self, body: Json, patience: int | None = None) -> list[tuple[float, bytes]]:
        """Each event with its time since the request. With `patience`, the client leaves after that many."""
        data, start, events = (
            json.dumps(body | {"stream": True}).encode(),
            time.perf_counter(),
            list[tuple[float, bytes]](),
        )
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
        if b" 200 " not in await reader.readline():
            sys.exit((await reader.read()).decode())
        while len(events) != patience and (line := await reader.readline()):
            if line.startswith(b"data: {"):
                events.append((time.perf_counter() - start, line[6:]))
        writer.close()
        return events

    def decode_rate(self, bodies: list[Json]) -> float:
        """All tokens a second, from when the last request has its first one."""

        async def together() -> list[list[tuple[float, bytes]]]:
            return await asyncio.gather(*(self.stream(body | {"ignore_eos": True}) for body in bodies))

        times = [[at for at, _ in events] for events in asyncio.run(together())]
        start = max(each[0] for each in times)
        later = [at for each in times for at in each if at > start + SAME_STEP_SECONDS]
        return len(later) / (max(later) - start)

    def health(self) -> Any:
        with urlopen(f"http://127.0.0.1:{self.port}/health") as response:
            return json.load(response)

    def resident_megabytes(self) -> float:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def served(arguments: list[str]) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen([*NORIA, "serve", "--port", "0", *arguments], stderr=log)
        try:
            while not (address := re.search(r":(\d+)/v1", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(text)
                time.sleep(0.05)
            yield Server(int(address[1]), process.pid)
        finally:
            process.terminate()
            process.wait()


def alternate(rounds: int, runs: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {name: [] for name in runs}
    for index in range(rounds):
        for name in list(runs)[:: -1 if index % 2 else 1]:
            results[name].append(runs[name]())
    for name, values in results.items():
        print(f"{name}: {statistics.median(values):.4g}, of", *(f"{value:.4g}" for value in values))
    return results


def compare(results: dict[str, list[float]], above: str, below: str) -> None:
    ratios = [a / b for a, b in zip(results[above], results[below], strict=True)]
    low, high, confidence = median_interval(ratios)
    print(f"{above} over {below}: {statistics.median(ratios):.3f} ({low:.3f} to {high:.3f}, {confidence:.0%})")


def random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 20_000), k=length)


def parallel(server: Server, options: argparse.Namespace, _: list[str]) -> None:
    def ours(count: int) -> float:
        body = {"max_tokens": options.n + 1, "logprobs": 0}  # so that every token is an event
        return server.decode_rate([body | {"prompt": random_prompt(options.p)} for _ in range(count)])

    def theirs(peer: str) -> float:
        flags = {"-m": options.model, "-t": options.threads, "-c": options.requests * (options.p + options.n)}
        flags |= {"-npp": options.p, "-ntg": options.n, "-npl": options.requests}
        command = [*shlex.split(peer), *(str(item) for pair in flags.items() for item in pair)]
        output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
        return float(re.findall(r"^\| +\d.*", output, re.MULTILINE)[-1].split("|")[8])

    many = f"{options.requests} requests, t/s"
    runs: dict[str, Any] = {"one request, t/s": lambda: ours(1), many: lambda: ours(options.requests)}
    results = alternate(options.rounds, runs | {peer: lambda peer=peer: theirs(peer) for peer in options.peer})
    for other in ("one request, t/s", *options.peer):
        compare(results, many, other)


def single(server: Server, options: argparse.Namespace, arguments: list[str]) -> None:
    def command_line() -> float:
        command = [*NORIA, *arguments, "--raw", "-p", STORY, "-n", str(options.n), "-s", "1", "--ignore-eos", "--json"]
        return float(json.loads(subprocess.check_output([*command, "-q"]))["stats"]["decode_tps"])

    def streamed() -> float:
        events = asyncio.run(server.stream({"prompt": STORY, "max_tokens": options.n, "seed": 1, "ignore_eos": True}))
        return float((options.n - 1) / (events[-1][0] - events[0][0]))

    results = alternate(options.rounds, {"server, t/s": streamed, "command line, t/s": command_line})
    compare(results, "server, t/s", "command line, t/s")


def prefix(server: Server, options: argparse.Namespace, _: list[str]) -> None:
    def first_token(shared: list[int]) -> float:
        return asyncio.run(server.stream({"prompt": shared + random_prompt(options.p), "max_tokens": 1}))[0][0]

    pairs = [(first_token(shared), first_token(shared)) for shared in map(random_prompt, [2000] * options.rounds)]
    print("seconds to the first token:", *(f"{cold:.3f} then {warm:.3f};" for cold, warm in pairs))
    compare({"first": [cold for cold, _ in pairs], "second": [warm for _, warm in pairs]}, "first", "second")


def solo_runs(model: str, threads: int, bodies: list[Json]) -> Iterator[tuple[str, list[float]]]:
    """Each on an empty sequence, with no prefix tree and no drafts."""
    file = ModelFile.open(Path(model))
    engine = Engine(draw_up(file, PlanRequest(context=512), Settings(threads=threads), "cpu", None, print))
    tokenizer, sequence = Tokenizer.from_metadata(file.metadata), engine.new_sequence()
    for body in bodies:
        sequence.roll_back(0)
        sampling = SamplingOptions.resolve(file.metadata, seed=body["seed"], temperature=body["temperature"])
        request = Request(body["prompt"], sampling, body["max_tokens"], logprobs=0)
        engine.scheduler.run(job := Generation(engine, sequence, tokenizer, request, lambda _: None))
        yield job.reply.text, [each.logprob for each in job.probabilities if each.id not in tokenizer.end_tokens]


def soak(server: Server, options: argparse.Namespace, _: list[str]) -> None:
    rng, tokenizer = random.Random(0), Tokenizer.from_metadata(ModelFile.open(Path(options.model)).metadata)
    text = tokenizer.encode(Path(random.__file__).read_text())
    bodies: list[Json] = [
        {"prompt": text[(start := 300 * rng.randrange(8)) : start + rng.randint(1, 250)] + rng.choices(text, k=2)}
        | {"max_tokens": rng.choice([1, 8, 16, 24, 100]), "seed": seed, "temperature": rng.choice([0, 0.8, 1.5])}
        | {"priority": rng.choice([0, 0, 0, 1]), "pld": rng.random() < 0.3, "logprobs": 0}
        for seed in range(500)
    ]
    waiting, finished, memory = list(bodies), [], []

    async def client() -> None:
        while waiting:
            if len(waiting) % 50 == 0:
                memory.append(server.resident_megabytes())
            body, patience = waiting.pop(), rng.randrange(12) if rng.random() < 0.25 else None
            choices = [json.loads(event)["choices"][0] for _, event in await server.stream(body, patience)]
            if choices and choices[-1]["finish_reason"]:
                scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
                finished.append((body, ("".join(choice["text"] for choice in choices), scores)))

    async def crowd() -> None:
        await asyncio.gather(*(client() for _ in range(24)))

    asyncio.run(crowd())
    time.sleep(1)
    health = server.health()
    print("resident MB, every 50 requests:", *(f"{each:.1f}" for each in (*memory, server.resident_megabytes())))
    print(health)
    alone = solo_runs(options.model, options.threads, [body for body, _ in finished])
    equal = sum(seen == expected for (_, seen), expected in zip(finished, alone, strict=True))
    print(f"{len(finished)} of {len(bodies)} finished; {equal} equal their solo runs in text and log-probabilities")
    if equal < len(finished) or health["pages_in_use"]:
        sys.exit(1)


def main() -> None:
    tests = {test.__name__: test for test in (parallel, single, prefix, soak)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("test", choices=tests)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-p", type=int, default=16, help="each request's own prompt tokens (default: 16)")
    parser.add_argument("-n", type=int, default=32, help="tokens to decode (default: 32)")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", action="append", default=[], help="a llama-batched-bench command; repeatable")
    options, others = parser.parse_known_args()
    arguments = ["-m", options.model, "-t", str(options.threads), "--repack", "on", *others]
    with served([*arguments, "-np", str(options.requests)]) as server:
        server.decode_rate([{"prompt": STORY, "max_tokens": 8, "logprobs": 0}])
        tests[options.test](server, options, arguments)


if __name__ == "__main__":
    main()
