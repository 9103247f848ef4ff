#!/usr/bin/env python3
"""Time the `noria` command as a whole process, with a warm page cache.

    scripts/startup_bench.py start  -m FILE [--peer 'llama-cli -no-cnv']   --help, the first token, peak memory
    scripts/startup_bench.py whole  -m FILE --peer 'llama-cli -c 512'      200 tokens in and 100 out, without a template
    scripts/startup_bench.py decode -m FILE                                `noria -p` against `noria bench`
    scripts/startup_bench.py resume -m FILE                                a long prompt, computed and restored

Commands alternate, and each figure is a median. The peer gets `-m FILE -t N -n N -p TEXT`; for `start`, TEXT is the
prompt as the chat template renders it. Other options, such as `--repack on`, are passed on to every command.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

QUESTION = "What is the capital of France?"
STORY = "Write a long story about a lighthouse keeper."
NORIA = [sys.executable, "-m", "noria"]


class Run(NamedTuple):
    first_byte: float  # seconds
    whole: float
    peak_bytes: int
    output: bytes


def run(command: list[str]) -> Run:
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process:
            assert process.stdout is not None
            output, first_byte = process.stdout.read(1), time.perf_counter() - start
            output += process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{shlex.join(command)[:200]} failed:\n{errors.read().decode(errors='replace')[-2000:]}")
    return Run(first_byte, time.perf_counter() - start, usage.ru_maxrss * 1024, output)


def alternate(commands: dict[str, list[str]], rounds: int) -> dict[str, list[Run]]:
    """The first round only warms the caches."""
    runs = [{name: run(command) for name, command in commands.items()} for _ in range(rounds + 1)]
    return {name: [each[name] for each in runs[1:]] for name in commands}


def stats(result: Run) -> Any:
    return json.loads(result.output)["stats"]


def rendered_question(model: str) -> str:
    from noria.files.gguf_reader import ModelFile
    from noria.text.template import ChatTemplate
    from noria.text.tokenizer import Tokenizer

    metadata = ModelFile.open(model).metadata
    template = ChatTemplate(metadata["tokenizer.chat_template"], Tokenizer.from_metadata(metadata))
    return template.render([{"role": "user", "content": QUESTION}])


def start(model: list[str], options: argparse.Namespace) -> None:
    commands = {"noria --help": [*NORIA, "--help"], "noria -p": [*NORIA, *model, "-n", "1", "-p", QUESTION]}
    for peer in options.peer:
        commands[peer] = [*shlex.split(peer), *model, "-n", "1", "-p", rendered_question(options.model)]
    print(f"the file has {Path(options.model).stat().st_size / 1e6:.0f} MB")
    for name, runs in alternate(commands, options.rounds).items():
        first, end, peak = map(statistics.median, zip(*(each[:3] for each in runs), strict=True))
        print(f"{name}: first byte {first:.3f} s, exit {end:.3f} s, peak memory {peak / 1e6:.0f} MB")


def words(count: int) -> str:
    return " ".join(random.Random(0).choices(STORY.lower().split()[:5], k=count))  # a token each


def whole(model: list[str], options: argparse.Namespace) -> None:
    job = [*model, "-p", words(200), "-n", str(options.tokens or 100), "--ignore-eos", "-s", "1"]
    commands = {"noria": [*NORIA, "--raw", *job]} | {peer: [*shlex.split(peer), *job] for peer in options.peer}
    runs = alternate(commands, options.rounds)
    for name, theirs in runs.items():
        ratios = sorted(their.whole / our.whole for their, our in zip(theirs, runs["noria"], strict=True))
        seconds = statistics.median(each.whole for each in theirs)
        print(
            f"{name}: {seconds:.2f} s, {statistics.median(ratios):.2f} times ours ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def decode(model: list[str], options: argparse.Namespace) -> None:
    count = ["-n", str(options.tokens or 128)]
    reply = [*NORIA, *model, *count, "-p", STORY, "--ignore-eos", "--json"]
    depth = stats(run([*reply, "-n", "1"]))["prompt_tokens"]
    bench = [*NORIA, "bench", *model, *count, "-p", "0", "-d", str(depth), "-r", "1", "--json"]
    runs = alternate({"reply": reply, "bench": bench}, options.rounds)
    replies = [stats(each)["decode_tps"] for each in runs["reply"]]
    benches = [json.loads(each.output)[0]["avg_ts"] for each in runs["bench"]]
    ratios = sorted(ours / bare for ours, bare in zip(replies, benches, strict=True))
    print(f"noria -p {statistics.median(replies):.1f} t/s, noria bench {statistics.median(benches):.1f} t/s")
    print(f"ratio {statistics.median(ratios):.3f} (from {ratios[0]:.3f} to {ratios[-1]:.3f})")


def resume(model: list[str], options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *NORIA,
            *model,
            "-p",
            words(options.tokens or 4000),
            "-n",
            "8",
            "-s",
            "1",
            "--json",
            "--logprobs",
            "0",
        ]
        command += ["--prompt-cache", f"{folder}/prompt.state"]
        cold, *warm = (run(command) for _ in range(options.rounds + 1))
    if any(json.loads(each.output)["logprobs"] != json.loads(cold.output)["logprobs"] for each in warm):
        sys.exit("a resumed run gave another reply")
    computed = stats(cold)["prefill_seconds"]
    resumed = statistics.median(stats(each)["restore_seconds"] + stats(each)["prefill_seconds"] for each in warm)
    print(f"{stats(cold)['prompt_tokens']} tokens: computed in {computed:.2f} s, resumed in {resumed:.3f} s")
    print(f"ratio {computed / resumed:.1f}; the same reply")


def main() -> None:
    tests = {"start": start, "whole": whole, "decode": decode, "resume": resume}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=tests)
    parser.add_argument("-m", "--model", required=True, help="a GGUF file")
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-n", "--tokens", type=int, help="to decode (default: 128) or to resume (default: 4000)")
    parser.add_argument("--peer", action="append", default=[], help="a llama-cli-like command; repeatable")
    parser.add_argument("--rounds", type=int, default=7)
    options, passed_on = parser.parse_known_args()
    tests[options.test](["-m", options.model, "-t", str(options.threads), *passed_on], options)


if __name__ == "__main__":
    main()
