"""The state of a save, which loads in any layout because everything is stored under the parameters' own names.

::

    index.json      the format's version, and for each tensor its file and shape
    rank-N.pdstate  a pickle of NumPy arrays: that rank's stage's weights, and its shard of the optimizer's state

The Engine adds optimizer.pdstate, with the learning rate or its schedule and the loss scale.
"""

from __future__ import annotations

import json
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

import distcore
from distcore_paddle.collective.workarounds.tensors import has_values

_VERSION = 1
_INDEX = "index.json"
#: The prefix for the name of a parameter that is in the optimizer but not the model, such as a temperature.
OUTSIDE = "(outside the model) "
#: The slot of the weight itself. A parameter's other slots are its optimizer's accumulators, such as ``moment1``.
WEIGHT = "weight"
#: Tensors by the parameter's name, and then by slot.
State = Mapping[str, Mapping[str, Tensor]]


class Unpickler(distcore.DataUnpickler):
    """Also reads Paddle's tensors, which an ``extra`` may hold, and its generators' states."""

    allowed = distcore.DataUnpickler.allowed | {
        "paddle.base.dygraph.math_op_patch._rebuild_tensor",
        "paddle.base.libpaddle.GeneratorState",
    }


def write(strategy: distcore.Strategy, save: distcore.NewSave, state: State, trained: list[str]) -> None:
    """Add this rank's part. ``trained`` names its parameters that have had a gradient."""
    file = f"rank-{strategy.environment.global_rank}.pdstate"
    entries = {
        name: {slot: {"file": file, "shape": list(tensor.shape)} for slot, tensor in slots.items()}
        for name, slots in state.items()
    }
    everyones = strategy.all_gather((entries, trained))
    if any(state.values()):
        save.add_file(file, _pickled(state))
    if strategy.is_main:
        tensors: dict[str, dict[str, object]] = defaultdict(dict)
        for ranks_entries, _ in everyones:
            for name, slots in ranks_entries.items():
                tensors[name].update(slots)
        all_trained = sorted({name for _, names in everyones for name in names})
        save.add_file(_INDEX, [json.dumps({"version": _VERSION, "tensors": tensors, "trained": all_trained}).encode()])


def _pickled(state: State) -> Iterator[bytes]:
    """It runs while the file is written, where a failure such as a lack of memory is raised on every rank."""
    arrays = {name: {slot: tensor.numpy() for slot, tensor in slots.items()} for name, slots in state.items()}
    yield pickle.dumps(arrays, protocol=4)


def read_pickle(save: distcore.OpenSave, name: str) -> Any:
    """What ``paddle.load`` would give, without running any code that the file names."""
    with save.open(name) as file:
        return save.unpickler(file).load()


class SavedState:
    """The state in a save. It reads only the files that hold what a rank asks for."""

    def __init__(self, save: distcore.OpenSave) -> None:
        with save.open(_INDEX) as file:
            index = json.load(file)
        if index["version"] != _VERSION:
            raise distcore.DistcoreError(f"its state has format version {index['version']}; upgrade distcore-paddle")
        self._save = save
        #: For each name and slot, the ``file`` and the ``shape``. A buffer that had no values has no slot.
        self.tensors: dict[str, dict[str, Any]] = index["tensors"]
        #: The names of the parameters that have had a gradient.
        self.trained: set[str] = set(index["trained"])

    def require_shapes(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in weights.items():
            if name not in self.tensors:
                raise distcore.DistcoreError(f"it has no {name}; build the model that was saved")
            if not self.tensors[name] or not has_values(tensor):
                continue
            shape = self.tensors[name][WEIGHT]["shape"]
            if shape != list(tensor.shape):
                raise distcore.DistcoreError(
                    f"its {name} has the shape {shape}, not {list(tensor.shape)}; build the model that was saved"
                )

    def read(self, wanted: set[tuple[str, str]]) -> Iterator[tuple[str, str, NDArray[np.generic]]]:
        """The name, slot and value of each wanted tensor, with one file in memory at a time."""
        by_file = defaultdict(list)
        for name, slot in wanted:
            by_file[self.tensors[name][slot]["file"]].append((name, slot))
        for file, keys in by_file.items():
            arrays = read_pickle(self._save, file)
            yield from ((name, slot, arrays[name][slot]) for name, slot in keys)


def gather_stages(strategy: distcore.Strategy, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of every stage's tensors on the main rank's CPU. They are sent one at a time."""
    whole = {name: _copy_to_cpu(tensor) for name, tensor in state.items()} if strategy.is_main else {}
    stages = strategy.plan.layout.groups("pipeline")[0]
    if len(stages) == 1:
        return whole
    types = strategy.all_gather({name: _shape_and_type(tensor) for name, tensor in state.items()})
    pipeline = paddle.distributed.fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    for rank in stages[1:]:
        for name, (shape, dtype) in types[rank].items():
            if strategy.is_main:
                received = paddle.empty(shape, dtype)
                paddle.distributed.recv(received, rank, pipeline)
                whole[name] = _copy_to_cpu(received)
            elif strategy.environment.global_rank == rank:
                paddle.distributed.send(state[name].detach().contiguous(), 0, pipeline)
        strategy.barrier()
    return whole


def _shape_and_type(tensor: Tensor) -> tuple[list[int], Any]:
    return list(tensor.shape), str(tensor.dtype).removeprefix("paddle.")


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return paddle.to_tensor(tensor.numpy(), place=paddle.CPUPlace())
