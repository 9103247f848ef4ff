"""The cache folder and atomic writes."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from noria.errors import NoriaError
from noria.files.cache import atomic_write, cache_folder


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("NORIA_CACHE", str(tmp_path / "own"))
    assert cache_folder("a") == tmp_path / "own/a"
    monkeypatch.delenv("NORIA_CACHE")
    assert cache_folder("a") == tmp_path / "xdg/noria/a"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_folder("a") == tmp_path / ".cache/noria/a"


@pytest.mark.parametrize(("problem", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, NoriaError)])
def test_a_failed_write_keeps_the_old_file(tmp_path, problem, raised):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(raised), atomic_write(path) as partial:
        partial.write_text("half")
        raise problem
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])


def test_what_a_killed_writer_left_is_reused(tmp_path):
    (tmp_path / ".file.partial").write_text("left behind")
    with atomic_write(tmp_path / "file", private=True) as partial, partial.open("a") as stream:
        stream.write("new")
    assert ((tmp_path / "file").read_text(), os.listdir(tmp_path)) == ("new", ["file"])
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600


def test_writers_never_mix(tmp_path):
    path = tmp_path / "file"

    def write(digit):
        with atomic_write(path) as partial, partial.open("ab", buffering=0) as stream:
            for _ in range(50):
                stream.write(bytes([digit]))
        return path.read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert all(seen == seen[:1] * 50 for seen in pool.map(write, range(40)))
    assert os.listdir(tmp_path) == ["file"]


def test_a_link_is_written_through_and_a_pipe_is_left_alone(tmp_path):
    (tmp_path / "link").symlink_to("file")
    with atomic_write(tmp_path / "link") as partial:
        partial.write_text("new")
    assert (tmp_path / "file").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(NoriaError, match="not a regular file"), atomic_write(tmp_path / "pipe"):
        pass
