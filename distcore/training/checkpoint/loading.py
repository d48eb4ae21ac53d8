"""How the ranks choose a save, check it, and find what each of them stored in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.checkpoint import checksums, folder
from distcore.training.checkpoint.folder import INDEX, MANIFEST, DamagedSave, Save
from distcore.training.lockstep import AnyEngine

Merge = Callable[[list[Any]], Any]


def find(engine: AnyEngine, path: Path, missing_ok: bool, damaged: set[Path]) -> Save | None:
    """The newest save that is whole, which every rank must see. Those that are not whole are added to ``damaged``."""
    strategy = engine.strategy
    action = f"load {path}"
    with engine.together(action):
        is_one_save = (path / MANIFEST).exists() and not (path / INDEX).exists()
        index = None if is_one_save else folder.read_index(path)
        names = ["."] if is_one_save else folder.kept_saves(path, index)
        if index:
            _require_backend(index, strategy.name)
        elif not names and (unmarked := folder.unmarked_saves(path)):
            raise DistcoreError(
                f"it holds {unmarked[0]} but no {INDEX}; restore that file, or move the save away to start afresh"
            )
        if not names and not missing_ok:
            raise DistcoreError(f"it has no {INDEX}; pass missing_ok=True to start afresh")
    if len(set(strategy.all_gather(tuple(names)))) > 1:
        raise DistcoreError(f"the ranks see different things at {path}; use a file system that all share")
    problems: list[str] = []
    for name in names:
        with engine.together(action):
            save, problem = _verify(engine, path / name, index)
        problem = next(filter(None, strategy.all_gather(problem)), None)
        if save is not None and problem is None:
            if problems or not (index or is_one_save):
                engine.warn_once(f"in {path}, {'; '.join(problems) or f'{INDEX} is missing'}; resuming from {name}")
            return save
        damaged.add(path.absolute() / name)
        problems.append(f"{(path / name).name} is damaged ({problem})")
    if problems:
        raise DistcoreError(
            f"cannot {action}: {'; '.join(problems)}; restore it from a copy, or move it away to start afresh. "
            "Saving with keep=2 leaves an older save to fall back on"
        )
    return None


def _verify(engine: AnyEngine, path: Path, index: Mapping[str, Any] | None) -> tuple[Save | None, str | None]:
    """Check this rank's share of a save's files. Version 1 has no checksums."""
    try:
        save = folder.read_manifest(path, index)
    except DamagedSave as error:
        return None, str(error)
    _require_backend(save.manifest, engine.strategy.name)
    stored = save.manifest.get("files", {})
    environment = engine.strategy.environment
    sizes = {name: int(checksum.partition(" ")[0]) for name, checksum in stored.items()}
    own = checksums.divide_files(sizes, environment.global_rank or 0, environment.world_size)
    return save, checksums.first_damage(path, {name: stored[name] for name in own})


def _require_backend(manifest: Mapping[str, Any], backend: str) -> None:
    if manifest["backend"] != backend:
        raise DistcoreError(
            f"the backend {manifest['backend']} wrote it, and {backend} cannot read that optimizer's state; "
            "resume there, or carry the weights over with export()"
        )


def require_same_classes(save: Save, class_names: Mapping[str, str | None]) -> None:
    for role, name in class_names.items():
        if save.manifest.get(role) != name:
            raise DistcoreError(
                f"cannot load {save.folder.parent}: its {role} is {save.manifest.get(role)}, and this job's is {name}; "
                "use the same one, or carry only the weights over with export()"
            )


def warn_of_another_batch_size(engine: AnyEngine, save: Save) -> None:
    plan = engine.strategy.plan
    saved = save.manifest.get("global_size")
    saved_ranks = save.manifest["parallel"]["data_parallel"]
    ranks = plan.layout.size("data")
    if saved and plan.batch.global_size and saved != plan.batch.global_size:
        engine.warn_once(
            f"the checkpoint was trained with a global batch of {saved}, and this job's is {plan.batch.global_size}; "
            f"set batch.global_size to {saved} to keep it"
        )
    elif not saved and saved_ranks != ranks and not plan.is_set("batch.global_size"):
        engine.warn_once(
            f"the checkpoint was trained on {saved_ranks} data ranks and this job has {ranks}, which changes the "
            "global batch if each rank takes as many samples as before; set batch.global_size to keep it"
        )


def read_record(engine: AnyEngine, save: Save, merge: Merge | None) -> dict[str, Any]:
    """What this rank saved; under another layout, one record that is made from those of all ranks."""
    strategy = engine.strategy
    layout = engine.strategy.plan.layout
    manifest = save.manifest

    def read(rank: int | None) -> dict[str, Any]:
        with open(save.folder / f"rank-{rank}.pt", "rb") as file:
            return engine.read_record(file)

    record: dict[str, Any] = {}
    # How the data ranks shard their state does not change which samples and layers a rank has.
    is_same_layout = manifest["world_size"] == layout.world_size and all(
        manifest["layout"].get(axis) == layout.size(axis) for axis in ("pipeline", "context", "model")
    )
    with engine.together(f"load {save.folder.parent}"):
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
    shared = {name: state for name, state in states.items() if all(r["random"].get(name) == state for r in records)}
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
