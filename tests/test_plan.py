"""The memory plan, for a model that is only described: 32 GiB of experts beside a few small weights."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noria.engine import machine
from noria.engine.plan import STREAMED_ROWS, PlanRequest, plan_memory
from noria.engine.program import Experts, Route
from noria.errors import NoriaError, UsageError
from streamed_models import LAYERS, load, write_uneven_model

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_uneven_model(tmp_path_factory.mktemp("plan") / "uneven.gguf")


@pytest.fixture(scope="module")
def large(path):
    def enlarge(op):
        factor = 32 * GIB // LAYERS // (op.expert_bytes * op.gate.experts)
        stacks = {name: getattr(op, name) for name in ("gate", "up", "down")}
        return replace(op, **{n: replace(w, size=w.size * factor, experts=1024) for n, w in stacks.items()})

    program = load(path)
    ops = [enlarge(op) if isinstance(op, Experts) else op for op in program.ops]
    return replace(program, ops=ops, context_length=1 << 20)


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(machine, "available_memory", lambda ranks=1: size // ranks)


def guesses(plan):
    return sum(isinstance(op, Route) for op in plan.program.ops) - LAYERS


def test_a_model_that_fits_is_resident_and_makes_no_guesses(large, free):
    free(48 * GIB)
    plan = plan_memory(large, PlanRequest())
    assert (plan.streams, plan.host.expert_cache, guesses(plan), plan.notices) == (False, 0, 0, [])


def test_a_model_that_does_not_fit_streams_within_what_is_free(large, free):
    free(24 * GIB)
    plan = plan_memory(large, PlanRequest())
    assert (plan.streams, plan.rows, guesses(plan), plan.notices) == (True, STREAMED_ROWS, LAYERS - 1, [])
    assert 20 * GIB < plan.host.expert_cache < plan.host.total < 24 * GIB


def test_local_ranks_share_what_is_free(large, free):
    free(48 * GIB)
    assert plan_memory(large, PlanRequest(local_ranks=4)).host.total < 12 * GIB


def test_options_override_the_choice(large, free):
    free(48 * GIB)
    assert plan_memory(large, PlanRequest(stream_experts="on")).cached_share == 1
    assert plan_memory(large, PlanRequest(expert_cache=GIB)).host.expert_cache == GIB
    free(8 * GIB)
    plan = plan_memory(large, PlanRequest(stream_experts="off"))
    assert not plan.streams
    assert "more memory than is free" in plan.notices[0]


@settings(deadline=None, derandomize=True, database=None)
@given(
    memory=st.integers(MIB, 40 * GIB),
    context=st.none() | st.integers(1, 1 << 20),
    rows=st.none() | st.integers(1, 8192),
    outputs=st.integers(1, 64),
)
def test_a_plan_stays_under_memory_or_names_a_size_that_works(large, memory, context, rows, outputs):
    request = PlanRequest(memory=memory, context=context, rows=rows, outputs=outputs)
    try:
        plan = plan_memory(large, request)
    except NoriaError as error:
        memory = int(re.search(r"--memory is too small.* (\d+)M at least", str(error))[1]) * MIB
        plan = plan_memory(large, replace(request, memory=memory))
    assert plan.host.total <= memory
    assert plan.outputs <= plan.rows <= plan.context == (context or plan.context)


@pytest.mark.parametrize(
    "options", [{"stream_experts": "off", "expert_cache": GIB}, {"expert_cache": 0}, {"memory": 0}], ids=str
)
def test_contradictions_are_wrong_usage(large, options):
    with pytest.raises(UsageError):
        plan_memory(large, PlanRequest(**options))


def test_a_dense_model_has_nothing_to_stream(tiny_gguf):
    plan = plan_memory(load(tiny_gguf("llama")), PlanRequest(expert_cache=GIB))
    assert (plan.streams, plan.notices) == (False, ["the model has no experts to stream"])


def test_the_stated_minimum_gives_the_resident_reply_with_drafts_too(noria, path):
    command = ["-m", path, "--raw", "-p", "one two one two one", "-n", 24, "--ignore-eos", "--temp", 0, "--json"]
    least = re.search(r"minimum is (\w+)", noria.error(*command, "--expert-cache", "1K", code=2))[1]
    resident = json.loads(noria(*command, "--logprobs", 2).stdout)
    result = noria(*command, "--logprobs", 2, "--expert-cache", least, "--pld", "-v")
    streamed = json.loads(result.stdout)
    assert streamed["logprobs"] == resident["logprobs"]
    assert resident["stats"]["bytes_read"] == 0
    assert min(streamed["stats"][name] for name in ("expert_misses", "bytes_read", "stalled_seconds")) > 0
    assert re.search(r"hits, \d+ misses .* read, stalled", result.stderr)


def test_info_and_bench_take_the_streaming_options(noria, path):
    plan = json.loads(noria("info", "-m", path, "--expert-cache", "200K", "--json").stdout)["plan"]
    assert (plan["stream_experts"], plan["host"]["expert_cache"]) == (True, 200 << 10)
    rows = json.loads(noria("bench", "-m", path, "-p", 0, "-n", 40, "--expert-cache", "100K,1G", "-o", "json").stdout)
    assert rows[0]["expert_misses"] > rows[1]["expert_misses"]
