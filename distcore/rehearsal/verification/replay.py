"""Have one process train on the very micro-batches that the job's ranks had.

Where the script divides the data itself, by sharding a stream or with a loader of its own, one process would otherwise
read other samples, or group them otherwise, although the script is right.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distcore.rehearsal.verification.trace import StepKey
from distcore.training.engine import Engine
from distcore.training.micro_batches import MicroBatch


def record(engine: Engine[Any, Any, Any], key: StepKey, micro_batches: Sequence[MicroBatch], folder: Path) -> None:
    """Store this rank's micro-batches of a step. Ranks that split one model store the same."""
    backend = engine._backend
    real = [micro for micro in micro_batches if not micro.is_filler]
    on_host = [replace(micro, values=backend.map_tensors(backend.to_host, micro.values)) for micro in real]
    with contextlib.suppress(Exception):  # a batch may hold anything, and one process then keeps to its own
        draft = folder / f"draft-{engine.strategy.environment.global_rank}"
        draft.write_bytes(pickle.dumps(on_host))
        draft.replace(folder / f"{key.engine}-{key.number}-{engine.strategy.data_rank:06}")


def replay_in(engine: Engine[Any, Any, Any], index: int, folder: Path) -> None:
    """From now on, the Engine with that index trains on what all the ranks have stored for each step."""
    train_on = engine._train_on

    def train_on_recorded(micro_batches: Sequence[MicroBatch]) -> float:
        files = sorted(folder.glob(f"{index}-{engine.steps + 1}-*"))
        recorded = [replace(micro, is_unmatched=False) for file in files for micro in pickle.loads(file.read_bytes())]
        return train_on(recorded or micro_batches)

    engine._train_on = train_on_recorded  # type: ignore[method-assign]
