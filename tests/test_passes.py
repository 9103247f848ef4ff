"""Looped and two-pass models: fewer passes, drafts from early passes, and the guesses that conversion checks."""

import json
from array import array
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from conformance.harness import Backend, chunked
from conformance.reference import softmax
from families import TOKENS, all_cases, formulas
from families.editing import rewrite
from gpu_plugins import plugin_names, plugin_path
from noria.engine import passes
from noria.engine.devices import place
from noria.engine.drafting import Drafter, LookupOptions
from noria.engine.generation import Request
from noria.engine.sampling import SamplingOptions
from noria.errors import NoriaError
from noria.files.convert import plausibility
from noria.files.convert.conversion import Conversion
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from ranked import on_ranks
from streamed_models import load
from tiny_generation import Model
from tiny_models import Notices

CASES = all_cases()
TEXT = TOKENS[:40]
STEPS = chunked(TEXT, [len(TEXT)])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("passes")
    return {name: CASES[name].write_gguf(folder) for name in formulas.CASES}


def assert_follows(logits, name, **variant):
    case = CASES[name]
    np.testing.assert_allclose(
        logits, case.forward(case.weights(), TEXT[: len(logits)], **variant), rtol=0, atol=case.tolerance
    )


@pytest.mark.parametrize(
    ("name", "count", "variant"), [("surjo", 1, {}), ("surjo", 2, {}), ("two_pass", 1, {"marked": False})]
)
def test_fewer_passes(files, name, count, variant):
    program = build_program(ModelFile.open(files[name]), passes=count)
    assert_follows(Backend().run(program, STEPS), name, passes=count, **variant)


@pytest.mark.parametrize("gpu", [None, *plugin_names()[:1]])
@pytest.mark.parametrize("name", ["surjo", "two_pass"])
def test_steps_of_some_passes_and_a_saved_state(files, name, gpu):
    """A GPU takes only the later layers, so each pass changes device, and a slot has a part on each."""
    program, steps = load(files[name]), chunked(TEXT, [9, 3])
    program = place(program, program.n_layers - 2) if gpu else program
    settings = {"gpu_plugin": gpu and plugin_path(gpu)}
    for count in 1, 2:
        with Backend().open(program, steps, **settings) as first, Backend().open(program, steps, **settings) as second:
            logits = bytes(first.step(steps[0], count).buffer())
            second.write_page(0, first.read_page(0)), second.write_slot(0, first.read_slot(0, 9, 9))
            logits += second.step(steps[1], count).buffer()
        assert_follows(np.frombuffer(logits, np.float32).reshape(12, -1), name, passes=count)


@pytest.mark.parametrize("ranks", [2])
@on_ranks
def test_ranks_skip_the_same_passes(ranks, files):
    with ranks.open(load(files["surjo"]), STEPS) as runtime:
        logits = np.frombuffer(runtime.step(STEPS[0], 2).buffer(), np.float32)
        assert_follows(logits.reshape(len(TEXT), -1), "surjo", passes=2)


@pytest.mark.parametrize(
    ("name", "key", "variant"),
    [
        ("surjo", "ssm.silu_gate", "silu_gate"),
        ("surjo", "loop.reinject", "reinject"),
        ("surjo", "rope.neighbours", "neighbours"),
        ("fwkv", "norm_after_residual", "norm_after_residual"),
    ],
)
def test_the_metadata_decides_each_open_choice(files, tmp_path, name, key, variant):
    path = rewrite(files[name], tmp_path / "variant.gguf", {key: True})
    assert_follows(Backend().run(load(path), STEPS), name, **{variant: True})


def test_a_choice_that_noria_lacks_is_refused(files, tmp_path):
    with pytest.raises(NoriaError, match=r"surjo\.loop\.state is 'shared', but must be 'per_pass'"):
        load(rewrite(files["surjo"], tmp_path / "variant.gguf", {"loop.state": "shared"}))


@pytest.mark.parametrize(("name", "draft_passes"), [("surjo", 2), ("two_pass", 1)])
@pytest.mark.parametrize("adaptive", [False, True])
def test_drafting_for_itself_changes_nothing(files, name, draft_passes, adaptive):
    model = Model(files[name])
    request = Request(TEXT, SamplingOptions(seed=1), 100, ignore_eos=True, logprobs=2)
    options = LookupOptions(adaptive=adaptive, min_history=1000, draft_passes=draft_passes)
    job, seen = model.reply(request, Drafter(options, print))
    assert seen == model.reply(request)[1]
    assert job.drafted > job.accepted >= (not adaptive)


@pytest.mark.parametrize(("acceptance", "cost", "lengths"), [(1, 0.5, {31}), (0.9, 0.2, range(3, 12)), (0.3, 0.6, {0})])
def test_drafts_are_as_long_as_pays(monkeypatch, acceptance, cost, lengths):
    clock = SimpleNamespace(now=0.0)

    def rows(*_):
        while True:
            clock.now += cost
            yield None

    monkeypatch.setattr(passes, "_early_logits", rows)
    monkeypatch.setattr(passes, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    drafter = passes.SelfDrafter(None, None, SimpleNamespace(sample=lambda *_: 0), LookupOptions(draft_passes=1))
    random, drafts = np.random.default_rng(0), []
    for _ in range(400):
        drafts.append(len(drafter.propose(array("i", [0]), 31)))
        drafter.observe(drafts[-1], int(np.cumprod(random.random(drafts[-1]) < acceptance).sum()), 1.0)
    assert int(np.median(drafts[100:])) in lengths


def test_the_stats_compare_the_passes(noria, files):
    arguments = ["-m", files["two_pass"], "--raw", "-p", "xyzzq", "-n", 20, "--ignore-eos", "--json"]
    done = noria(*arguments)
    reply, weights = json.loads(done.stdout), CASES["two_pass"].weights()
    first, second = (formulas.two_pass(weights, [*b"xyzzq", *reply["token_ids"]], count)[[5, 21]] for count in (1, 2))
    divergences = np.sum(softmax(first) * np.log(softmax(first) / softmax(second)), axis=1)
    cosines = np.sum(first * second, axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    found = [reply["stats"][name] for name in ("pass_kl", "pass_cosine", "pass_samples")]
    assert found == pytest.approx([divergences.mean(), cosines.mean(), 2], abs=0.01)
    assert "between passes: KL" in done.stderr
    assert "pass_kl" not in json.loads(noria(*arguments, "--passes", 1).stdout)["stats"]


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [
        ("two_pass", ["--passes", 3], "at most 2"),
        ("fwkv", ["--passes", 2], "at most 1"),
        ("surjo", ["--passes", 2, "--draft-passes", 2], "must be fewer"),
    ],
)
def test_passes_that_a_model_lacks(noria, files, name, arguments, problem):
    assert problem in noria.error("-m", files[name], "-p", "x", *arguments, code=2)


@pytest.mark.parametrize("name", ["surjo", "fwkv"])
def test_conversion_refuses_a_model_that_predicts_nothing(noria, tmp_path, name):
    folder = CASES[name].write_folder(tmp_path / "in")
    assert "above 500" in noria.error("convert", folder, tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [folder]
    noria("convert", folder, tmp_path / "out.gguf", "--force")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("surjo", "model.pass_embed.weight"),
        ("surjo", "model.layers.0.self_attn.A_log"),
        ("fwkv", "rosa_embed.weight"),
        ("fwkv", "blocks.0.ffn.0.bias"),
    ],
)
def test_conversion_names_a_tensor_that_it_cannot_place(tmp_path, name, tensor):
    folder = CASES[name].write_folder(tmp_path / "in")
    save_file(CASES[name].weights() | {tensor: np.ones((321, 32), np.float32)}, folder / "model.safetensors")
    with pytest.raises(NoriaError, match=f"no use for the tensor {tensor}"):
        Conversion(folder, name, "F32", force=True).write(tmp_path / "out.gguf", Notices())


@pytest.mark.parametrize("norm_after_residual", [False, True])
def test_conversion_keeps_the_guess_that_predicts_the_paragraph(tmp_path, monkeypatch, norm_after_residual):
    case = replace(CASES["fwkv"], seed=1)
    weights, letters, text = case.weights(), np.array(list(b"BCDEFGIJKLMNOPQRSTUVWXYZ")), [ord("A")]
    for _ in range(40):
        text.append(letters[formulas.fwkv(weights, text, norm_after_residual)[-1, letters].argmax()])
    monkeypatch.setattr(plausibility, "PARAGRAPH", bytes(text).decode())
    Conversion(case.write_folder(tmp_path / "in"), "fwkv", "F32").write(tmp_path / "out.gguf", Notices())
    expected = formulas.fwkv(weights, TEXT, norm_after_residual)
    np.testing.assert_allclose(Backend().run(load(tmp_path / "out.gguf"), STEPS), expected, atol=case.tolerance)
