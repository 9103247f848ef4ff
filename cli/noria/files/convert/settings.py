"""A checkpoint's JSON files, read with errors that name the file and the key."""

import json
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from noria.errors import NoriaError

Value = TypeVar("Value")
Default = TypeVar("Default")

LFS_POINTER = b"version https://git-lfs"
MAX_NUMBER = 1e30
_KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise NoriaError(f"{path} is a Git LFS pointer (`git lfs pull` fetches the real file)")


def read_file(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NoriaError(f"cannot read {path}: {error.strerror}") from None
    refuse_lfs_pointer(path, data)
    return data


class Settings:
    """A JSON object. A null counts as a missing key."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self.values = path, values

    @classmethod
    def read(cls, path: Path, missing_ok: bool = False) -> "Settings":
        try:
            values = {} if missing_ok and not path.exists() else json.loads(read_file(path))
        except (ValueError, RecursionError) as error:
            raise NoriaError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise NoriaError(f"{path} does not hold a JSON object")
        return cls(path, values)

    def fail(self, problem: str) -> NoReturn:
        raise NoriaError(f"{self.path}: {problem}")

    def refuse(self, key: str) -> NoReturn:
        self.fail(f"{key} = {json.dumps(self.values.get(key)):.80} is not supported")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def require(self, key: str, kind: type[Value]) -> Value:
        if key not in self:
            self.fail(f"{key} is missing")
        value: Any = self.values[key]
        if kind in (int, float) and type(value) in (int, float) and not -MAX_NUMBER < value < MAX_NUMBER:
            self.refuse(key)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            self.fail(f"{key} is {json.dumps(value):.80}, but must be {_KIND_NAMES[kind]}")
        return value

    def optional(self, key: str, kind: type[Value], default: Default) -> Value | Default:
        return self.require(key, kind) if key in self else default

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self.require(key, int) if key in self or default is None else default
        if not 1 <= value <= most:
            self.fail(f"{key} is {value}, but must be from 1 to {most}")
        return value

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self.optional(key, int, 0) else 0

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.require(key, float) if key in self or default is None else default
        if value < 1 / MAX_NUMBER:
            self.fail(f"{key} is {value}, but must be above 0")
        return value

    def section(self, key: str) -> "Settings":
        """The object under a key; empty if there is none."""
        return Settings(self.path, self.optional(key, dict, {}))
