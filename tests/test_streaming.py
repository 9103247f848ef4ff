"""Streamed experts give the resident logits, and the cache reads no more than it must."""

import os
import threading
from dataclasses import replace

import numpy as np
import pytest

from conformance.harness import assert_same_bits, chunked, run_steps
from noria.engine.runtime import LoadMode, Span
from noria.errors import Cancelled, NoriaError
from streamed_models import CPU, EXPERTS, LAYERS, STEPS, TOKENS, USED, full_cache_bytes, load, slots, write_uneven_model
from tiny_models import MOE_FAMILIES, TYPES


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return load(write_uneven_model(tmp_path_factory.mktemp("streaming") / "uneven.gguf"))


@pytest.fixture(scope="module")
def resident(program):
    return CPU.run(program, STEPS)


def stats_after(program, steps, **settings):
    with CPU.open(program, steps, **settings) as runtime:
        run_steps(runtime, steps)
        return runtime.stats()


@pytest.mark.parametrize("lookahead", [False, True])
def test_every_cache_size_gives_the_resident_logits(program, resident, lookahead):
    program = load(program.files[0], lookahead)
    least = slots(program, 1)["expert_cache_bytes"]
    for size in range(least, full_cache_bytes(program) + least, least // 2):
        assert_same_bits(CPU.run(program, STEPS, expert_cache_bytes=size), resident)


@pytest.mark.parametrize(("family", "type_name"), list(zip(MOE_FAMILIES * len(TYPES), TYPES, strict=False)))
def test_every_family_and_type_streams(tiny_gguf, family, type_name):
    program = load(tiny_gguf(family, type_name))
    assert_same_bits(CPU.run(program, STEPS, **slots(program, 5)), CPU.run(program, STEPS))


@pytest.mark.parametrize("settings", [{"threads": 1}, {"threads": 5}, *({"load_mode": mode} for mode in LoadMode)])
def test_other_settings_change_nothing(program, resident, settings):
    assert_same_bits(CPU.run(program, STEPS, **slots(program, 6), **settings), resident)


def test_shards_stream(tmp_path, resident):
    program = load(write_uneven_model(tmp_path / "split.gguf", split_max_tensors=5))
    assert len({op.gate.file for op in program.experts_ops}) > 1
    assert_same_bits(CPU.run(program, STEPS, **slots(program, 6)), resident)


def test_experts_larger_than_one_read(tiny_gguf):
    program = load(tiny_gguf("mixtral", "F32", layers=1, experts=3, feed_forward=4608))
    assert_same_bits(CPU.run(program, STEPS[:3], **slots(program, 2)), CPU.run(program, STEPS[:3]))


def test_ragged_batches_and_steps_without_outputs(program):
    steps = [
        [Span(TOKENS[:30], 0, [0], 0)],
        [Span(TOKENS[30:31], 30, [0], 1), Span(TOKENS[50:75], 0, [1], 2), Span(TOKENS[90:93], 0, [2], 0)],
        [Span(TOKENS[31:32], 31, [0], 1), Span(TOKENS[75:76], 25, [1], 1), Span(TOKENS[93:94], 3, [2], 1)],
    ]
    assert_same_bits(CPU.run(program, steps, **slots(program, 3)), CPU.run(program, steps))


def test_a_cache_below_one_expert_states_the_minimum(program):
    least = slots(program, 1)["expert_cache_bytes"]
    with pytest.raises(NoriaError, match=f"minimum is {least}"):
        CPU.open(program, STEPS, expert_cache_bytes=least - 1)


@pytest.mark.parametrize("count", [1, 3, EXPERTS, 2 * EXPERTS])
def test_a_prompt_of_several_tiles_reads_each_expert_once(program, count):
    steps = chunked(TOKENS, [700])
    assert_same_bits(CPU.run(program, steps, **slots(program, count)), CPU.run(program, steps))
    stats = stats_after(program, steps, **slots(program, count))
    assert (stats.expert_hits, stats.expert_misses) == (0, LAYERS * EXPERTS)
    assert sum(op.expert_bytes for op in program.experts_ops) * EXPERTS <= stats.bytes_read <= full_cache_bytes(program)


def test_a_full_cache_of_uneven_layers_never_reads_twice(program):
    steps = chunked(TOKENS, [300, 1, 1, 20, 1])
    stats = stats_after(program, steps, expert_cache_bytes=full_cache_bytes(program))
    assert stats.expert_misses == LAYERS * EXPERTS
    assert stats.expert_hits >= 3 * LAYERS * USED


@pytest.mark.parametrize("lookahead", [False, True])
def test_no_cliff_below_one_tokens_working_set(tiny_gguf, lookahead):
    """The same token again and again asks for 32 experts in a cycle. LRU with 16 slots would never hit."""
    program = load(tiny_gguf("mixtral", "Q8_0", layers=16), lookahead)
    stats = stats_after(program, [[Span([7], 0, [0])]] * 50, **slots(program, 16))
    assert stats.expert_hits + stats.expert_misses == 50 * 32
    assert stats.expert_hits > (0.25 if lookahead else 0.4) * 50 * 32


def test_the_cache_follows_a_change_of_topic(tiny_gguf):
    program = load(tiny_gguf("mixtral", "Q8_0", layers=4, experts=32), lookahead=False)
    first, second = [[Span([7], 0, [0])]], [[Span([99], 0, [0])]]
    with CPU.open(program, first, **slots(program, 4 * USED + 1)) as runtime:
        run_steps(runtime, first * 200)
        before = runtime.stats()
        run_steps(runtime, second * 40)
        settled = runtime.stats()
        run_steps(runtime, second * 5)
        assert settled.expert_misses > before.expert_misses
        assert runtime.stats().expert_misses == settled.expert_misses


def test_a_prompt_seeds_the_cache_with_its_favourites(tiny_gguf):
    program = load(tiny_gguf("mixtral", "Q8_0", layers=4, experts=16), lookahead=False)
    prompt, reply = chunked([7] * 200 + TOKENS[:40], [240]), [[Span([7], 0, [0])]]
    with CPU.open(program, prompt, **slots(program, 32)) as runtime:
        run_steps(runtime, prompt)
        after_prompt = runtime.stats()
        run_steps(runtime, reply)
        assert after_prompt.expert_misses > 40
        assert runtime.stats().expert_misses == after_prompt.expert_misses


def test_prefetches_are_counted_apart_from_hits(program):
    steps = chunked(TOKENS, [1] * 200)
    plain = stats_after(load(program.files[0], lookahead=False), steps, **slots(program, 8))
    guessing = stats_after(program, steps, **slots(program, 8))
    assert plain.prefetched == plain.prefetches_used == 0
    assert 0 < guessing.prefetches_used <= min(guessing.prefetched, guessing.expert_misses)
    assert guessing.expert_hits + guessing.expert_misses == plain.expert_hits + plain.expert_misses
    assert plain.stalled_seconds > 0


def test_cancels_at_any_moment_leave_the_cache_sound(program, resident):
    with CPU.open(program, STEPS, **slots(program, 5)) as runtime:
        for delay in np.linspace(0, 0.01, 25):
            timer = threading.Timer(delay, runtime.control.cancel)
            timer.start()
            with pytest.raises(Cancelled):
                while True:
                    run_steps(runtime, STEPS)
            timer.join()
            runtime.control.resume()
            assert_same_bits(run_steps(runtime, STEPS), resident)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kept", [0, 0.5, -1])
def test_a_file_cut_mid_run_is_an_error(tmp_path, streams, kept):
    """Cutting the last byte raises no SIGBUS, and may fail no read."""
    program = load(path := write_uneven_model(tmp_path / "cut.gguf"))
    with CPU.open(program, STEPS, **(slots(program, 2) if streams else {})) as runtime:
        run_steps(runtime, STEPS[:1])
        size = path.stat().st_size
        os.truncate(path, size - 1 if kept == -1 else int(size * kept))
        for _ in range(2):
            with pytest.raises(NoriaError, match=r"cut\.gguf was cut short"):
                run_steps(runtime, STEPS)


@pytest.mark.parametrize("streams", [False, True])
def test_a_file_overwritten_mid_run_is_an_error(tmp_path, streams):
    program = load(path := write_uneven_model(tmp_path / "changed.gguf"))
    os.utime(path, (1e9, 1e9))
    with CPU.open(program, STEPS, **(slots(program, 2) if streams else {})) as runtime:
        path.write_bytes(path.read_bytes()[::-1])
        with pytest.raises(NoriaError, match=r"changed\.gguf was changed"):
            run_steps(runtime, STEPS)


def test_a_file_deleted_mid_run_goes_on_streaming(tmp_path, resident):
    program = load(path := write_uneven_model(tmp_path / "gone.gguf"))
    with CPU.open(program, STEPS, **slots(program, 2)) as runtime:
        path.unlink()
        assert_same_bits(run_steps(runtime, STEPS), resident)


def test_a_wrong_lookahead_costs_only_time(program, resident):
    ops = [replace(op, lookahead=op.routing) if op in program.experts_ops else op for op in program.ops]
    assert_same_bits(CPU.run(replace(program, ops=ops), STEPS, **slots(program, 6)), resident)


def test_guesses_that_keep_failing_are_no_longer_read(program):
    ops = [replace(op, lookahead=op.routing) if op in program.experts_ops else op for op in program.ops]
    stats = stats_after(replace(program, ops=ops), chunked(TOKENS, [1] * 400), **slots(program, 8))
    assert stats.prefetched < stats.expert_misses / 10
