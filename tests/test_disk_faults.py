"""Loading and streaming on a disk that is slow, awkward or broken."""

import threading
import time

import pytest

from conformance.harness import assert_same_bits, chunked, run_steps
from faulty_disk import disk, on_faulty_disk
from noria.engine.runtime import Control, LoadMode, Runtime, Settings
from noria.errors import Cancelled, NoriaError
from streamed_models import CPU, EXPERTS, LAYERS, STEPS, TOKENS, load, slots, write_uneven_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_uneven_model(tmp_path_factory.mktemp("faults") / "uneven.gguf")


def ways_to_read(program):
    return [{"load_mode": LoadMode.DIRECT}, slots(program, 1), slots(program, 9)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def cancel_once_stalled(control):
    def watch():
        wait_until(lambda: disk().in_flight)
        control.cancel()

    threading.Thread(target=watch).start()


@on_faulty_disk
def test_slow_reads_that_finish_out_of_order(path):
    program = load(path)
    resident = CPU.run(program, STEPS)
    disk().set(most_delay_microseconds=600)
    for count in [1, 2, 3, 5, 8, 13, 21, LAYERS * EXPERTS]:
        assert_same_bits(CPU.run(program, STEPS, **slots(program, count)), resident)
    assert disk().most_in_flight >= 4


@on_faulty_disk
def test_large_sectors_an_unaligned_end_and_short_or_interrupted_reads(path):
    assert path.stat().st_size % 4096
    program = load(path)
    resident = CPU.run(program, STEPS)
    for faults in [{}, {"most_bytes": 4096}, {"most_bytes": 5000}, {"most_bytes": 511}, {"interrupt_every": 3}]:
        for settings in ways_to_read(program):
            disk().set(**faults)
            with CPU.open(program, STEPS, **settings) as runtime:
                assert_same_bits(run_steps(runtime, STEPS), resident)
                assert runtime.notices() == []
            assert disk().direct_reads > 0
            assert disk().misaligned_reads == 0


@on_faulty_disk
def test_refused_direct_io_means_buffered_reads_and_one_notice(path):
    program = load(path)
    resident = CPU.run(program, STEPS)
    for refusal in ["refuse_direct_open", "refuse_direct_read"]:
        disk().set(**{refusal: 1})
        for settings in ways_to_read(program):
            with CPU.open(program, STEPS, **settings) as runtime:
                assert_same_bits(run_steps(runtime, STEPS), resident)
                assert runtime.notices() == [f"direct I/O was refused for {path}, so reads are buffered"]
        with CPU.open(program, STEPS) as runtime:
            assert runtime.notices() == []


@on_faulty_disk
def test_a_refused_lock_is_one_notice(path):
    program = load(path)
    resident = CPU.run(program, STEPS)
    disk().set(refuse_locks=1)
    for settings in [{}, *ways_to_read(program)]:
        with CPU.open(program, STEPS, lock_memory=True, **settings) as runtime:
            assert_same_bits(run_steps(runtime, STEPS), resident)
            (notice,) = runtime.notices()
            assert "cannot lock" in notice


@on_faulty_disk
def test_a_failed_read_is_an_error_and_never_leaves_stale_weights(path):
    program = load(path)
    resident = CPU.run(program, STEPS)
    for count in [1, 4, 12]:
        for fail_every in [1, 7, 31, 101]:
            disk().set()
            failures = row = 0
            with CPU.open(program, STEPS, **slots(program, count)) as runtime:
                for step in STEPS:
                    disk().set(fail_every=fail_every, most_delay_microseconds=100, reads=disk().reads)
                    try:
                        logits = run_steps(runtime, [step])
                    except NoriaError as error:
                        assert f"cannot read {path}" in str(error)
                        assert "Input/output error" in str(error)
                        failures += 1
                        disk().fail_every = 0
                        logits = run_steps(runtime, [step])
                    assert_same_bits(logits, resident[row : row + len(logits)])
                    row += len(logits)
            assert failures > 0 or fail_every > 31


@on_faulty_disk
def test_a_failed_read_during_the_load(path):
    program = load(path)
    for mode in [LoadMode.READ, LoadMode.DIRECT]:
        disk().set(fail_every=5)
        with pytest.raises(NoriaError, match="Input/output error"):
            CPU.open(program, STEPS, load_mode=mode)


@on_faulty_disk
def test_a_cancel_does_not_wait_for_a_stalled_disk(path):
    program = load(path)
    resident = CPU.run(program, STEPS)
    with CPU.open(program, STEPS, **slots(program, 4)) as runtime:
        disk().set(stall=1)
        cancel_once_stalled(runtime.control)
        with pytest.raises(Cancelled):
            run_steps(runtime, STEPS)
        assert disk().in_flight > 0
        runtime.control.resume()
        threading.Timer(0.05, disk().set).start()
        assert_same_bits(run_steps(runtime, STEPS), resident)


@on_faulty_disk
def test_a_cancel_ends_a_load(path):
    program, control = load(path), Control()
    disk().set(most_delay_microseconds=100_000)
    cancel_once_stalled(control)
    with pytest.raises(Cancelled):
        Runtime(program, Settings(load_mode=LoadMode.READ), control)
    done, total = control.progress
    assert 0 < done < total


@on_faulty_disk
def test_no_guess_is_read_while_a_demand_waits(path):
    """With the disk stalled, only the first layer's own experts may be in flight, though there is room for all."""
    program, steps = load(path), chunked(TOKENS, [1])
    first = program.experts_ops[0]
    with CPU.open(program, steps, **slots(program, LAYERS * EXPERTS)) as runtime:
        disk().set(stall=1)
        worker = threading.Thread(target=run_steps, args=(runtime, steps))
        worker.start()
        wait_until(lambda: disk().reads >= 3 * first.used)
        time.sleep(0.2)
        started = disk().offsets[: disk().reads]
        disk().stall = 0
        worker.join()
    assert len(started) == 3 * first.used
    stacks = [range(stack.offset - 4096, stack.offset + stack.size) for stack in (first.gate, first.up, first.down)]
    assert all(any(offset in stack for stack in stacks) for offset in started)
