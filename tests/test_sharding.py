"""The ranks' shares of a program cover it exactly once, on whole blocks and heads."""

from hypothesis import given, settings
from hypothesis import strategies as st

from noria.engine.program import Matmul
from noria.models.sharding import Shard, shard_program
from noria.parallel.pmi import process_mapping
from streamed_models import load

seeded = settings(deadline=None, derandomize=True, database=None, max_examples=300)


def assert_cover(shares, total, unit):
    assert [item for span, counts in shares if counts for item in span] == list(range(total))
    assert all(span and span.start % unit == 0 and span.stop <= total for span, _ in shares)


@seeded
@given(total=st.integers(1, 3000), unit=st.sampled_from([1, 32, 256]), ranks=st.integers(1, 64))
def test_shares_cover_everything_once_and_evenly(total, unit, ranks):
    shares = [Shard(rank, ranks).of(total, unit) for rank in range(ranks)]
    assert_cover(shares, total, unit)
    assert max(len(span) for span, _ in shares) < total / ranks + unit


@seeded
@given(kv_heads=st.integers(1, 12), group=st.integers(1, 12), unit=st.integers(1, 4), ranks=st.integers(1, 40))
def test_a_share_of_heads_is_whole_groups_or_within_one(kv_heads, group, unit, ranks):
    shares = [Shard(rank, ranks).of_heads(kv_heads * group, group, unit) for rank in range(ranks)]
    assert_cover(shares, kv_heads * group, unit)
    for span, _ in shares:
        assert span[0] // group == span[-1] // group or span.start % group == span.stop % group == 0


def test_nine_heads_in_three_groups():
    def sizes(ranks):
        return [len(Shard(rank, ranks).of_heads(9, 3, 1).span) for rank in range(ranks)]

    assert (sizes(2), sizes(3), sizes(4)) == ([6, 3], [3, 3, 3], [2, 1, 3, 3])


def test_only_norms_and_routers_are_held_twice(tiny_gguf):
    def matrix_bytes(program):
        return sum(weight.size for weight in program.weights if weight.rows > 1 and "gate_inp" not in weight.name)

    for family in ("llama", "mixtral"):
        whole = load(tiny_gguf(family, "Q8_0", tied=True, biases=True))
        shares = [shard_program(whole, Shard(rank, 2)) for rank in range(2)]
        assert sum(map(matrix_bytes, shares)) == matrix_bytes(whole)
        assert not any(op.biases for op in shares[1].ops if isinstance(op, Matmul) and op.summed)


def test_the_process_mapping_names_each_ranks_host():
    assert process_mapping(["b", "b", "a", "b"]) == "(vector,(0,1,2),(1,1,1),(0,1,1))"
