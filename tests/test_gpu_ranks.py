"""Ranks on emulated GPUs: sums through the host, and through a mock of NCCL and RCCL that each plug-in carries."""

import numpy as np
import pytest

from conformance.harness import Backend, assert_same_bits, chunked, row_errors, run_steps
from gpu_plugins import EMULATED, plugin_names, plugin_path
from noria.errors import Cancelled
from ranked import on_ranks
from streamed_models import CPU, TOKENS, load

EMULATED_HERE = [name for name in plugin_names() if name in EMULATED]
STEPS = chunked(TOKENS, [3, 1])


@pytest.fixture(params=EMULATED_HERE[-1:])
def gpu(request, tmp_path, monkeypatch):
    plugin_path(request.param)
    monkeypatch.setenv("NORIA_MOCK_NCCL_FOLDER", str(tmp_path))
    return Backend(gpu=request.param)


@pytest.fixture
def model(tiny_gguf):
    return tiny_gguf("mixtral", "Q8_0", layers=1, experts=4)


@pytest.mark.parametrize("ranks", [3])
@on_ranks
def test_nccl_gives_the_bits_of_sums_through_the_host(ranks, gpu, model, tmp_path):
    program, steps = load(model, lookahead=False), chunked(TOKENS, [173, 1, 3])  # sums both large and small
    staged = ranks.run(program, steps, gpu)
    assert np.median(row_errors(staged, CPU.run(program, steps))) < 0.1
    assert not any(tmp_path.iterdir())
    assert_same_bits(ranks.run(program, steps, gpu, nccl_library=str(plugin_path(gpu.gpu))), staged)
    assert any(tmp_path.iterdir())


@pytest.mark.parametrize("ranks", [2])
@on_ranks
def test_a_cancel_leaves_the_gpus_in_step_and_streaming_changes_nothing(ranks, gpu, model):
    program = load(model)
    expected = ranks.run(program, STEPS, gpu)
    settings = {"nccl_library": str(plugin_path(gpu.gpu)), "gpu_expert_cache_bytes": 200 << 10}
    with ranks.open(program, STEPS, gpu, **settings) as runtime:
        runtime.control.cancel()
        with pytest.raises(Cancelled):
            run_steps(runtime, STEPS)
        runtime.control.resume()
        assert_same_bits(run_steps(runtime, STEPS), expected)


@pytest.fixture
def refusing(monkeypatch):
    monkeypatch.setenv("NORIA_MOCK_NCCL_REFUSE", "1")


@pytest.mark.usefixtures("refusing")
@pytest.mark.parametrize("ranks", [2])
@on_ranks
def test_a_missing_or_refusing_library_means_the_host_and_one_notice(ranks, gpu, model):
    program, mock = load(model, lookahead=False), str(plugin_path(gpu.gpu))
    expected = ranks.run(program, STEPS, gpu)
    for libraries, cause in [([mock, "absent.so"], "rank 1: absent.so"), ([mock, mock], "invalid usage")]:
        with ranks.open(program, STEPS, gpu, nccl_library=libraries) as runtime:
            assert_same_bits(run_steps(runtime, STEPS), expected)
            [notice] = runtime.notices()
            assert "through the host" in notice
            assert cause in notice
