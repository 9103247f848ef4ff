"""For families whose details are guessed: a converted model that cannot predict plain English was guessed wrong."""

import math
from collections import ChainMap
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import cast

from noria.engine.loading import Engine, draw_up
from noria.engine.machine import default_threads
from noria.engine.plan import PlanRequest
from noria.engine.runtime import Repack, Settings
from noria.engine.scoring import SCORED_ROWS, Scoring, windows
from noria.files.gguf_reader import Metadata, ModelFile
from noria.text.tokenizer import Tokenizer

MOST_PERPLEXITY = 500
CLEARLY_BETTER = 0.8  # of the first guess's perplexity; a smaller gain on one paragraph may be chance
PARAGRAPH = (
    "The town lies on the north bank of the river, about ten miles from the sea. For many years most of the people "
    "who lived there worked on farms or in the mill, which was built in the early part of the last century. When the "
    "mill closed, many families moved to the city to look for work, and the number of children at the local school "
    "fell by half. In recent years, however, the town has begun to grow again. A new road has made it easier to get "
    "to the coast, and the old buildings along the water have been turned into shops and homes. Every summer, "
    "visitors come from all over the country to walk in the hills and to learn about the history of the area."
)


def perplexity(file: ModelFile, tokenizer: Tokenizer) -> float:
    """Of the paragraph. It is infinite where the model's logits are not numbers."""
    tokens = tokenizer.encode(PARAGRAPH)
    request = PlanRequest(context=len(tokens), outputs=SCORED_ROWS)
    settings = Settings(threads=default_threads(), repack=Repack.OFF)
    engine = Engine(draw_up(file, request, settings, "cpu", None, lambda _: None))
    logprobs: list[float] = []
    with engine.runtime:
        sequence, bos = engine.new_sequence(), tokenizer.bos if tokenizer.vocabulary.adds_bos else None
        for part in windows(tokens, max(engine.blueprint.program.context_length, 2), bos):
            engine.scheduler.run(scoring := Scoring(sequence, part))
            logprobs += scoring.logprobs
    loss = -sum(logprobs) / len(logprobs)
    return math.exp(loss) if loss < 700 else math.inf


def _with_flags(file: ModelFile, flags: dict[str, bool]) -> ModelFile:
    metadata = ChainMap(flags, cast(dict[str, bool], file.metadata))
    return ModelFile(file.paths, cast(Metadata, metadata), file.tensors)


def best_choices(path: Path, flags: Sequence[str]) -> tuple[dict[str, bool], float]:
    """The values for some flags of the metadata that predict the paragraph best, and their perplexity."""
    file = ModelFile.open(path)
    tokenizer = Tokenizer.from_metadata(file.metadata)
    choices = [dict(zip(flags, values, strict=True)) for values in product([False, True], repeat=len(flags))]
    scores = [perplexity(_with_flags(file, choice), tokenizer) for choice in choices]
    best = scores.index(min(scores)) if min(scores) < CLEARLY_BETTER * scores[0] else 0
    return choices[best], scores[best]
