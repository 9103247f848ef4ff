"""-hf and the default model, against a hub on loopback."""

import json
import os
import resource
import signal
import subprocess

import pexpect
import pytest

from mock_hub import MockHub
from noria.errors import NoriaError
from noria.files.choose import choose_model, gguf_models
from noria.files.locate import DEFAULT_MODELS_SYSTEM_MESSAGE, DEFAULT_REPO
from tiny_models import TinyModel

PROMPT = ["-p", "the thing", "-n", "6", "--temp", "0", "--ignore-eos", "--json"]


@pytest.fixture
def hub(monkeypatch):
    with MockHub() as server:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return TinyModel().write_folder(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    TinyModel(type="Q4_0").write_gguf(folder / "tiny-Q4_0.gguf")
    (folder / "Q8_0").mkdir()
    TinyModel(type="Q8_0", seed=1).write_gguf(folder / "Q8_0/tiny-Q8_0.gguf", split_max_tensors=12)
    return folder


def reply(noria, *model):
    return json.loads(noria(*model, *PROMPT).stdout)["token_ids"]


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_the_default_model_is_fetched_once_and_then_needs_no_hub(noria, hub, checkpoint, tmp_path):
    hub.publish(DEFAULT_REPO, checkpoint, {"onnx/model.onnx": b"x", "pytorch_model.bin": b"x"})
    assert "--offline" in noria.error("--offline", *PROMPT)
    first = reply(noria)
    assert sorted(hub.downloads()) == sorted(os.listdir(checkpoint))
    hub.requests.clear()
    assert reply(noria) == reply(noria, "-m", checkpoint, "-sys", DEFAULT_MODELS_SYSTEM_MESSAGE) == first
    assert reply(noria, "--raw") == reply(noria, "-m", checkpoint, "--raw")
    noria("--offline", "--quant", "hybrid-int4", *PROMPT)
    assert not hub.requests


def test_a_gguf_repository(noria, hub, ggufs):
    hub.publish("a/b", ggufs)
    assert reply(noria, "-hf", "a/b") == reply(noria, "-m", ggufs / "tiny-Q4_0.gguf")
    assert hub.downloads() == ["tiny-Q4_0.gguf"]
    assert reply(noria, "-hf", "https://huggingface.co/a/b:q8_0") == reply(noria, "-m", ggufs / "Q8_0")
    assert len(hub.downloads()) == 3


def test_a_terminal_shows_the_download(noria, hub, ggufs):
    hub.publish("a/b", ggufs)
    program, *arguments = noria.command("info", "-hf", "a/b")
    terminal = pexpect.spawn(program, arguments, timeout=60, dimensions=(24, 120))
    terminal.expect(r"tiny-Q4_0\.gguf.*100%")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a/absent", "no model a/absent"),
        ("a/gated", "gated"),
        ("a/ggufs:Q6_K", "tiny-Q4_0.gguf"),
        ("a/empty", "neither a GGUF"),
        ("a/page", "HTML"),
    ],
)
def test_what_cannot_be_fetched_is_explained(noria, hub, ggufs, name, cause):
    hub.publish("a/ggufs", ggufs)
    hub.repos |= {
        "a/gated": {"m.gguf": b"x"},
        "a/empty": {"README.md": b"x"},
        "a/page": {"m.gguf": b"<!DOCTYPE html>" * 9},
    }
    hub.gated.add("a/gated")
    assert cause in noria.error("info", "-hf", name)


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(noria, hub, tmp_path):
    hub.publish("a/b", TinyModel().write_folder(tmp_path, {"model_type": "mamba"}))
    assert "mamba" in noria.error("info", "-hf", "a/b")
    assert "model.safetensors" not in hub.downloads()


def test_earlier_downloads_serve_while_the_hub_is_down(noria, hub, checkpoint):
    hub.publish("a/b", checkpoint)
    noria("info", "-hf", "a/b")
    hub.broken = True
    assert "out of reach" in noria("info", "-hf", "a/b:f16").stderr
    assert hub.url in noria.error("info", "-hf", "a/other")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_an_interrupted_download_is_not_taken_for_whole(noria, hub, ggufs, stop):
    hub.publish("a/b", ggufs)
    hub.stalled_file = "Q8_0/tiny-Q8_0-00002-of-00002.gguf"
    with subprocess.Popen(noria.command("info", "-hf", "a/b:Q8_0"), stderr=subprocess.PIPE) as process:
        assert hub.stalling.wait(60)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert hub.stalled_file in noria.error("info", "-hf", "a/b:Q8_0", "--offline")
    hub.stalled_file = None
    noria("info", "-hf", "a/b:Q8_0")


def test_a_download_that_fills_the_disk(noria, hub, checkpoint):
    hub.publish("a/b", checkpoint)
    message = noria.error("info", "-hf", "a/b", preexec_fn=limit_file_size)
    assert "File too large" in message
    assert os.environ["HF_HOME"] in message
    noria("info", "-hf", "a/b")


def test_two_first_runs_share_one_download(noria, hub, checkpoint):
    hub.publish("a/b", checkpoint)
    runs = [subprocess.Popen(noria.command("info", "-hf", "a/b"), stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [run.wait(120) for run in runs] == [0, 0]
    assert hub.downloads().count("model.safetensors") == 1


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("q4_k", "m.Q4_K.gguf"),
        ("UD-IQ1_S", "UD-IQ1_S/m-UD-IQ1_S-00001-of-00002.gguf"),
        ("F16", "m-f16.gguf"),
        ("m-bf16.gguf", "m-bf16.gguf"),
        ("Q2_K", None),
    ],
)
def test_a_tag_chooses_among_a_repositorys_files(tag, chosen):
    shards = [f"UD-IQ1_S/m-UD-IQ1_S-0000{number}-of-00002.gguf" for number in (2, 1)]
    names = ["m-Q4_K_M.gguf", "m.Q4_K.gguf", "m-bf16.gguf", "m-f16.gguf", "mmproj-F16.gguf", "README.md", *shards]
    assert choose_model(gguf_models(names), tag, "a/b") == chosen


def test_an_ambiguous_tag_lists_the_choices():
    with pytest.raises(NoriaError, match=r"big-Q8_0\.gguf, small-Q8_0\.gguf"):
        choose_model(gguf_models(["small-Q8_0.gguf", "big-Q8_0.gguf"]), "Q8_0", "a/b")
