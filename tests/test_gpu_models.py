"""Whole tiny models on each GPU, emulated or real: against the CPU, streamed, with drafts, and short of memory."""

import json
import os

import numpy as np
import pytest

from conformance.harness import Backend, assert_same_bits, chunked, run_steps
from gpu_plugins import EMULATED, describe, plugin_names, plugin_path
from noria.engine.binding import LIBRARY_FOLDER
from noria.engine.footprint import Footprint, host_slot_bytes
from noria.engine.program import Place
from noria.engine.runtime import Span
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
from tiny_models import FAMILIES, TYPES, random_tensor

TOKENS = np.random.default_rng(0).integers(0, 256, 200).tolist()
STEPS = chunked(TOKENS, [19, 1, 1, 1, 4, 1])
ALL_EXPERTS = 3 * 8


@pytest.fixture(params=plugin_names())
def gpu(request):
    return Backend(gpu=request.param)


@pytest.fixture(params=[name for name in plugin_names() if name in EMULATED][:1])
def emulated(request):
    """One is enough where only the host's side matters."""
    return Backend(gpu=request.param)


@pytest.fixture(params=[name for name in plugin_names() if name not in EMULATED[1:]])
def card(request):
    """The first emulated GPU, and any real one."""
    return Backend(gpu=request.param)


@pytest.fixture(scope="module")
def moe_path(tiny_gguf):
    """Its middle layer's experts are larger than the others."""
    larger = {"blk.1.ffn_down_exps.weight": random_tensor("Q8_0", (8, 128, 96), deviation=0.1)}
    return tiny_gguf("mixtral", "Q4_0", layers=3, tensors=larger)


@pytest.fixture(scope="module")
def moe(moe_path):
    return build_program(ModelFile.open(moe_path), lookahead=True)


def caches(program, device_slots, host_slots):
    needs = Footprint(program.placed(lambda _: Place.GPU), Place.GPU)
    return {
        "gpu_expert_cache_bytes": device_slots * needs.slot_bytes(needs.experts_ops[0]),
        "expert_cache_bytes": host_slots * max(map(host_slot_bytes, needs.experts_ops)),
    }


def free_bytes(backend):
    return describe(plugin_path(backend.gpu)).free_bytes


@pytest.mark.parametrize(("family", "type_name"), list(zip(FAMILIES, TYPES[-len(FAMILIES) :], strict=True)))
def test_each_family_follows_the_cpu(gpu, tiny_gguf, family, type_name):
    program = build_program(ModelFile.open(tiny_gguf(family, type_name)))
    found, expected = gpu.run(program, STEPS), Backend().run(program, STEPS)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # Both round activations, each in its own way. That can tip a close choice of experts, and with it a row.
    assert np.isfinite(errors).all()
    assert np.quantile(errors, 0.75 if program.experts_ops else 1) < 0.06


@pytest.mark.parametrize(("device_slots", "host_slots"), [(1, 1), (2, 5), (5, 2), (9, ALL_EXPERTS), (ALL_EXPERTS, 3)])
def test_every_tier_gives_the_resident_logits(card, moe, device_slots, host_slots):
    with card.open(moe, STEPS, **caches(moe, device_slots, host_slots)) as runtime:
        assert_same_bits(run_steps(runtime, STEPS), card.run(moe, STEPS))
        stats = runtime.stats()
    assert stats.bytes_read > 0
    assert stats.bytes_uploaded > 0


def test_streaming_on_each_path_through_the_kernels(gpu, moe):
    assert_same_bits(gpu.run(moe, STEPS, **caches(moe, 3, 7)), gpu.run(moe, STEPS))


@pytest.mark.parametrize(("device_slots", "uploads_again"), [(2, True), (ALL_EXPERTS, False)])
def test_a_full_tier_spares_the_ones_behind_it(card, moe, device_slots, uploads_again):
    steps = chunked(TOKENS, [4, 1, 1])
    with card.open(moe, steps, **caches(moe, device_slots, ALL_EXPERTS)) as runtime:
        for _ in range(2):  # The second pass settles the guesses that the first one began to read.
            run_steps(runtime, steps)
        warm = runtime.stats()
        run_steps(runtime, steps)
        assert runtime.stats().bytes_read == warm.bytes_read
        assert (runtime.stats().bytes_uploaded > warm.bytes_uploaded) == uploads_again


def test_streaming_from_memory_that_cannot_be_pinned(emulated, moe, monkeypatch):
    monkeypatch.setenv("NORIA_EMULATED_REFUSE_PINNING", "1")
    assert_same_bits(emulated.run(moe, STEPS, **caches(moe, 2, 3)), emulated.run(moe, STEPS))


def test_a_file_cut_while_streaming_is_an_error(card, moe_path, tmp_path):
    (path := tmp_path / "cut.gguf").write_bytes(moe_path.read_bytes())
    program = build_program(ModelFile.open(path), lookahead=True)
    with card.open(program, STEPS, **caches(program, 2, 2)) as runtime:
        runtime.step(STEPS[0])
        os.truncate(path, 4096)
        with pytest.raises(NoriaError, match=r"cut\.gguf"):
            runtime.step(STEPS[1])


@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
def test_running_out_of_device_memory_at_any_point(emulated, moe, monkeypatch, streamed):
    """The device refuses each allocation in turn. Every refusal is a clean error that leaks nothing."""
    steps, settings = chunked(TOKENS, [2]), caches(moe, 4, 4) if streamed else {}
    expected, before = emulated.run(moe, steps, **settings), free_bytes(emulated)
    for allowed in range(1000):
        monkeypatch.setenv("NORIA_EMULATED_ALLOCATIONS", str(allowed))
        try:
            assert_same_bits(emulated.run(moe, steps, **settings), expected)
            break
        except NoriaError as error:
            assert "memory" in str(error)
        assert free_bytes(emulated) == before
    assert 0 < allowed < 999
    assert free_bytes(emulated) == before


def test_a_step_that_finds_no_room_for_its_pages_can_be_repeated(emulated, moe, monkeypatch):
    steps = [[Span(TOKENS[:3], 0, [0], 3)], [Span(TOKENS[:2], 0, [2000], 2)]]
    with emulated.open(moe, steps) as runtime:
        first = run_steps(runtime, steps[:1])
        with monkeypatch.context() as patch, pytest.raises(NoriaError, match="memory"):
            patch.setenv("NORIA_EMULATED_MEMORY", "0")
            runtime.step(steps[1])
        assert_same_bits(run_steps(runtime, steps[1:]), first[:2])


@pytest.fixture
def reply(card, noria, moe_path, tmp_path):
    """Runs the command line on an install that has this card's plug-in."""
    vendor = "cuda" if card.emulated else card.gpu
    for name in ("libnoria.so", "declarations.py"):
        (tmp_path / name).symlink_to(LIBRARY_FOLDER / name)
    (tmp_path / f"libnoria-{vendor}.so").symlink_to(plugin_path(card.gpu))

    def run(*options):
        arguments = ["-m", moe_path, "--device", vendor, "--raw", "-p", "ab ab ab ab ab ab ab ab ab a", "-n", 10]
        arguments += ["--temp", 0, "--ignore-eos", "--json", "--logprobs", 2, *options]
        return json.loads(noria(*arguments, env={"NORIA_LIB_DIR": str(tmp_path)}, timeout=600).stdout)

    return run


def test_drafts_and_streaming_leave_the_reply_unchanged(reply):
    # The bias makes the reply repeat itself, so that drafts are made.
    plain = ["--logit-bias", "97+9", "--logit-bias", "98+9"]
    drafts = [*plain, "--pld", "--pld-ngram", 1, "--pld-fixed-k", "--pld-no-guard", "--pld-min-hist", 1]
    expected = reply(*plain)
    drafted, streamed = reply(*drafts), reply(*drafts, "--gpu-expert-cache", "200K", "--expert-cache", "300K")
    assert drafted["stats"]["drafted"] > 0
    assert streamed["stats"]["expert_misses"] > 0
    assert drafted["logprobs"] == streamed["logprobs"] == expected["logprobs"]


@pytest.mark.parametrize("placement", [["-ngl", 2], ["--cpu-moe"]], ids=["ngl", "cpu-moe"])
def test_a_split_model_streams_to_the_same_reply(reply, placement):
    streamed = reply(*placement, "--expert-cache", "300K")
    assert streamed["stats"]["expert_misses"] > 0
    assert streamed["logprobs"] == reply(*placement, "--stream-experts", "off")["logprobs"]
