"""How the ranks choose a save, check it, and find what each of them stored in it."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distcore.errors import ConfigError, DistcoreError
from distcore.training.checkpoint import checksums, folder, sharing
from distcore.training.checkpoint.folder import INDEX, MANIFEST, SAVE_NAME, Contents, Save
from distcore.training.checkpoint.hooks import CheckpointHooks
from distcore.training.checkpoint.storage import Location
from distcore.training.together import together

Merge = Callable[[list[Any]], Any]
#: How far below a folder without saves to look for the checkpoint that the user may have meant.
_SEARCH_DEPTH = 2
_SEARCH_WIDTH = 32


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The saves that a path stands for."""

    #: The saves to try, the newest first, by name: "" where the path is one save's own folder.
    saves: Sequence[tuple[str, Mapping[str, Any], str | None]]
    lacks_index: bool = False

    def at(self, path: Location) -> list[Save]:
        return [Save(path / name if name else path, manifest, damage) for name, manifest, damage in self.saves]


def list_candidates(path: Location, missing_ok: bool, export_suffixes: tuple[str, ...]) -> Candidates:
    """Raises where there is none, unless ``missing_ok`` and the path looks like a new run's."""
    entries = path.entries()
    if MANIFEST in entries and INDEX not in entries:
        save = folder.read_save(path)
        return Candidates([("", save.manifest, save.damage)])
    contents = folder.scan(path)
    saves = [(save.folder.name, save.manifest, save.damage) for save in contents.saves]
    index = contents.index
    if index and all(name != index["folder"] for name, _, _ in saves):
        saves.insert(0, (index["folder"], index, "it has been deleted"))
    if not saves:
        _refuse_wrong_path(path, contents, export_suffixes)
        if not missing_ok:
            raise DistcoreError(f"it has no {INDEX}; pass missing_ok=True to start afresh")
    return Candidates(saves, lacks_index=index is None)


def _refuse_wrong_path(path: Location, contents: Contents, export_suffixes: tuple[str, ...]) -> None:
    """A job that started afresh here would most likely be doing so by mistake."""
    if contents.unmarked:
        raise DistcoreError(
            f"it holds {contents.unmarked[0].name} but no {INDEX}; "
            "restore that file, or move the save away to start afresh"
        )
    if SAVE_NAME.fullmatch(path.name):
        raise DistcoreError(f"that save is unfinished, or has been deleted; load {path.parent} to get the newest")
    if path.is_file() or any(name.endswith(export_suffixes) for name in contents.entries):
        raise DistcoreError(
            "it is an export or some other file of weights, and no checkpoint; "
            "pass the folder that save() was given, or a new one to start afresh"
        )
    inner = _checkpoint_below(path, contents.entries, _SEARCH_DEPTH)
    if inner:
        raise DistcoreError(f"it is no checkpoint, but {inner} is; pass that, or a new folder to start afresh")


def _checkpoint_below(path: Location, entries: Mapping[str, bool], depth: int) -> Location | None:
    names = sorted(name for name, is_folder in entries.items() if is_folder and not SAVE_NAME.fullmatch(name))
    for name in names[:_SEARCH_WIDTH]:
        try:
            inner = (path / name).entries()
        except PermissionError:
            continue
        if INDEX in inner and any(map(SAVE_NAME.fullmatch, inner)):
            return path / name
        if depth > 1:
            found = _checkpoint_below(path / name, inner, depth - 1)
            if found:
                return found
    return None


def first_whole(
    path: Location, candidates: Candidates, find_damage: Callable[[Save], str | None], warn: Callable[[str], None]
) -> Save:
    """The newest save that is whole."""
    problems: list[str] = []
    for save in candidates.at(path):
        damage = save.damage or find_damage(save)
        if damage is None:
            if problems or candidates.lacks_index:
                warn(f"in {path}, {'; '.join(problems) or f'{INDEX} is missing'}; resuming from {save.folder.name}")
            return save
        problems.append(f"{save.folder.name} is damaged ({damage})")
    raise DistcoreError(
        f"cannot load {path}: {'; '.join(problems)}; restore it from a copy, or move {path} away to start afresh"
    )


def find_damage_together(backend: CheckpointHooks, save: Save) -> str | None:
    """Each rank checks a share of the files. Version 1 has no checksums."""
    strategy = backend.strategy
    ranks = strategy.environment.world_size
    files: Mapping[str, str] = save.manifest.get("files", {})
    by_size = sorted(files, key=lambda name: (-checksums.size_in(files[name]), name))
    # In the layout that saved them, a rank goes on to read the files that it wrote.
    shares = save.manifest.get("files_by_rank") or [[name] for name in by_size]
    own = {name: files[name] for share in shares[strategy.environment.global_rank :: ranks] for name in share}

    def check() -> str | None:
        _require_format(backend, save.manifest)
        if files:
            sharing.require_visible(strategy, save.folder / MANIFEST)
        return checksums.first_damage(save.folder, own)

    return next(filter(None, sharing.on_every_rank(strategy, f"load {save.folder.parent}", check)), None)


def _require_format(backend: CheckpointHooks, manifest: Mapping[str, Any]) -> None:
    name = backend.strategy.name
    if manifest["backend"] != name and format_of(manifest) != backend.checkpoint_format:
        raise DistcoreError(
            f"the backend {manifest['backend']} wrote it, in a format that {name} cannot read; "
            "resume there, or carry the weights over with export()"
        )


def format_of(manifest: Mapping[str, Any]) -> str:
    """The name of the backend that defines a save's format."""
    return str(manifest.get("format", manifest["backend"]))


def require_same_optimizer(save: Save, classes: Mapping[str, str | None], settings: Mapping[str, object]) -> None:
    """Refuse a save whose optimizer or scheduler would silently take the place of what the script now asks for."""
    saved_settings = save.manifest.get("settings", {})
    pairs: dict[str, tuple[object, object]] = {role: (save.manifest.get(role), name) for role, name in classes.items()}
    pairs |= {key: (saved_settings[key], value) for key, value in settings.items() if key in saved_settings}
    for key, (saved, current) in pairs.items():
        if not _is_equal(saved, current):
            raise DistcoreError(
                f"cannot load {save.folder.parent}: its {key} is {saved}, and this job's is {current}; "
                "use the same one, or pass only='model' to start a new run from its weights"
            )


def check_batch_size(backend: CheckpointHooks, save: Save) -> None:
    """The global batch may change only where the config asks for that."""
    plan = backend.strategy.plan
    saved = save.manifest.get("global_size")
    saved_ranks = save.manifest["parallel"]["data_parallel"]
    ranks = plan.layout.size("data")
    if saved and plan.batch.global_size and saved != plan.batch.global_size:
        if not plan.is_set("batch.global_size"):
            raise ConfigError.of(
                "batch.global_size",
                f"the checkpoint was trained with a global batch of {saved}, and on {ranks} data ranks this job's "
                f"batch.micro_size makes that {plan.batch.global_size}",
                f"set batch.global_size to {saved} to keep it, or to {plan.batch.global_size} to change it",
            )
        backend.warn_once(
            f"the checkpoint was trained with a global batch of {saved}, and this job's is {plan.batch.global_size}; "
            f"set batch.global_size to {saved} to keep it"
        )
    elif not saved and saved_ranks != ranks and not plan.is_set("batch.global_size"):
        backend.warn_once(
            f"the checkpoint was trained on {saved_ranks} data ranks and this job has {ranks}, which changes the "
            "global batch if each rank takes as many samples as before; set batch.global_size to keep it"
        )


def read_record(
    backend: CheckpointHooks, save: Save, merge: Merge | None, unpickler: type[pickle.Unpickler]
) -> dict[str, Any]:
    """What this rank saved; under another layout, one record that is made from those of all ranks."""
    strategy = backend.strategy
    layout = backend.strategy.plan.layout
    manifest = save.manifest

    def read(rank: int | None) -> dict[str, Any]:
        with (save.folder / f"rank-{rank}.pt").open() as file:
            return backend.read_record(file, unpickler)

    record: dict[str, Any] = {}
    # How the data ranks shard their state does not change which samples and layers a rank has.
    is_same_layout = manifest["world_size"] == layout.world_size and all(
        manifest["layout"].get(axis) == layout.size(axis) for axis in ("pipeline", "context", "model")
    )
    with together(strategy, f"load {save.folder.parent}"):
        if is_same_layout:
            record = read(strategy.environment.global_rank)
        elif strategy.is_main:
            record = _combine([read(rank) for rank in range(manifest["world_size"])], merge)
    return record if is_same_layout else strategy.broadcast(record)


def _combine(records: Sequence[dict[str, Any]], merge: Merge | None) -> dict[str, Any]:
    extras = [record["extra"] for record in records]
    if merge is None and not all(_is_equal(extras[0], extra) for extra in extras[1:]):
        raise DistcoreError(
            f"its {len(records)} ranks saved different extras, and per-rank state cannot be mapped to another layout; "
            "resume in the saved layout, or pass merge=, a function from the list of them to one"
        )
    states = records[0]["random"]
    shared = {
        name: state for name, state in states.items() if all(other["random"].get(name) == state for other in records)
    }
    return records[0] | {
        "extra": merge(extras) if merge else extras[0],
        "random": shared,
        "unshared": [name for name in states if name not in shared],
        "data": {rank: state for record in records for rank, state in record.get("data", {}).items()},
    }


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
