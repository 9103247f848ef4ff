"""Choosing a device, its self-test, and placement, with the emulated plug-in standing in for a card."""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from conformance.harness import Backend, chunked, run_steps
from gpu_plugins import ROOT, plugin_names, plugin_path
from noria.engine import devices
from noria.engine.binding import LIBRARY_FOLDER
from noria.engine.program import Experts, Place
from noria.engine.runtime import Runtime, Settings
from noria.errors import NoriaError, UsageError
from noria.files.gguf_reader import ModelFile
from noria.models import build_program


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A library folder with no plug-ins."""
    for name in ("libnoria.so", "declarations.py"):
        (tmp_path / name).symlink_to(LIBRARY_FOLDER / name)
    monkeypatch.setattr(devices, "LIBRARY_FOLDER", tmp_path)
    return tmp_path


@pytest.fixture
def emulated():
    if "hopper" not in plugin_names():
        pytest.skip("NORIA_TEST_GPUS leaves out hopper")
    return plugin_path("hopper")


@pytest.fixture
def card(folder, emulated):
    """A CUDA plug-in that works until $FAULT is set."""
    plugin = folder / "libnoria-cuda.so"
    flags = ["-shared", "-fPIC", f"-I{ROOT / 'native'}", f'-DWRAPPED_PLUGIN="{emulated}"', "-ldl"]
    source = Path(__file__).with_name("faulty_plugin.c")
    subprocess.run([*shlex.split(os.environ.get("CC", "cc")), source, "-o", plugin, *flags], check=True)
    return plugin


@pytest.fixture
def self_tests(monkeypatch):
    """The devices tested so far; each passes at once."""
    tested = []
    monkeypatch.setattr(devices, "_run_self_test", tested.append)
    return tested


def select(choice):
    notices = []
    return devices.select_gpu(choice, notices.append), notices


@pytest.mark.parametrize("choice", ["", "gpu", "cuda:", "cuda:-1", "cuda:0,1", "cpu:0", "-1", "٣", "9" * 30])
def test_a_malformed_choice_is_wrong_usage(choice):
    with pytest.raises(UsageError, match="--device must be"):
        select(choice)


def test_without_plug_ins_auto_is_quietly_the_cpu(folder):
    assert select("auto") == select("CPU") == (None, [])
    assert list(devices.list_gpus()) == []


@pytest.mark.parametrize(("choice", "vendor"), [("cuda", "cuda"), ("rocm:1", "rocm"), ("0", "cuda")])
def test_naming_a_back_end_that_is_not_built(folder, choice, vendor):
    with pytest.raises(NoriaError, match=f"no {vendor} back end"):
        select(choice)


def test_a_plug_in_that_does_not_load(folder):
    (folder / "libnoria-rocm.so").write_text("not a library")
    gpu, [notice] = select("auto")
    assert gpu is None
    assert "cannot use rocm:0" in notice
    assert "using the CPU" in notice
    with pytest.raises(NoriaError, match="cannot use rocm:0"):
        select("rocm")


def test_every_way_to_name_a_card(card, self_tests):
    assert select("cpu") == (None, [])
    [listed] = devices.list_gpus()
    assert not self_tests
    for choice in ("auto", "cuda", "CUDA:0", "0"):
        gpu, _ = select(choice)
        assert (gpu.plugin, gpu.index, gpu.name) == (card, 0, listed.name)
        assert 0 < gpu.free_bytes <= gpu.total_bytes
    with pytest.raises(NoriaError, match="cannot use cuda:7"):
        select("7")


def test_auto_goes_on_to_the_next_vendor(folder, emulated, self_tests):
    (folder / "libnoria-cuda.so").write_text("not a library")
    (folder / "libnoria-rocm.so").symlink_to(emulated)
    assert select("auto")[0].vendor == "rocm"


def test_a_sound_card_passes_once(card):
    gpu, [notice] = select("auto")
    assert gpu.plugin == card
    assert "checking cuda:0" in notice
    assert select("auto")[1] == []


def test_a_new_build_is_tested_again(card, self_tests):
    select("auto")
    select("auto")
    os.utime(card, (1, 1))
    select("auto")
    assert len(self_tests) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(card, self_tests, monkeypatch):
    monkeypatch.setenv("NORIA_CACHE", str(card / "not-a-folder"))
    gpu, notices = select("auto")
    assert gpu.plugin == card
    assert "will run again" in notices[-1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong type", "with Q5_0 weights its results differ"),
        ("wrong rope", "its results differ"),
        ("refusal", "out of device memory"),
        ("crash", "signal 9"),
        ("hang", "did not finish"),
    ],
)
def test_a_faulty_card_is_reported_and_not_used(card, monkeypatch, fault, message):
    monkeypatch.setenv("FAULT", fault)
    if fault == "hang":
        monkeypatch.setattr(devices, "SELF_TEST_SECONDS", 1)
    gpu, notices = select("auto")
    assert gpu is None
    assert message in notices[-1]
    assert "using the CPU" in notices[-1]


def test_a_named_card_that_fails_is_an_error_each_time(card, monkeypatch):
    monkeypatch.setenv("FAULT", "refusal")
    for _ in range(2):
        with pytest.raises(NoriaError, match="failed its self-test: out of device memory"):
            select("cuda")


@pytest.fixture
def program(tiny_gguf):
    return build_program(ModelFile.open(tiny_gguf("qwen3moe", layers=3)), lookahead=True)


@pytest.mark.parametrize(("count", "layers"), [(0, []), (1, [2]), (2, [1, 2]), (99, [0, 1, 2]), (-1, [0, 1, 2])])
def test_the_last_layers_go_to_the_gpu(program, count, layers):
    ops = devices.place(program, count).ops
    assert [op.place == Place.GPU for op in ops] == [op.layer in layers for op in ops]


def test_cpu_moe_keeps_only_the_experts_on_the_cpu(program):
    ops = devices.place(program, cpu_moe=True).ops
    assert [op.place == Place.CPU for op in ops] == [isinstance(op, Experts) for op in ops]


@pytest.mark.parametrize("gpu", plugin_names())
@pytest.mark.parametrize(("count", "cpu_moe"), [(1, False), (2, True), (None, True), (None, False)])
def test_every_placement_agrees_with_the_cpu(program, gpu, count, cpu_moe):
    steps = chunked(range(40, 63), [20, 1, 2])
    settings = Settings(max_rows=20, max_outputs=20, max_pages=1, gpu_plugin=plugin_path(gpu))
    with Runtime(devices.place(program, count, cpu_moe), settings) as runtime:
        assert runtime.page_bytes == program.page_bytes
        np.testing.assert_allclose(run_steps(runtime, steps), Backend().run(program, steps), rtol=0, atol=0.03)
