#!/usr/bin/env python3
"""Measure `--context` on Python's standard library.

    scripts/context_bench.py index    -m FILE [--tokens N]   time and memory to index it, and for a later question
    scripts/context_bench.py retrieve -m FILE                how often the passages hold the answer
    scripts/context_bench.py answer   -m FILE                how often the model then states a planted fact

Each trial plants one fact among look-alikes that differ in one detail. The facts, their rewordings and the questions
about code are generated here. Other options are passed on to `noria`.
"""

import argparse
import ast
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from startup_bench import NORIA, run

from noria.commands.console import Console
from noria.files.gguf_reader import ModelFile
from noria.retrieval.briefing import Briefing, from_files
from noria.retrieval.library import Library
from noria.text.tokenizer import Tokenizer

# A fact, a question in its own words, and one in others.
FORMS = [
    (
        "The access code of the {thing} vault in {city} is {value}.",
        "What is the access code of the {thing} vault in {city}?",
        "Which number unlocks the {thing} safe located in {city}?",
    ),
    (
        "In {city}, the {thing} ferry carried {value} passengers last year.",
        "How many passengers did the {thing} ferry in {city} carry last year?",
        "How many people travelled on {city}'s {thing} boat over the past twelve months?",
    ),
    (
        "The {city} branch bought its {thing} printer for {value} dollars.",
        "For how many dollars did the {city} branch buy its {thing} printer?",
        "What was the price of the {thing} printing machine at the office in {city}?",
    ),
    (
        "Repairs to the {thing} bridge near {city} took {value} hours.",
        "How many hours did repairs to the {thing} bridge near {city} take?",
        "How long was spent fixing the {thing} crossing close to {city}?",
    ),
]
THINGS = ["red", "old", "main", "north", "small", "silver", "public", "second", "green", "central", "new", "round"]
CITIES = ["Lisbon", "Oslo", "Quito", "Hanoi", "Perth", "Turin", "Dakar", "Osaka", "Leeds", "Tunis", "Cusco", "Riga"]
SAME_THING, SAME_CITY = 4, 4  # look-alikes, beside one for each other kind of fact about both


class Trial(NamedTuple):
    fact: str
    value: str
    question: str
    reworded: str


def write_corpus(folder: Path, tokenizer: Tokenizer, wanted: int) -> tuple[list[Path], int]:
    """Copies of the library's modules, again and again if they are too few, with about that many tokens."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
    sources = [path for path in sorted(root.rglob("*.py")) if left_out.isdisjoint(path.relative_to(root).parts)]
    random.Random(0).shuffle(sources)
    counts: dict[Path, int] = {}
    paths: list[Path] = []
    total = 0
    while total < wanted:
        copy, at = divmod(len(paths), len(sources))
        text = (source := sources[at]).read_text(errors="replace")
        if source not in counts:
            counts[source] = len(tokenizer.encode(text))
        (path := folder / str(copy) / source.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        paths.append(path)
        total += counts[source]
    return paths, total


def planted(paths: list[Path], seeds: range) -> Iterator[Trial]:
    """While a trial is in use, its sentences are comments at random lines of the corpus."""
    sizes = [path.stat().st_size for path in paths]
    for seed in seeds:
        rng = random.Random(seed)
        form, *other_forms = rng.sample(FORMS, len(FORMS))
        (thing, *things), (city, *cities) = rng.sample(THINGS, 1 + SAME_CITY), rng.sample(CITIES, 1 + SAME_THING)
        cases = [(form, thing, city), *((other, thing, city) for other in other_forms)]
        cases += [(form, other, city) for other in things] + [(form, thing, other) for other in cities]
        values = rng.sample(range(10_000, 100_000), len(cases))
        facts = [f[0].format(thing=t, city=c, value=value) for (f, t, c), value in zip(cases, values, strict=True)]
        originals: dict[Path, str] = {}
        for fact, path in zip(facts, rng.choices(paths, sizes, k=len(facts)), strict=True):
            lines = (text := path.read_text()).splitlines(keepends=True)
            originals.setdefault(path, text)
            lines.insert(rng.randrange(len(lines)), f"# {fact}\n")
            path.write_text("".join(lines))
        yield Trial(facts[0], str(values[0]), *(text.format(thing=thing, city=city) for text in form[1:]))
        for path, text in originals.items():
            path.write_text(text)


def index(folder: Path, paths: list[Path], _: Tokenizer, options: argparse.Namespace, noria: list[str]) -> None:
    def ask(question: str, *more: str) -> tuple[float, float]:
        done = run([*noria, "-p", question, "-n", "0", *more])
        return done.whole, done.peak_bytes / 1e6

    context = ("--context", str(folder))
    bare_seconds, bare_peak = min(ask("Hello") for _ in range(3))
    cases = {"first question": "What does urlparse do?", "later question": "How are temporary files removed?"}
    cases |= {"another": "What does the function copytree do?", "after one file changed": "What is a Fraction?"}
    for label, question in cases.items():
        if label.startswith("after"):
            paths[0].write_text(paths[0].read_text() + "# changed\n")
        seconds, peak = ask(question, *context)
        print(f"{label}: {seconds - bare_seconds:.2f} s and {peak - bare_peak:.0f} MB more than without --context")


def documented_functions(paths: list[Path]) -> list[tuple[Path, ast.FunctionDef]]:
    """Those at the top of a module whose name no other function has."""
    trees = {path: ast.parse(path.read_text()) for path in paths}
    names = Counter(
        node.name for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)
    )
    functions = (
        (path, node) for path, tree in trees.items() for node in tree.body if isinstance(node, ast.FunctionDef)
    )
    return [(path, node) for path, node in functions if names[node.name] == 1 and ast.get_docstring(node)]


def retrieve(folder: Path, paths: list[Path], tokenizer: Tokenizer, options: argparse.Namespace, _: list[str]) -> None:
    library, found, count = Library([str(folder)], Console(quiet=True)), Counter[str](), options.trials or 200

    def brief(question: str) -> Briefing:
        return from_files(library, {question: 1}, tokenizer, options.room, options.room)

    for path, node in random.Random(0).sample(documented_functions(paths), count):
        passages = [p for p in brief(f"What does the function {node.name} do?").passages if p.name == str(path)]
        spans = [range(passage.first_line, passage.last_line + 1) for passage in passages]
        found["a function's first line"] += any(node.lineno in span for span in spans)
        found["all of that function"] += any(node.lineno in span and node.end_lineno in span for span in spans)
    for trial in planted(paths, range(options.first_seed, options.first_seed + count)):
        found["a planted fact"] += trial.fact in (briefing := brief(trial.question)).text
        found["as the line that is repeated"] += trial.fact == briefing.closest
        found["the same, reworded"] += trial.fact in brief(trial.reworded).text
    for label, hits in found.items():
        print(f"{label}: {hits} of {count} in {options.room} tokens")


def answer(folder: Path, paths: list[Path], _: Tokenizer, options: argparse.Namespace, noria: list[str]) -> None:
    right, count = 0, options.trials or 30
    for trial in planted(paths, range(options.first_seed, options.first_seed + count)):
        question, start = trial.reworded if options.reworded else trial.question, time.perf_counter()
        command = [*noria, "--context", str(folder), "-p", question, "-n", "48", "--temp", "0", "--json", "-q"]
        result = json.loads(subprocess.check_output(command))
        right += (is_right := trial.value in result["text"].replace(",", ""))
        seconds, tokens = time.perf_counter() - start, result["stats"]["prompt_tokens"]
        print(f"{is_right!s:5} {tokens} tokens, {seconds:.0f} s: {trial.fact} | {result['text']!r}", flush=True)
    print(f"{right} of {count} stated")


def main() -> None:
    tests: dict[str, Callable[..., None]] = {test.__name__: test for test in (index, retrieve, answer)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("test", choices=tests)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--tokens", type=int, default=2_000_000, help="of the corpus (default: 2000000)")
    parser.add_argument("--room", type=int, default=1024, help="tokens of passages, for `retrieve` (default: 1024)")
    parser.add_argument("--trials", type=int, help="default: 200 to retrieve, 30 to answer")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--reworded", action="store_true", help="for `answer`")
    options, others = parser.parse_known_args()
    tokenizer = Tokenizer.from_metadata(ModelFile.open(Path(options.model)).metadata)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NORIA_CACHE"] = f"{scratch}/cache"
        paths, total = write_corpus(folder := Path(scratch, "corpus"), tokenizer, options.tokens)
        print(f"{len(paths)} files, {total} tokens", file=sys.stderr)
        tests[options.test](folder, paths, tokenizer, options, [*NORIA, "-m", options.model, *others])


if __name__ == "__main__":
    main()
