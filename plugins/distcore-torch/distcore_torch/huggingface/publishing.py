"""Move a Transformers or PEFT model's files into a folder that may hold an older model.

At every moment ``from_pretrained`` finds the old model or the new one. Only where their configs differ is there a
moment at which it finds none. It reads model.safetensors if that is there, and otherwise the shards of the index.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import uuid
from pathlib import Path

import distcore

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_model.safetensors"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-[0-9a-f]{8})?\.safetensors")
#: The files without which nothing is loaded.
_CONFIGS = ("adapter_config.json", "config.json")


def is_weights(name: str) -> bool:
    """Whether Transformers reads a model's weights from a file of that name."""
    return name in (SINGLE, INDEX) or name.startswith("pytorch_model") or bool(_SHARD.fullmatch(name))


def publish(export: distcore.Export) -> Path:
    """Move the weights and configs from ``export.path``. Return the file of weights, or the folder of several."""
    folder = export.path
    destination = export.destination
    old = destination.entries()
    new = sorted(os.listdir(folder))
    if "README.md" in old:
        (folder / "README.md").unlink(missing_ok=True)  # PEFT writes a blank model card
    shards = [name for name in new if _SHARD.fullmatch(name)]
    index = (folder / INDEX).read_text() if shards else ""
    placed = {name: _put_shard(export, name, is_taken=name in old) for name in shards}
    for name in _CONFIGS:
        if name in old and (name not in new or (destination / name).read() != (folder / name).read_bytes()):
            (destination / name).delete()
    if shards:
        _put_index(export, index, placed)
    entry_points = [name for name in (SINGLE, _ADAPTER) if name in new]
    for name in entry_points:
        export.put(name)
    for name in (SINGLE, _ADAPTER, "adapter_model.bin", INDEX):
        if name in old and name not in new:
            (destination / name).delete()
    for name in _CONFIGS:
        if name in new:
            export.put(name)
    kept = _restore_usual_names(export, index, placed)
    for name in {*old, *placed.values()} - kept:
        if _SHARD.fullmatch(name):
            (destination / name).delete()
    return folder / entry_points[0] if entry_points else folder


def _put_shard(export: distcore.Export, name: str, is_taken: bool) -> str:
    """The old model needs its own shard of that name until the index is replaced, so the new one gets another."""
    if not is_taken:
        export.put(name)
        return name
    other = name.replace(".safetensors", f"-{uuid.uuid4().hex[:8]}.safetensors")
    os.rename(export.path / name, export.path / other)
    if export.is_local:  # in a bucket, the usual name would cost a second upload
        with contextlib.suppress(OSError):
            os.link(export.path / other, export.path / name)
    export.put(other)
    return other


def _put_index(export: distcore.Export, index: str, names: dict[str, str]) -> None:
    content = json.loads(index)
    content["weight_map"] = {key: names[shard] for key, shard in content["weight_map"].items()}
    (export.path / INDEX).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    export.put(INDEX)


def _restore_usual_names(export: distcore.Export, index: str, placed: dict[str, str]) -> set[str]:
    """Give each shard that has a second link its usual name after all. Return the names that the index now has."""
    linked = [name for name in placed if (export.path / name).exists()]
    for name in linked:
        export.put(name)
    names = placed | {name: name for name in linked}
    if linked:
        _put_index(export, index, names)
    return set(names.values())
