"""Divert the libraries that open files in native code, where Python's own functions have no say."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial, reduce, wraps
from types import ModuleType
from typing import Any

from distcore.errors import PluginError
from distcore.interfaces.rehearsal import FileFunction
from distcore.rehearsal.files.calls import Calls
from distcore.rehearsal.patching import after_import, replace_everywhere

#: The libraries that belong to no one framework.
_COMMON = (
    FileFunction("safetensors", "serialize_file", "filename", "write", position=1),
    FileFunction("safetensors", "safe_open", "filename", "read"),
    FileFunction("tokenizers", "Tokenizer.save", "path", "write", position=1),
    FileFunction("tokenizers", "Tokenizer.from_file", "path", "read"),
    FileFunction("sqlite3", "connect", "database", "update"),
    FileFunction("h5py", "File.__init__", "name", "mode", position=1),
    FileFunction("cv2", "imwrite", "filename", "write"),
    FileFunction("cv2", "imread", "filename", "read"),
    FileFunction("pyarrow", "memory_map", "path", "mode"),
    FileFunction("pyarrow.parquet", "ParquetWriter.__init__", "where", "write", position=1),
    FileFunction("pyarrow.parquet", "ParquetFile.__init__", "source", "read", position=1),
    FileFunction("pyarrow.parquet", "read_table", "source", "read"),
)
#: What begins the name of something that is no local file.
_NOT_FILES = (":memory:", "file:")


def divert(calls: Calls, of_frameworks: Iterable[FileFunction]) -> None:
    for function in dict.fromkeys((*_COMMON, *of_frameworks)):
        after_import(function.module, partial(_wrap, calls, function))


def _wrap(calls: Calls, function: FileFunction, module: ModuleType) -> None:
    *owners, name = function.name.split(".")
    try:
        owner = reduce(getattr, owners, module)
        original = getattr(owner, name)
    except AttributeError:
        # A common name may be a module of the user's, and the kernel still refuses its writes.
        if function in _COMMON or function.is_optional:
            return
        raise PluginError(f"{function.module} has no {function.name} to divert; upgrade its distcore plugin") from None
    replacement = _with_real_path(calls, function, original)
    if isinstance(original, type):
        replacement = _like_class(original, replacement)
    if not owners:
        replace_everywhere({original: replacement}, but_not_in=__name__)
    elif isinstance(vars(owner).get(name), staticmethod):
        setattr(owner, name, staticmethod(replacement))
    else:
        setattr(owner, name, replacement)


def _with_real_path(calls: Calls, function: FileFunction, original: Callable[..., Any]) -> Callable[..., Any]:
    position = function.position

    @wraps(original, updated=())
    def call(*given: Any, **keywords: Any) -> Any:
        arguments = list(given)
        mode = keywords.get("mode", arguments[position + 1] if len(arguments) > position + 1 else "r")
        if function.parameter in keywords:
            keywords[function.parameter] = _real_path(calls, keywords[function.parameter], function.access, mode)
        elif len(arguments) > position:
            arguments[position] = _real_path(calls, arguments[position], function.access, mode)
        return original(*arguments, **keywords)

    return call


def _like_class(original: type, make: Callable[..., Any]) -> type:
    """A stand-in for a native class, which has no subclasses, that also serves in ``isinstance`` and annotations."""

    class StandIn(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return make(*arguments, **keywords)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

    return StandIn(original.__name__, (), {})


def _real_path(calls: Calls, value: object, access: str, mode: object = "r") -> object:
    """Where to send native code in place of ``value``, which may also be a buffer or a URL."""
    if not isinstance(value, str | os.PathLike):
        return value
    path = os.fsdecode(value)
    if not path or "://" in path or path.startswith(_NOT_FILES):
        return value
    if access == "mode":
        access = {"r": "read", "rb": "read", "w": "write", "wb": "write"}.get(str(mode), "update")
    place = calls.overlay.find(calls.absolute(path))
    if access == "read":
        is_unchanged = not place.is_copied and place.original == place.path
        return value if is_unchanged else calls.overlay.location(place)  # a link's name may matter, as its suffix does
    try:
        return calls.overlay.for_writing(place.path, keep_content=access == "update")
    except OSError as error:
        error.filename = path
        raise
