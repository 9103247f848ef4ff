"""Every family through every feature. The cases are in families/."""

import functools
import os
import zlib
from contextlib import suppress

import numpy as np
import pytest

from conformance.harness import Backend, all_backends, assert_same_bits, chunked, row_errors
from families import POSITIONS, TOKENS, all_cases, layout_of
from noria.engine.generation import Request
from noria.engine.program import Q8_0, Attention
from noria.engine.runtime import Repack, Span
from noria.engine.sampling import SamplingOptions
from noria.engine.snapshots import Snapshots
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.files.saved_state import StateMiss
from noria.models import FAMILIES
from ranked import on_ranks
from streamed_models import CPU, load, slots
from test_generation import Clairvoyant
from tiny_generation import Model
from tiny_models import Notices

CASES = all_cases()
STEPS = chunked(TOKENS, [70, 1, 1, 5, 1, 16, 17, 188, 1])
PROMPT = TOKENS[:150]


@pytest.fixture(scope="module")
def gguf_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return functools.cache(lambda name, quant="F32": CASES[name].write_gguf(folder, quant))


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def quantised(case, gguf_of):
    return gguf_of(case.name, "Q8_0")


def assert_near(logits, expected, tolerance):
    np.testing.assert_allclose(logits, expected[: len(logits)], rtol=0, atol=tolerance)


def test_every_family_has_a_case(gguf_of):
    assert {ModelFile.open(gguf_of(name)).metadata["general.architecture"] for name in CASES} == set(FAMILIES)


def test_logits_match_the_reference(case, gguf_of):
    assert_near(CPU.run(load(gguf_of(case.name)), STEPS)[POSITIONS], case.logits(), case.tolerance)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.llama_cpp and not case.forward])
def test_llama_cpp_agreed_on_a_file_like_this_one(name, gguf_of):
    case, path = CASES[name], gguf_of(name)
    assert layout_of(ModelFile.open(path)) == case.recorded("layout")
    assert_near(CPU.run(load(path), STEPS)[POSITIONS], case.recorded("llama.cpp"), case.llama_cpp)


def cases_and_backends():
    """Emulated GPUs are slow, so each case gets one of them."""
    backends = [backend for backend in all_backends() if backend.repack != Repack.ON]
    emulated = [backend for backend in backends if backend.emulated]
    for name in CASES:
        chosen = emulated[zlib.crc32(name.encode()) % len(emulated)] if emulated else None
        for backend in backends:
            if not backend.emulated or backend is chosen or os.environ.get("NORIA_TEST_FULL"):
                yield name, backend


@pytest.mark.parametrize(("name", "backend"), list(cases_and_backends()), ids=str)
def test_every_back_end(name, backend, gguf_of):
    """A GPU's wide steps round their operands to half precision."""
    logits = backend.run(load(gguf_of(name)), chunked(TOKENS, [5, 1, 64, 1]))[POSITIONS[:3]]
    assert_near(logits, CASES[name].logits(), CASES[name].tolerance * (3 if backend.gpu else 1))


def test_one_answer(quantised):
    program = load(quantised)
    expected = CPU.run(program, STEPS)
    assert_same_bits(Backend(repack=Repack.ON).run(program, chunked(TOKENS, [300]), threads=3), expected)
    assert_same_bits(CPU.run(program, chunked(TOKENS, [1] * 80), threads=1), expected[:80])
    beside = [
        [Span(TOKENS[50:60], 0, [5], 0), Span(TOKENS[:140], 0, [0, 1, 2], 1)],
        [Span(TOKENS[140:143], 140, [0, 1, 2], 2), Span(TOKENS[60:61], 10, [5], 0)],
    ]
    assert_same_bits(CPU.run(program, beside), expected[[139, 141, 142]])


def test_streaming(quantised):
    """A dense model has nothing to stream, and takes no notice of a cache."""
    program = load(quantised)
    cache = slots(program, 3) if program.experts_ops else {"expert_cache_bytes": 1 << 20}
    assert_same_bits(CPU.run(program, STEPS, **cache), CPU.run(load(quantised, lookahead=False), STEPS))


def request(prompt, tokens=6):
    return Request(prompt, SamplingOptions(seed=1), tokens, ignore_eos=True, logprobs=2)


def test_drafts(quantised):
    model = Model(quantised, context=256)
    job, plain = model.reply(request(PROMPT, 60))
    job, seen = model.reply(request(PROMPT, 60), Clairvoyant(PROMPT + job.output, 7, wrong=0.2))
    assert seen == plain
    assert 0 < job.accepted < job.drafted


def test_prefix_reuse(quantised):
    warm, cold = Model(quantised, context=256), Model(quantised, context=256)
    said = warm.reply(request(PROMPT))[0].output
    reused = []
    for prompt in [[*PROMPT, *said, 1, 2], PROMPT, [*PROMPT[:100], 7, *PROMPT[101:]], PROMPT[:65]]:
        job = warm.reply(request(prompt), cold=False)[0]
        assert job.probabilities == cold.reply(request(prompt))[0].probabilities
        reused.append(job.reused)
    assert reused[0] == len(PROMPT) + len(said) - 1


def test_saved_state(quantised, tmp_path):
    first, second = Model(quantised, context=256), Model(quantised, context=256)
    longer = request([*PROMPT, *first.reply(request(PROMPT))[0].output, 1, 2])
    Snapshots(first.engine, Notices()).save(tmp_path / "state", first.sequence)
    Snapshots(second.engine, Notices()).restore(tmp_path / "state", second.sequence, longer.prompt)
    job = second.reply(longer, cold=False)[0]
    assert job.reused == len(longer.prompt) - 3
    assert job.probabilities == first.reply(longer)[0].probabilities


def test_a_state_longer_than_a_budget_restores_what_fits_or_is_a_miss(quantised, tmp_path):
    whole, rolling = Model(quantised, context=512), Model(quantised, context=None, budget=192)
    whole.reply(request(TOKENS))
    Snapshots(whole.engine, Notices()).save(tmp_path / "state", whole.sequence)
    with suppress(StateMiss):
        Snapshots(rolling.engine, Notices()).restore(tmp_path / "state", rolling.sequence)
    assert len(rolling.sequence.tokens) <= 192


def test_8_bit_pages(case, gguf_of):
    program = load(gguf_of(case.name))
    if any(isinstance(op, Attention) and op.state.head_size % 32 for op in program.ops):
        with pytest.raises(NoriaError, match="multiple of 32"):
            CPU.run(program.storing(Q8_0, Q8_0), STEPS)
    else:
        assert np.median(row_errors(CPU.run(program.storing(Q8_0, Q8_0), STEPS), CPU.run(program, STEPS))) < 0.1


def test_a_rolling_window(quantised):
    """Until the window is full it changes nothing. After that, drafts and the width of a step change nothing."""
    model = Model(quantised, context=None, budget=192)
    job, plain = model.reply(request(TOKENS[:180], 90))
    assert job.evicted >= 64
    assert job.probabilities[:13] == Model(quantised, context=256).reply(request(TOKENS[:180], 13))[0].probabilities
    assert model.reply(request(TOKENS[:180], 90), Clairvoyant(TOKENS[:180] + job.output, 7, wrong=0.2))[1] == plain
    resumed = Model(quantised, context=None, budget=192, rows=50).reply(request(TOKENS[:180] + job.output[:85], 5))[0]
    assert resumed.probabilities == job.probabilities[85:]


def test_a_rolling_window_is_like_a_text_without_its_middle(case, gguf_of):
    """Exactly so for one pass over one layer, where no key depends on an evicted token."""
    path, passes = gguf_of(case.name), 1 if load(gguf_of(case.name)).passes > 1 else None
    rolling = Model(path, 1, passes, context=None, budget=192)
    cut = TOKENS[:64] + TOKENS[64 + rolling.engine.window.evicted(len(TOKENS) - 1) :]
    [found], [expected] = (
        model.reply(request(prompt, 1))[0].probabilities
        for model, prompt in ((rolling, TOKENS), (Model(path, 1, passes, context=256), cut))
    )
    assert dict(found.top) == pytest.approx(dict(expected.top), abs=0.01)


@pytest.fixture(scope="module")
def files(gguf_of):
    return {name: (gguf_of(name), gguf_of(name, "Q8_0")) for name in CASES}


@pytest.mark.parametrize("ranks", [2, 3])
@on_ranks
def test_ranks(ranks, files):
    steps = chunked(TOKENS, [70, 1, 3])
    for name, (exact, quantised) in files.items():
        # Another order of addition now and then rounds a key the other way, or picks another expert.
        errors = row_errors(ranks.run(load(exact), steps), CPU.run(load(exact), steps))
        assert np.quantile(errors, 0.9) < 5e-3, name
        program = load(quantised)
        expected = ranks.run(program, steps)
        assert np.median(row_errors(expected, CPU.run(program, steps))) < 0.2, name
        cache = slots(program, 3) if program.experts_ops else {}
        assert_same_bits(ranks.run(program, chunked(TOKENS, [74]), **cache), expected)
