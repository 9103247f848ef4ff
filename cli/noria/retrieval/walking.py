"""Finds the files that --context names, as git would list them."""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from noria.errors import NoriaError, needing_extra

with needing_extra("context"):
    from pathspec import GitIgnoreSpec

MAX_FILES = 500_000
_VERSION_CONTROL = frozenset((".git", ".hg", ".svn"))


class FoundFile(NamedTuple):
    path: str  # absolute, with no link in it
    name: str  # as the user would write it
    size: int
    stamp: str  # changes with the content
    is_named: bool  # by the user, rather than found in a folder


class _Rules(NamedTuple):
    folder: str  # with its final slash
    spec: GitIgnoreSpec


def _read_rules(folder: str, name: str = ".gitignore") -> list[_Rules]:
    path = Path(folder, name)
    if path.is_symlink() or not path.is_file():
        return []
    patterns: list[Any] = []
    for line in path.read_text("utf-8-sig", "surrogateescape").splitlines():
        try:
            patterns += GitIgnoreSpec.from_lines([line]).patterns
        except ValueError:  # git too lets a malformed pattern match nothing
            continue
    return [_Rules(os.path.join(folder, ""), GitIgnoreSpec(patterns))]


def _opinion(spec: GitIgnoreSpec, name: str) -> bool | None:
    """A pattern that matches a folder above has had its say there: `!config/` does not bring back all that is in it."""
    result, parent = spec.check_file(name), os.path.dirname(name.rstrip("/"))
    return None if parent and result.index == spec.check_file(parent + "/").index else result.include


def _is_ignored(path: str, rules: Sequence[_Rules]) -> bool:
    """The deepest file with an opinion decides."""
    opinions = (_opinion(spec, path[len(folder) :]) for folder, spec in reversed(rules))
    return next((opinion for opinion in opinions if opinion is not None), False)


def _outer_rules(folder: Path) -> list[_Rules]:
    """Those of the repository around a folder. None if they ignore the folder itself, which the user did name."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    if top is None:
        return []
    rules = _read_rules(str(top), ".git/info/exclude")
    for parent in reversed(folder.parents):
        rules += _read_rules(str(parent)) if parent.is_relative_to(top) else []
    return [] if folder != top and _is_ignored(f"{folder}/", rules) else rules


def _found(path: str, name: str, status: os.stat_result, is_named: bool) -> FoundFile:
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return FoundFile(path, os.fsencode(name).decode(errors="replace"), status.st_size, stamp, is_named)


@dataclass
class Listing:
    """The files in the order of their paths, each once. No link inside a folder is followed."""

    without: Path  # a folder to leave out: the index must not index itself
    files: dict[str, FoundFile] = field(default_factory=dict)
    links_out: int = 0
    unreadable: int = 0

    def add(self, given: str) -> None:
        try:
            status, path = os.stat(given), os.path.realpath(given)
            if stat.S_ISREG(status.st_mode):
                self.files[path] = _found(path, given, status, True)
                return
            if not stat.S_ISDIR(status.st_mode):
                raise NoriaError(f"{given} is neither a file nor a folder")
            os.scandir(path).close()
            rules = _outer_rules(Path(path))
        except OSError as problem:
            raise NoriaError(f"cannot read {given}: {problem.strerror}") from None
        root = os.path.join(path, "")
        for inner, status in self._walk(root, rules):
            name = os.path.join(given, inner[len(root) :]).removeprefix("./")
            self.files.setdefault(inner, _found(inner, name, status, False))
            if len(self.files) > MAX_FILES:
                raise NoriaError(f"{given} has more than the limit of {MAX_FILES} files")

    def _walk(self, root: str, outer: list[_Rules]) -> Iterator[tuple[str, os.stat_result]]:
        folders, without = [(root, outer)], os.path.realpath(self.without)
        while folders:
            folder, rules = folders.pop()
            try:
                rules = rules + _read_rules(folder)
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError:
                self.unreadable += 1
                continue
            deeper = []
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.name in _VERSION_CONTROL or _is_ignored(entry.path + "/" * is_folder, rules):
                    continue
                if is_folder and entry.path != without:
                    deeper.append((entry.path, rules))
                elif entry.is_symlink():
                    self.links_out += not os.path.join(os.path.realpath(entry.path), "").startswith(root)
                elif entry.is_file():
                    try:
                        yield entry.path, entry.stat()
                    except OSError:
                        self.unreadable += 1
            folders += reversed(deeper)
