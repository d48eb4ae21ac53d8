"""distcore checkpoint"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click

from distcore.cli.shared import echo
from distcore.errors import DistcoreError
from distcore.interfaces.registry import get_registry
from distcore.interfaces.strategy import Strategy
from distcore.training.checkpoint import checksums, folder, loading, sharing
from distcore.training.checkpoint.exporting import DTYPES, Export, dtype_name
from distcore.training.checkpoint.files import OpenSave
from distcore.training.checkpoint.folder import Save
from distcore.training.checkpoint.storage import Location, locate
from distcore.training.pickles import DataUnpickler

_SHOWN_FIELDS = ("steps", "time", "backend", "world_size", "layout", "precision", "model", "optimizer", "version")


@click.group("checkpoint")
def command() -> None:
    """Look into a checkpoint, or get its weights out, without its script."""


@command.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("path")
def show(as_json: bool, path: str) -> None:
    """List the saves in PATH, the newest first, and check each one's files."""
    location = locate(path)
    with _explained(f"read {location}"):
        saves = [_describe(save) for save in _candidates(location).at(location)]
        refused = [_describe(folder.read_save(place)) for place in folder.scan(location).refused]
    if as_json:
        echo(json.dumps({"path": str(location), "saves": saves, "refused": refused}, indent=2))
        return
    for save in saves:
        echo(_as_text(save))
    for save in refused:
        echo(f"{_as_text(save)}, and another run's")


@command.command()
@click.option("--dtype", metavar="TYPE", help=f"Convert the weights: {', '.join(DTYPES)}.")
@click.argument("path")
@click.argument("out")
def export(dtype: str | None, path: str, out: str) -> None:
    """Write the weights of the newest whole save in PATH to OUT, as engine.export() would have."""
    location = locate(path)
    destination = Export(locate(out), dtype_name(dtype))
    with _explained(f"read {location}"):
        candidates = _candidates(location)
    save = loading.first_whole(location, candidates, _damage, lambda text: echo(f"distcore: warning: {text}", err=True))
    name = loading.format_of(save.manifest)
    backend: type[Strategy] | None = get_registry().find("strategies", name)
    if backend is None:
        raise DistcoreError(f"cannot read {location} without the backend {name}; install distcore's plugin for it")
    opened = OpenSave(save, DataUnpickler, trusted=False, only_model=True)
    with _explained(f"export {destination.destination}"), contextlib.closing(opened), destination._staging():
        echo(str(destination._finish(backend.export_save(opened, destination))))


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a bucket's client has errors of its own
        raise DistcoreError(f"cannot {action}: {sharing.explain(error)}") from error


def _candidates(location: Location) -> loading.Candidates:
    candidates = loading.list_candidates(location, missing_ok=True, export_suffixes=(".safetensors",))
    if not candidates.saves:
        raise DistcoreError("there is no checkpoint; pass the folder that save() was given")
    return candidates


def _damage(save: Save) -> str | None:
    return save.damage or checksums.first_damage(save.folder, save.manifest.get("files", {}))


def _describe(save: Save) -> dict[str, Any]:
    damage = _damage(save)
    return {
        "name": save.folder.name,
        **{key: save.manifest.get(key) for key in _SHOWN_FIELDS},
        "bytes": sum((save.folder / name).size() for name in save.folder.files()),
        "ok": damage is None,
        "damage": damage,
    }


def _as_text(save: dict[str, Any]) -> str:
    condition = "whole" if save["ok"] else f"DAMAGED: {save['damage']}"
    if save["steps"] is None:
        return f"{save['name']}  {condition}"
    time = f"{datetime.fromtimestamp(save['time']):%Y-%m-%d %H:%M:%S}" if save["time"] else "time unknown"
    axes = " x ".join(f"{axis} {size}" for axis, size in save["layout"].items() if size > 1) or "one process"
    columns = [
        save["name"],
        f"step {save['steps']}",
        time,
        f"{save['bytes'] / 1e6:,.1f} MB",
        f"{save['backend']}: {axes}",
    ]
    return "  ".join(filter(None, [*columns, save["model"], condition]))
