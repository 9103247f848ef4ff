"""Which GPU plug-ins a build makes. Scripts stand in for the vendors' tools."""

import os
import runpy
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def script():
    return runpy.run_path(str(ROOT / "build.py"))["main"].__globals__


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("NORIA_CUDA", "NORIA_ROCM"):
        monkeypatch.delenv(variable, raising=False)

    def install(name, prints="", status=0):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '{prints}'\nexit {status}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    return install


@pytest.fixture
def installed(script, tool, tmp_path):
    """The plug-ins of an install, where the compilers are those on PATH and only `broken` ones fail."""

    def plugins(broken=False):
        def build(options):
            if broken and (options.cuda or options.rocm):
                raise subprocess.CalledProcessError(1, "ninja")
            return tmp_path

        compilers = {"cuda": tmp_path / "nvcc", "rocm": tmp_path / "hipcc"}
        script["build"] = build
        script["find_gpu_compiler"] = lambda vendor: str(compilers[vendor]) if compilers[vendor].exists() else None
        return [path.name for path in script["build_for_install"]() if path.name.startswith("libnoria-")]

    return plugins


def test_a_plug_in_needs_both_the_toolkit_and_a_card(tool, installed):
    tool("nvidia-smi", "8.6\\n")
    tool("hipcc")
    tool("rocm_agent_enumerator", "gfx000\\n")
    assert installed() == []
    tool("nvcc")
    assert installed() == ["libnoria-cuda.so"]
    tool("nvidia-smi", "could not communicate with the driver", status=9)
    tool("rocm_agent_enumerator", "gfx000\\ngfx90a\\n")
    assert installed() == ["libnoria-rocm.so"]


def test_only_a_plug_in_that_was_asked_for_can_fail_the_install(tool, installed, monkeypatch, capsys):
    tool("nvidia-smi", "8.6\\n")
    tool("nvcc")
    assert installed(broken=True) == []
    assert "cuda plug-in did not compile" in capsys.readouterr().err
    monkeypatch.setenv("NORIA_CUDA", "none")
    assert installed() == []
    monkeypatch.setenv("NORIA_CUDA", "sm_80")
    with pytest.raises(subprocess.CalledProcessError):
        installed(broken=True)


def test_targets(script, tool):
    nvcc = tool("nvcc", "sm_75\\nsm_80\\nsm_90\\n")
    assert script["choose_targets"]("cuda", nvcc, "all") == ["sm_75", "sm_80", "sm_90a"]
    with pytest.raises(script["BuildError"], match="no cuda GPU"):
        script["choose_targets"]("cuda", nvcc, "native")
    tool("nvidia-smi", "9.0\\n12.0\\n9.0\\n")
    assert script["choose_targets"]("cuda", nvcc, "native") == ["sm_120", "sm_90a"]
    with pytest.raises(script["BuildError"], match="'gfx90a' is not a cuda target"):
        script["choose_targets"]("cuda", nvcc, "sm_80,gfx90a")


def test_a_plug_in_older_than_the_headers_is_removed(script, tmp_path):
    (plugin := tmp_path / "libnoria-cuda.so").touch()
    script["remove_if_stale"](plugin)
    assert plugin.exists()
    os.utime(plugin, (0, 0))
    script["remove_if_stale"](plugin)
    assert not plugin.exists()


def test_the_source_distribution_holds_what_a_build_needs(tmp_path, monkeypatch):
    hatchling = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    with tarfile.open(tmp_path / hatchling.build_sdist(str(tmp_path))) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    native = {str(path.relative_to(ROOT)) for path in ROOT.glob("native/**/*.*")}
    assert {"build.py", "pyproject.toml", *native} <= held
    assert not [name for name in held if name.startswith(".build") or name.endswith((".so", ".o"))]
