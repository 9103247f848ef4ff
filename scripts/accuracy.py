#!/usr/bin/env python3
"""Compare Noria's token ids and perplexity with transformers' and llama.cpp's, on real weights.

F32, F16, BF16 and Q8_0 files are held to transformers in float32 on the original checkpoint. Any other file is held to
llama.cpp on that same file. Needs torch, transformers and llama-cpp-python. Exits with 1 if a limit is passed.
The references' figures are kept in Noria's cache, so a second run measures only Noria.
"""

import argparse
import functools
import importlib.metadata
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from gguf import LlamaFileType
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from noria.engine import scoring
from noria.files.cache import atomic_write, cache_folder
from noria.files.fingerprint import fingerprint
from noria.files.gguf_reader import ModelFile

Model = Callable[[list[int]], NDArray[np.float32]]  # a window's tokens to each one's logits

TRANSFORMERS_LIMITS = {"F32": 0.002, "F16": 0.002, "BF16": 0.002, "Q8_0": 0.01}  # either way
LLAMA_CPP_LIMIT = 0.01  # worse only


def noria(command: str, model: Path, text: str, *options: str) -> Any:
    with tempfile.NamedTemporaryFile() as file:
        file.write(text.encode())
        file.flush()
        arguments = [
            sys.executable,
            "-m",
            "noria",
            command,
            "-m",
            str(model),
            "-f",
            file.name,
            "--json",
            "-q",
            *options,
        ]
        return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, check=True).stdout)


def transformers_model(checkpoint: str, threads: int) -> Model:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).requires_grad_(False)
    return lambda window: np.asarray(model(torch.tensor([window])).logits[0])


def llama_cpp_model(path: Path, context: int, threads: int) -> Model:
    from llama_cpp import Llama

    model: Any = Llama(
        str(path), n_ctx=context, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False
    )

    def logits(window: list[int]) -> NDArray[np.float32]:
        model.reset()
        model.eval(window)
        return np.asarray(model.scores[: len(window)])

    return logits


def perplexity(model: Model, windows: list[list[int]]) -> float:
    losses = []
    for window in windows:
        for logits, following in zip(model(window), window[1:], strict=False):
            shifted = logits.astype(np.float64) - logits.max()
            losses.append(math.log(np.exp(shifted).sum()) - shifted[following])
    return math.exp(np.mean(losses))


class Reference(NamedTuple):
    package: str
    weights: str  # their fingerprint
    tokenize: Callable[[str], list[int]]
    load: Callable[[], Model]

    def perplexity(self, windows: list[list[int]]) -> float:
        """It takes far longer than Noria's, and changes only with the package, the weights and the text."""
        key = json.dumps([self.package, importlib.metadata.version(self.package), self.weights, windows])
        record = cache_folder("accuracy", xxh3_128_hexdigest(key.encode()))
        if not record.exists():
            value = perplexity(self.load(), windows)
            with atomic_write(record) as partial:
                partial.write_text(repr(value))
        return float(record.read_text())


def llama_cpp_reference(path: Path, context: int, threads: int) -> Reference:
    from llama_cpp import Llama

    vocabulary = Llama(str(path), vocab_only=True, verbose=False)
    return Reference(
        "llama-cpp-python",
        fingerprint(path),
        lambda text: list(vocabulary.tokenize(text.encode(), special=True)),
        functools.partial(llama_cpp_model, path, context, threads),
    )


def checkpoint_fingerprint(checkpoint: str) -> str:
    from transformers.utils.hub import cached_file

    folder = Path(str(cached_file(checkpoint, "config.json"))).parent
    return " ".join(fingerprint(path) for path in [folder / "config.json", *sorted(folder.glob("*.safetensors"))])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="the Hugging Face repository or folder that the files were made from")
    parser.add_argument("files", type=Path, nargs="+", metavar="GGUF")
    parser.add_argument("-f", "--file", type=Path, help="UTF-8 text (default: Python's language reference, from pydoc)")
    parser.add_argument("-c", "--context", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=8, help="how many windows to score")
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    return parser.parse_args()


def main() -> None:
    # AutoTokenizer may build a tokenizer of its own: for SmolLM2 it drops tokenizer.json's splitting of digits.
    from transformers import PreTrainedTokenizerFast

    options = parse_arguments()
    text = options.file.read_bytes().decode() if options.file else "".join(topics[name] for name in sorted(topics))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(options.checkpoint)
    encoding = tokenizer(text, return_offsets_mapping=True, verbose=False)
    scored_text = text[: encoding.offset_mapping[: options.windows * options.context][-1][1]]
    transformers = Reference(
        "transformers",
        checkpoint_fingerprint(options.checkpoint),
        lambda text: list(tokenizer(text, verbose=False).input_ids),
        functools.partial(transformers_model, options.checkpoint, options.threads),
    )

    print("| File | Token ids | Scored | Noria | Reference | Difference | Within limit |\n" + "|---" * 7 + "|")
    passed = True
    for path in options.files:
        file_type = LlamaFileType(ModelFile.open(path).metadata.require("general.file_type", int))
        limit = TRANSFORMERS_LIMITS.get(file_type.name.partition("_")[2])
        reference = transformers if limit else llama_cpp_reference(path, options.context, options.threads)
        bos = next(iter(reference.tokenize("")), None)
        windows = list(scoring.windows(reference.tokenize(scored_text), options.context, bos))
        ours = noria("perplexity", path, scored_text, "-c", str(options.context), "-t", str(options.threads))
        if ours["tokens"] != (n_scored := sum(len(window) - 1 for window in windows)):
            sys.exit(f"{path}: Noria scored {ours['tokens']} tokens, and the reference {n_scored}")
        ids = noria("tokenize", path, text)["ids"]
        same_ids, theirs = ids == reference.tokenize(text), reference.perplexity(windows)
        difference = ours["perplexity"] / theirs - 1
        within = abs(difference) <= limit if limit else difference <= LLAMA_CPP_LIMIT
        passed &= same_ids and within
        print(
            f"| {path.stem} | {len(ids):,}, {'same' if same_ids else 'DIFFERENT'} | {n_scored:,} "
            f"| {ours['perplexity']:.4f} | {reference.package} {theirs:.4f} | {difference:+.3%} "
            f"| {'yes' if within else 'NO'} |",
            flush=True,
        )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
