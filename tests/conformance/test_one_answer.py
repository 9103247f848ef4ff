"""A row's logits are the same bits however the work is arranged. On a GPU that holds for narrow steps."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.harness import Backend, assert_same_bits, chunked, run_steps
from conformance.reference import Reference
from noria.engine.program import Buffer, Embed, Matmul
from noria.engine.runtime import NARROW_ROWS, LoadMode, Repack, Span, cpu_tiers
from noria.engine.synthetic import TYPES, probe_program

TOKENS = np.random.default_rng(0).integers(0, 67, 1200).tolist()
MIXED = ["Q4_K", "Q8_0", "F16"]


def splits(total, size):
    return [min(size, total - start) for start in range(0, total, size)]


def widest(backend, total):
    return splits(total, NARROW_ROWS if backend.gpu else total)


@pytest.fixture
def program(sketch):
    return probe_program(sketch, MIXED)


@pytest.mark.parametrize("type_name", TYPES)
def test_a_whole_layer_follows_the_reference(backend, sketch, type_name):
    program, steps = probe_program(sketch, [type_name]), chunked(TOKENS, [18, 1, 2])
    reference = Reference(program)
    expected = np.vstack([reference.step(step) for step in steps])
    errors = np.linalg.norm(backend.run(program, steps) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.05


@pytest.mark.parametrize("type_name", TYPES)
def test_batch_splits(backend, sketch, type_name):
    program = probe_program(sketch, [type_name])
    sizes = [1, 2, 3, 1, 9] if backend.emulated else [1, 2, 3, 4, 5, 7, 8, 9, 13, 11, 1, 1, 16]
    sizes += [] if backend.gpu else [17, 33]
    whole = backend.run(program, chunked(TOKENS, widest(backend, sum(sizes))))
    assert_same_bits(backend.run(program, chunked(TOKENS, sizes)), whole)


def test_tiles_of_a_long_step(backend, sketch):
    if backend.emulated:
        pytest.skip("too slow under emulation")
    program, total = probe_program(sketch, ["Q8_0"]), len(TOKENS)
    whole = backend.run(program, chunked(TOKENS, widest(backend, total)))
    sizes = [*splits(total - 3, 7 if backend.gpu else 301), 1, 1, 1]
    assert_same_bits(backend.run(program, chunked(TOKENS, sizes)), whole)


@pytest.mark.parametrize("tier", cpu_tiers())
@pytest.mark.parametrize("type_name", TYPES)
def test_layouts_and_threads(sketch, tier, type_name):
    program, steps = probe_program(sketch, [type_name]), chunked(TOKENS, [70, 1, 3])
    expected = Backend(tier, Repack.OFF).run(program, steps, threads=1)
    for repack, threads in [(Repack.ON, 1), (Repack.OFF, 3), (Repack.ON, 7), (Repack.AUTO, 2)]:
        assert_same_bits(Backend(tier, repack).run(program, steps, threads=threads), expected)


@pytest.mark.parametrize("tier", cpu_tiers())
def test_threads_over_a_long_context(sketch, tier):
    """With more threads than heads, it is tempting to split a row's positions between them."""
    program, steps = probe_program(sketch, ["Q8_0"]), chunked(TOKENS, [650, 1, 1, 4])
    assert_same_bits(Backend(tier).run(program, steps, threads=9), Backend(tier).run(program, steps, threads=1))


def test_ways_of_loading(backend, program):
    steps = chunked(TOKENS, [3, 1])
    expected = backend.run(program, steps)
    for mode in (LoadMode.READ, LoadMode.DIRECT):
        assert_same_bits(backend.run(program, steps, load_mode=mode), expected)


def test_roomier_limits_and_profiling(backend, program):
    steps = chunked(TOKENS, [5, 1])
    roomy = backend.run(program, steps, max_rows=700, max_outputs=40, max_sequences=9, max_pages=3000, profile=True)
    assert_same_bits(roomy, backend.run(program, steps))


def test_neighbours_and_pages(backend, program):
    crowd = 4 if backend.gpu else 70
    alone = backend.run(program, chunked(TOKENS, [6, 1, 1]))
    steps = [
        [Span(TOKENS[100 : 100 + crowd], 0, [0, 1], 0), Span(TOKENS[:6], 0, [4], 6), Span([3, 4], 0, [2], 0)],
        [Span(TOKENS[6:7], 6, [4]), Span([9], crowd, [0, 1], 0)],
        [Span([1, 2, 3], 2, [2], 0), Span([8], crowd + 1, [0, 1], 0), Span(TOKENS[7:8], 7, [4])],
    ]
    assert_same_bits(backend.run(program, steps), alone)


def test_fewer_outputs(backend, program):
    [[span]] = chunked(TOKENS, [9 if backend.gpu else 40])
    assert_same_bits(backend.run(program, [[span._replace(outputs=1)]]), backend.run(program, [[span]])[-1:])


def test_rollback_of_a_rejected_draft(backend, sketch):
    program = probe_program(sketch, ["Q4_0"])
    prompt, rest = chunked(TOKENS, [60]), chunked(TOKENS[62:], [1, 1, 1, 2], position=62)
    plain = backend.run(program, prompt + chunked(TOKENS[60:], [1, 1], position=60) + rest)
    draft = chunked(TOKENS[60:62] + TOKENS[200:210], [12], position=60)
    drafted = backend.run(program, prompt + draft + rest)
    assert_same_bits(np.delete(drafted, range(62, 72), axis=0), plain)


def test_a_saved_page_resumes_elsewhere(backend, program):
    prompt, [[rest]] = chunked(TOKENS, [7]), chunked(TOKENS[7:], [2], position=7)
    with backend.open(program, [*prompt, [rest]]) as runtime:
        run_steps(runtime, prompt)
        page = runtime.read_page(0)
        expected = run_steps(runtime, [[rest]])
    moved = [[rest._replace(pages=[5])]]
    with replace(backend, repack=Repack.OFF).open(program, moved, threads=1) as runtime:
        runtime.write_page(5, page)
        assert_same_bits(run_steps(runtime, moved), expected)


@pytest.mark.parametrize("tier", cpu_tiers())
@pytest.mark.parametrize(("columns", "last_is_exact"), [(256, True), (992, True), (77, True), (256, False)])
def test_floats_that_fit_halves_are_repacked_without_a_change(sketch, tier, columns, last_is_exact):
    values = sketch.random.normal(size=(37, columns)).astype(np.float32)
    values.view(np.uint32).ravel()[: None if last_is_exact else -1] &= 0xFFFF0000
    table, rows = sketch.exact(values), Buffer("rows", columns)
    sketch.add(Embed(output=rows, table=table))
    sketch.add(Matmul(input=rows, output=Buffer("products", 37), norm=sketch.norm(columns), weights=(table,)))
    program, steps = sketch.program(), chunked(range(37), [1, 3, 9, 24])
    assert_same_bits(Backend(tier, Repack.ON).run(program, steps), Backend(tier, Repack.OFF).run(program, steps))
