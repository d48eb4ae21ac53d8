"""Shorten DeepSpeed's compilation of its C++ ops, and keep it from waiting for ever on a lock.

DeepSpeed has no public switch for any of this, so the module reaches into its op builders and torch's build cache.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import distcore

if TYPE_CHECKING:
    from deepspeed.ops.op_builder.builder import OpBuilder

#: The releases whose NVMe sources are known to compile as one file.
_JOINABLE = ("0.20.3",)
#: Static constants that several of those files define, and that would clash in one file.
_PRIVATE_NAMES = re.compile(r"\b(c_library_name|c_block_size|c_io_queue_depth)\b")
_BUILD_TIMEOUT = 1800
_CACHE = "TORCH_EXTENSIONS_DIR"
_FLAGS = ["-O0", "-fopenmp", "-w"]  # the ops are bound by the disk, and DeepSpeed builds async_io at -O0 too


@functools.cache
def guard_builds() -> None:
    """Skip the op that a CPU job does not need, and never wait on the lock that a killed build left behind."""
    from deepspeed.ops.op_builder.builder import OpBuilder

    from distcore_deepspeed.internals.patching import do_nothing, replace

    backend = importlib.import_module("deepspeed.comm.torch")  # as an attribute, that name is PyTorch itself
    # A faster all-reduce within one CPU node, which takes minutes to compile. gloo gives the same sums.
    if os.environ.get("DS_BUILD_SHM_COMM") != "1":
        replace(backend, "build_shm_op", do_nothing)

    def build_without_waiting(builder: OpBuilder, *arguments: object, **keywords: object) -> object:
        folder = _build_folder(builder.name)
        with _locked(folder), _avoiding_torch_lock(folder):
            return build(builder, *arguments, **keywords)

    build = replace(OpBuilder, "jit_load", build_without_waiting)


@functools.cache
def load_nvme_ops() -> None:
    """Load async_io and pin_memory, compiled as one file, so that torch's headers are parsed once, not 14 times."""
    import deepspeed
    from deepspeed.git_version_info import installed_ops

    op_builder = importlib.import_module("deepspeed.ops.op_builder")  # it defines its builders at run time
    builders: list[OpBuilder] = [op_builder.PinMemoryBuilder(), op_builder.AsyncIOBuilder()]
    is_built = any(installed_ops.get(builder.name) or builder.name in builder._loaded_ops for builder in builders)
    try:
        if deepspeed.__version__ in _JOINABLE and not is_built:
            library = _build_joined(builders)
            for builder in builders:
                spec: Any = importlib.util.spec_from_file_location(f"distcore_{builder.name}", library)
                module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
                builder._loaded_ops[builder.name] = module
        builders[1].load(verbose=False)
    except (RuntimeError, ImportError, OSError, subprocess.SubprocessError) as error:
        raise distcore.LaunchError(
            "offload to NVMe needs DeepSpeed's async_io op, which could not be built; install a C++ compiler, ninja "
            f"and libaio's headers (apt install g++ libaio-dev)\n{str(error)[-1000:]}"
        ) from error


def _build_joined(builders: list[OpBuilder]) -> Path:
    import torch
    from torch.utils import cpp_extension

    source = _join(builders)
    # Named by content and not by path, so that virtualenvs with the same versions share one build.
    identity = f"{source} {_FLAGS} {torch.__version__} {sys.implementation.cache_tag} {os.uname().machine}"
    name = f"distcore_nvme_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    folder = _build_folder(name)
    with _locked(folder):
        if not (folder / "complete").exists():
            print(f"distcore: compiling DeepSpeed's NVMe ops, once, in {folder}", file=sys.stderr, flush=True)
            (folder / "lock").unlink(missing_ok=True)
            (folder / "joined.cpp").write_text(source, encoding="utf-8")
            cpp_extension.load(
                name,
                [str(folder / "joined.cpp")],
                extra_cflags=[*_FLAGS, os.environ.get("CFLAGS", "")],
                extra_ldflags=["-laio", "-fopenmp", os.environ.get("LDFLAGS", "")],
                build_directory=str(folder),
                is_python_module=False,
            )
            (folder / "complete").touch()
    return folder / f"{name}.so"


def _join(builders: list[OpBuilder]) -> str:
    """The sources with each of their own headers pasted in once, since those have no include guards."""
    folders = [Path(builder.deepspeed_src_path(path)) for builder in builders for path in builder.include_paths()]
    headers = {header.name: header for folder in folders for header in folder.glob("*.h")}
    pasted = set()

    def paste(include: re.Match[str]) -> str:
        name = include[1]
        if name not in headers:
            return include[0]
        if name in pasted:
            return ""
        pasted.add(name)
        return expand(headers[name])

    def expand(file: Path) -> str:
        return re.sub(r'^#include [<"](\w+\.h)[>"]', paste, file.read_text(encoding="utf-8"), flags=re.MULTILINE)

    parts = []
    for builder in builders:
        for file in (Path(builder.deepspeed_src_path(path)) for path in builder.sources()):
            if file.name != "deepspeed_pin_tensor_client.cpp":  # it finds pin_memory in another library
                text = _PRIVATE_NAMES.sub(rf"\1_{file.stem}", expand(file))
                parts.append(text.replace("TORCH_EXTENSION_NAME", f"distcore_{builder.name}"))
    return "\n".join(parts)


def _build_folder(name: str) -> Path:
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(name, verbose=False))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Let one process build at a time. Unlike torch's ``lock`` file, this lock is released when its holder dies."""
    filelock = importlib.import_module("filelock")  # comes with torch

    try:
        lock = filelock.FileLock(folder / "distcore.lock").acquire(timeout=_BUILD_TIMEOUT)
    except filelock.Timeout:
        raise distcore.LaunchError(
            f"another process has been compiling in {folder} for {_BUILD_TIMEOUT} s; end it, or set {_CACHE}"
        ) from None
    with lock:
        yield


@contextmanager
def _avoiding_torch_lock(folder: Path) -> Iterator[None]:
    """If torch's lock file exists, build in another folder. A job on another node may still hold that lock."""
    if not (folder / "lock").exists():
        yield
        return
    (folder / "distcore" / folder.name / "lock").unlink(missing_ok=True)
    outer = os.environ.get(_CACHE)
    os.environ[_CACHE] = str(folder / "distcore")
    try:
        yield
    finally:
        if outer is None:
            del os.environ[_CACHE]
        else:
            os.environ[_CACHE] = outer
