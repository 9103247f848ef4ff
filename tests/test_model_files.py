"""-m as a user meets it: folders and their cached conversions, and files that cannot run."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from noria.errors import NoriaError, UsageError
from noria.files.gguf_reader import ModelFile
from noria.files.locate import locate_model
from test_convert import Notices
from tiny_models import TinyModel, random_tensor

# Sends itself a signal once the header and some weights are written.
STOPPED_CONVERSION = """
import os, sys
from noria.__main__ import main
from noria.files.convert.encode import Piece
stop, encode = int(sys.argv.pop(1)), Piece.encode
def encode_or_stop(piece):
    if piece.source.name == "model.layers.1.mlp.up_proj.weight":
        os.kill(os.getpid(), stop)
    return encode(piece)
Piece.encode = encode_or_stop
main()
"""


def locate(path, quant=None):
    return locate_model(path, None, quant, False, Notices())


@pytest.fixture
def folder(tmp_path):
    return TinyModel().write_folder(tmp_path / "checkpoint")


def test_a_folder_is_converted_again_only_when_it_changes(folder, tmp_path):
    path = locate(folder)
    written, content = path.stat().st_ctime_ns, path.read_bytes()
    assert locate(folder).stat().st_ctime_ns == written
    assert locate(folder, "f16") != path
    shutil.copy2(TinyModel(seed=1).write_folder(tmp_path / "other") / "model.safetensors", folder)
    assert locate(folder).read_bytes() != content


@pytest.mark.parametrize("damage", ["cut", "deleted", "record"])
def test_a_damaged_conversion_is_made_again(folder, damage):
    path = locate(folder)
    content = path.read_bytes()
    if damage == "deleted":
        path.unlink()
    else:
        os.truncate(path if damage == "cut" else path.with_suffix(".json"), 20)
    assert locate(folder).read_bytes() == content


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_an_interrupted_conversion_leaves_no_model(folder, isolated_caches, stop):
    command = [sys.executable, "-c", STOPPED_CONVERSION, str(int(stop)), "info", "-m", folder]
    result = subprocess.run(command, capture_output=True, timeout=120)
    assert result.returncode == (130 if stop == signal.SIGINT else -stop), result.stderr
    assert not list(isolated_caches.rglob("*.gguf"))
    ModelFile.open(locate(folder))
    assert not list(isolated_caches.rglob("*.partial"))


def test_a_folder_of_ggufs(tiny_gguf, tmp_path):
    with pytest.raises(NoriaError, match="neither"):
        locate(tmp_path)
    shutil.copy(tiny_gguf(), tmp_path / "a.gguf")
    assert locate(tmp_path) == tmp_path / "a.gguf"
    with pytest.raises(UsageError, match="--quant"):
        locate(tmp_path, "q4_0")
    shutil.copy(tiny_gguf(), tmp_path / "b.gguf")
    with pytest.raises(NoriaError, match=r"a\.gguf, b\.gguf"):
        locate(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "mamba"),
        ({"metadata": {"llama.rope.dimension_sections": [8, 8]}}, "rope.dimension_sections"),
        ({"tensors": {"blk.0.ssm_a": np.ones(4)}}, "blk.0.ssm_a"),
        ({"tensors": {"output.weight": random_tensor("F32", (320, 128))._replace(type="I32")}}, "I32"),
    ],
)
def test_info_describes_a_model_that_cannot_run(noria, tiny_gguf, changes, cause):
    path = tiny_gguf(**changes)
    assert cause in noria.error("-m", path, "-p", "hi")
    result = noria.run("info", "-m", path)
    assert "tiny llama" in result.stdout
    assert cause in result.stdout + result.stderr


def test_an_end_token_outside_the_vocabulary(noria, tiny_gguf):
    path = tiny_gguf(metadata={"tokenizer.ggml.eos_token_id": 320})
    assert "eos_token_id" in noria.error("-m", path, "-p", "hi")


@pytest.mark.parametrize("type", ["F32", "Q8_0"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_nan_in_the_weights_is_an_error(noria, tiny_gguf, family, type):
    path = tiny_gguf(family, type, tensors={"blk.0.ffn_norm.weight": np.where(np.arange(128) == 7, np.nan, 1)})
    assert "NaN" in noria.error("-m", path, "-p", "hi", "--temp", "0" if family == "llama" else "0.8")
