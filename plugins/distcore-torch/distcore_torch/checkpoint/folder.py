"""A checkpoint's folder.

::

    checkpoint.json           names the version, and the one save that is whole
    save-STEP-XXXXXXXX/
        state/                model and optimizer, in the framework's own format
        rank-N.pt             that rank's random state and extra, and the loop's own state

A save fills a new folder, and only then replaces checkpoint.json, which is one atomic step.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import distcore
from distcore_torch.checkpoint import randomness
from distcore_torch.group import ProcessGroupStrategy
from distcore_torch.together import together

VERSION = 1
MANIFEST = "checkpoint.json"
_SAVE = re.compile(r"save-[0-9]+-[0-9a-f]{8}")
_FIELDS = {"folder": str, "backend": str, "steps": int, "world_size": int, "parallel": dict, "layout": dict}


def save(
    strategy: ProcessGroupStrategy,
    path: Path,
    summary: Mapping[str, Any],
    record: Mapping[str, Any],
    write_state: Callable[[Path], None],
) -> None:
    plan, action = strategy.plan, f"save {path}"
    folder = path / strategy.broadcast(f"save-{summary['steps']}-{uuid.uuid4().hex[:8]}")
    manifest = {
        "version": VERSION,
        "folder": folder.name,
        "backend": strategy.name,
        "world_size": plan.world_size,
        "parallel": plan.parallel.to_dict(),
        "layout": dict(zip(plan.layout.axes, plan.layout.shape, strict=True)),
        "precision": plan.precision,
        **summary,
    }
    try:
        with together(strategy, action):
            if strategy.is_main:
                _remove_saves(path, keep=_current(path))  # what kills have left
                (folder / "state").mkdir(parents=True)
        with together(strategy, action):
            if not _is_visible(folder):
                raise distcore.DistcoreError("rank 0's folder is not there; use a file system that all nodes share")
            own = folder / f"rank-{strategy.environment.global_rank}.pt"
            torch.save({**record, "random": randomness.capture(strategy.device)}, own)
            flush(own)
        write_state(folder / "state")
        strategy.barrier()
        with together(strategy, action):
            if not strategy.environment.local_rank:  # each node holds its own writes back
                for written in folder.rglob("*"):
                    flush(written)
    except Exception:
        if strategy.is_main:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    with together(strategy, action):
        if strategy.is_main:
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            flush(folder / MANIFEST, folder, path)
            os.replace(folder / MANIFEST, path / MANIFEST)
            flush(path)
            _remove_saves(path, keep=folder.name)


def flush(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some network file systems cannot flush a folder
                raise
        finally:
            os.close(descriptor)


def _is_visible(folder: Path) -> bool:
    # Listing the parent makes NFS forget that the folder was not there.
    return folder.parent.is_dir() and folder.name in os.listdir(folder.parent)


def _current(path: Path) -> str | None:
    manifest = _read_manifest(path)
    return manifest["folder"] if manifest else None


def _remove_saves(path: Path, keep: str | None) -> None:
    for entry in path.iterdir() if path.is_dir() else ():
        if entry.name != keep and _SAVE.fullmatch(entry.name):
            shutil.rmtree(entry, ignore_errors=True)


def _read_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        manifest = None
    if isinstance(manifest, dict) and isinstance(manifest.get("version"), int) and manifest["version"] != VERSION:
        raise distcore.DistcoreError(
            f"its format has version {manifest['version']}, and this is {VERSION}; upgrade distcore-torch"
        )
    is_whole = isinstance(manifest, dict) and all(isinstance(manifest.get(k), kind) for k, kind in _FIELDS.items())
    if not (is_whole and "version" in manifest and _SAVE.fullmatch(manifest["folder"])):
        raise distcore.DistcoreError(f"its {MANIFEST} is damaged, or another program's; use another folder")
    return dict(manifest)


def find(strategy: distcore.Strategy, path: Path, missing_ok: bool) -> dict[str, Any] | None:
    """The manifest that every rank sees."""
    with together(strategy, f"load {path}"):
        manifest = _read_manifest(path)
        if manifest is None and not missing_ok:
            raise distcore.DistcoreError(f"it has no {MANIFEST}; pass missing_ok=True to start afresh")
        if manifest and manifest["backend"] != strategy.name:
            raise distcore.DistcoreError(
                f"the backend {manifest['backend']} wrote it, and {strategy.name} cannot read that optimizer's state; "
                "resume there, or carry the weights over with export()"
            )
    if len(set(strategy.all_gather(manifest and manifest["folder"]))) > 1:
        raise distcore.DistcoreError(f"the ranks see different things at {path}; use a file system that all share")
    return manifest


def read_record(
    strategy: ProcessGroupStrategy, path: Path, manifest: Mapping[str, Any], merge: Callable[[list[Any]], Any] | None
) -> dict[str, Any]:
    """What this rank saved; under another layout, what stands in for that."""
    layout, folder = strategy.plan.layout, path / manifest["folder"]

    def read(rank: int | None) -> dict[str, Any]:
        return dict(torch.load(folder / f"rank-{rank}.pt", map_location="cpu", weights_only=False))

    record: dict[str, Any] = {}
    # How the data ranks shard their state does not change which samples and layers a rank has.
    is_same_layout = manifest["world_size"] == layout.world_size and all(
        manifest["layout"].get(axis) == layout.size(axis) for axis in ("pipeline", "context", "model")
    )
    with together(strategy, f"load {path}"):
        if is_same_layout:
            record = read(strategy.environment.global_rank)
        elif strategy.is_main:
            record = _for_any_rank([read(rank) for rank in range(manifest["world_size"])], merge)
    return record if is_same_layout else strategy.broadcast(record)


def _for_any_rank(records: Sequence[dict[str, Any]], merge: Callable[[list[Any]], Any] | None) -> dict[str, Any]:
    extras = [record["extra"] for record in records]
    if merge is None and not all(_is_equal(extras[0], extra) for extra in extras[1:]):
        raise distcore.DistcoreError(
            f"its {len(records)} ranks saved different extras, which have no owners in this layout; "
            "resume in the saved layout, or pass merge=, a function from the list of them to one"
        )
    shared = randomness.shared_by([record["random"] for record in records])
    unshared = [name for name in records[0]["random"] if name not in shared]
    return records[0] | {"extra": merge(extras) if merge else extras[0], "random": shared, "unshared": unshared}


def _is_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    if hasattr(first, "tolist"):
        return bool(first.tolist() == second.tolist())
    if getattr(first, "__dict__", None) and not callable(first):
        return _is_equal(vars(first), vars(second))
    return bool(first == second or (first != first and second != second))
