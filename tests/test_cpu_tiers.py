"""An older processor gets a lower tier, never an illegal instruction."""

import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

from conformance.harness import Backend, assert_same_bits, chunked
from noria.engine.runtime import Runtime, Settings, cpu_tiers
from noria.errors import NoriaError
from noria.files.gguf_reader import ModelFile
from noria.models import build_program

# NumPy needs a newer processor than Noria does, so this stays clear of it.
RUN_A_MODEL = """
import json, sys
from noria.engine.runtime import Repack, Runtime, Settings, Span, cpu_tiers
from noria.files.gguf_reader import ModelFile
from noria.models import build_program
program = build_program(ModelFile.open(sys.argv[1]))
logits = b""
for repack in Repack.OFF, Repack.ON:
    with Runtime(program, Settings(max_outputs=20, repack=repack)) as runtime:
        for span in Span(range(20), 0, [0], 20), Span([20], 20, [0]):
            logits += runtime.step([span]).buffer()
print(json.dumps({"tiers": cpu_tiers(), "logits": logits.hex()}))
"""

needs_qemu = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86-64"
)


def run_on(processor, model):
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", RUN_A_MODEL, model]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@needs_qemu
@pytest.mark.parametrize(
    ("processor", "tiers"),
    [
        ("Nehalem", ["portable"]),
        ("SandyBridge", ["portable"]),  # AVX, but not AVX2
        ("Haswell,-fma", ["portable"]),
        ("Haswell", ["avx2", "portable"]),
    ],
)
def test_an_old_processor_gets_a_lower_tier(processor, tiers, tiny_gguf, monkeypatch):
    monkeypatch.delenv("NORIA_ISA", raising=False)
    model = tiny_gguf("qwen3moe", "Q4_K", layers=1)
    result = run_on(processor, model)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["tiers"] == tiers
    tier = tiers[0] if tiers[0] in cpu_tiers() else "portable"
    expected = Backend(tier).run(build_program(ModelFile.open(model)), chunked(range(21), [20, 1]))
    for logits in np.frombuffer(bytes.fromhex(report["logits"]), np.float32).reshape(2, *expected.shape):
        # The C library's sine and exponential may round differently on another processor.
        assert np.median(np.abs(logits - expected)) < 0.03 * expected.std()


@needs_qemu
def test_forcing_a_tier_that_the_processor_lacks_is_an_error(tiny_gguf, monkeypatch):
    monkeypatch.setenv("NORIA_ISA", "avx512")
    result = run_on("Haswell", tiny_gguf("llama"))
    assert result.returncode == 1
    assert "NoriaError" in result.stderr.splitlines()[-1]
    assert "avx512" in result.stderr.splitlines()[-1]


def test_noria_isa_chooses_the_tier(tiny_gguf, monkeypatch):
    program, steps = build_program(ModelFile.open(tiny_gguf("llama"))), chunked(range(5), [5])
    monkeypatch.setenv("NORIA_ISA", "portable")
    assert_same_bits(Backend().run(program, steps), Backend("portable").run(program, steps))
    monkeypatch.setenv("NORIA_ISA", "sse9")
    with pytest.raises(NoriaError, match="sse9"):
        Runtime(program, Settings())
