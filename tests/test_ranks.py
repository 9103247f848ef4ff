"""A model on several ranks computes what one rank does, and keeps "one answer" at its rank count."""

import os
import shutil
import threading

import numpy as np
import pytest

from conformance.harness import assert_close, assert_same_bits, chunked, row_errors, run_steps
from noria.engine.runtime import LoadMode, Repack, Span
from noria.errors import Cancelled, NoriaError
from ranked import on_ranks
from streamed_models import CPU, EXPERTS, LAYERS, STEPS, TOKENS, USED, load, slots, write_uneven_model
from tiny_models import FAMILIES, QUANT_TYPES

NINE_HEADS = {"heads": 9, "kv_heads": 3, "head_size": 32, "biases": True}


@pytest.fixture(scope="module")
def exact_models(tiny_gguf):
    paths = [tiny_gguf(family, "F32", tied=index % 2 == 0) for index, family in enumerate(FAMILIES)]
    return [*paths, tiny_gguf("llama", "F32", **NINE_HEADS), tiny_gguf("mixtral", "F32", experts=3)]


@pytest.fixture(scope="module")
def quantised_models(tiny_gguf):
    """With K-quants, attention is one block of 256 and the feed-forward three, so an even cut would fall inside one."""
    paths = [tiny_gguf("llama", type_name, feed_forward=768, layers=1) for type_name in QUANT_TYPES]
    return [*paths, tiny_gguf("llama", "Q8_0", layers=1, **NINE_HEADS)]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return write_uneven_model(tmp_path_factory.mktemp("ranks") / "uneven.gguf")


@pytest.mark.parametrize("ranks", [2, 3, 4])
@on_ranks
def test_every_family_and_type_gives_one_ranks_logits(ranks, exact_models, quantised_models):
    steps = chunked(TOKENS, [70, 1, 3])
    for program in map(load, exact_models):
        assert_close(ranks.run(program, steps), CPU.run(program, steps), 5e-3)
    for program in map(load, quantised_models):
        # Another order of addition now and then rounds an activation the other way.
        errors = row_errors(ranks.run(program, steps), CPU.run(program, steps))
        assert np.median(errors) < 1e-4, program.files
        assert errors.max() < 0.2, program.files


@pytest.mark.parametrize("ranks", [2, 3])
@on_ranks
def test_one_answer(ranks, uneven):
    program = load(uneven)
    expected = ranks.run(program, STEPS)
    assert_same_bits(ranks.run(program, chunked(TOKENS, [600]))[: len(expected)], expected)
    assert_same_bits(ranks.run(program, chunked(TOKENS, [1] * 30)), expected[:30])
    one_streams = {"expert_cache_bytes": [0, slots(program, 1)["expert_cache_bytes"], 0]}
    for settings in [slots(program, 3), one_streams, {"threads": [1, 3, 2], "repack": Repack.ON}]:
        assert_same_bits(ranks.run(program, STEPS, **settings), expected)
    with ranks.open(program, STEPS, load_mode=LoadMode.DIRECT) as runtime:
        assert [token for step in STEPS for token in runtime.step_greedy(step)] == expected.argmax(axis=1).tolist()


@pytest.mark.parametrize("ranks", [3])
@on_ranks
def test_ragged_batches_pages_and_statistics(ranks, uneven):
    program = load(uneven)
    steps = [[Span(TOKENS[:30], 0, [0], 0)], [Span(TOKENS[30:31], 30, [0], 1), Span(TOKENS[50:75], 0, [1], 2)]]
    expected = ranks.run(program, steps)
    with ranks.open(program, steps) as runtime:
        run_steps(runtime, steps[:1])
        page = runtime.read_page(0)
    with ranks.open(program, steps) as runtime:
        runtime.write_page(0, page)
        assert_same_bits(run_steps(runtime, steps[1:]), expected)

    steps = chunked(TOKENS, [300, 1])
    with ranks.open(program, steps, **slots(program, LAYERS * EXPERTS)) as runtime:
        run_steps(runtime, steps)
        assert (runtime.stats().expert_misses, runtime.stats().expert_hits) == (LAYERS * EXPERTS, LAYERS * USED)


@pytest.mark.parametrize("ranks", [2])
@on_ranks
def test_a_cancel_or_a_bad_batch_leaves_the_ranks_in_step(ranks, uneven):
    program, steps = load(uneven), chunked(TOKENS, [80, 1, 2])
    with ranks.open(program, steps, **slots(program, 3)) as runtime:
        expected = run_steps(runtime, steps)
        with pytest.raises(NoriaError, match="outside the model's vocabulary"):
            runtime.step([Span([program.n_logits], 0, [0])])
        for delay in np.linspace(0, 0.01, 4):
            threading.Timer(delay, runtime.control.cancel).start()
            with pytest.raises(Cancelled):
                while True:
                    run_steps(runtime, steps)
            runtime.control.resume()
            assert_same_bits(run_steps(runtime, steps), expected)


@pytest.mark.parametrize("ranks", [3])
@on_ranks
def test_another_ranks_failure_is_reported_by_rank_0(ranks, uneven, tmp_path):
    program, copy = load(uneven), shutil.copy(uneven, tmp_path / "copy.gguf")
    with ranks.open(program, STEPS, files=[[uneven], [uneven], [copy]], **slots(program, 1)) as runtime:
        run_steps(runtime, STEPS[:1])
        os.truncate(copy, 4096)
        for step in STEPS[:2]:
            with pytest.raises(NoriaError, match=r"rank 2: .*copy\.gguf was cut short"):
                runtime.step(step)
