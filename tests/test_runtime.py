"""What the Python side of a runtime adds to the native calls."""

import time

import numpy as np
import pytest

from noria.engine.binding import ffi
from noria.engine.runtime import Control, Repack, Runtime, Settings, Span
from noria.errors import Cancelled, NoriaError
from noria.files.gguf_reader import ModelFile
from noria.models import build_program


@pytest.fixture
def program(tiny_gguf):
    return build_program(ModelFile.open(tiny_gguf("llama")))


@pytest.fixture
def runtime(program):
    with Runtime(program, Settings(max_outputs=4, max_sequences=2, profile=True)) as opened:
        yield opened


def test_logits_by_row_and_as_a_whole(runtime):
    logits = runtime.step([Span([1, 2, 3], 0, [0], outputs=2), Span([4], 0, [1, 2])])
    whole = np.frombuffer(logits.buffer(), np.float32).reshape(3, 320)
    assert [ffi.unpack(row, logits.width) for row in logits] == whole.tolist()
    assert logits[-1] == logits[2]
    assert len(runtime.step([Span([1], 0, [0], outputs=0)]).buffer()) == 0


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([1, 2], 63, [0]), "1 pages cannot hold 65 positions"),
        (Span([1], 0, [0], outputs=2), "1 tokens cannot give 2 rows"),
        (Span([320], 0, [0]), "320"),
    ],
)
def test_a_bad_step_is_refused_and_the_next_one_runs(runtime, span, message):
    with pytest.raises(NoriaError, match=message):
        runtime.step([span])
    assert len(runtime.step([Span([1], 0, [0])])) == 1


def test_cancel_and_resume(program):
    control = Control()
    with Runtime(program, Settings(), control) as runtime:
        expected = bytes(runtime.step([Span([1, 2], 0, [0])]).buffer())
        control.cancel()
        with pytest.raises(Cancelled):
            runtime.step([Span([1, 2], 0, [0])])
        control.resume()
        assert runtime.step([Span([1, 2], 0, [0])]).buffer() == expected


def test_a_page_has_the_size_that_the_program_declares(runtime, program):
    assert len(runtime.read_page(0)) == program.page_bytes
    with pytest.raises(NoriaError, match=f"{program.page_bytes} bytes, not 5"):
        runtime.write_page(0, bytes(5))


def test_stats_and_profile(runtime, program):
    runtime.step([Span([1], 0, [0])])
    assert runtime.stats().weight_bytes > sum(weight.size for weight in program.weights) / 2
    ops, seconds = zip(*runtime.profile(), strict=True)
    assert list(ops) == program.ops
    assert sum(seconds) > 0


def test_use_after_close_is_an_error(runtime):
    runtime.close()
    with pytest.raises(NoriaError, match="closed"):
        runtime.step([Span([1], 0, [0])])


def test_a_greedy_step_gives_the_largest_logits(runtime):
    step = [Span([5, 6, 7], 0, [0], 2)]
    logits = np.frombuffer(runtime.step(step).buffer(), np.float32).reshape(2, -1)
    expected = logits.argmax(axis=1).tolist()
    assert runtime.step_greedy(step) == expected
    assert runtime.step_greedy([Span([5], 0, [0], 0)]) == []


def test_idle_time_between_steps_changes_no_logit(program, runtime):
    steps = [[Span([token], position, [0])] for position, token in enumerate([5, 6, 7, 8])]
    with Runtime(program, Settings(repack=Repack.OFF)) as unpacked:
        expected = [bytes(unpacked.step(step).buffer()) for step in steps]
    found = []
    for step, wait in zip(steps, [0, 0, 0.1, 0], strict=True):  # idle times that end early, and one that does not
        found.append(bytes(runtime.step(step).buffer()))
        with runtime.using_idle_time():
            time.sleep(wait)
    assert found == expected
