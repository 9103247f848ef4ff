"""The native library, as declared in native/noria.h."""

import os
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from noria.errors import Cancelled, NoriaError


def _library_folder() -> Path:
    if override := os.environ.get("NORIA_LIB_DIR"):
        return Path(override).resolve()
    package = Path(__file__).resolve().parents[1]
    return package / "lib" if (package / "lib").is_dir() else package.parents[1] / ".build" / "lib"


LIBRARY_FOLDER = _library_folder()
if not (LIBRARY_FOLDER / "libnoria.so").exists():
    raise NoriaError(f"the native library is not in {LIBRARY_FOLDER}; run `python build.py`")

ffi: Any = runpy.run_path(str(LIBRARY_FOLDER / "declarations.py"))["ffi"]
lib: Any = ffi.dlopen(str(LIBRARY_FOLDER / "libnoria.so"), ffi.RTLD_LAZY)


def text(pointer: Any) -> str:
    """A C string as text."""
    return str(ffi.string(pointer).decode(errors="replace"))


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function whose last parameter is a `noria_error`, and raise if it fails."""
    error = ffi.new("noria_error *")
    result = function(*arguments, error)
    failed = result != lib.NORIA_OK if isinstance(result, int) else result == ffi.NULL
    if not failed:
        return result
    if isinstance(result, int) and result == lib.NORIA_CANCELLED:
        raise Cancelled("cancelled")
    raise NoriaError(text(error.message))
