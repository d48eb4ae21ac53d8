"""The state of a save, which loads in any layout because everything is stored under the parameters' own names.

::

    index.json          the format's version, and for each tensor its file and shape
    rank-N.safetensors  that rank's stage's weights, and its shard of the optimizers' state, each as NAME/SLOT
    optimizer.pdstate   a pickle of each optimizer's learning rate or schedule, and of the loss scale

In version 1, a rank's file was rank-N.pdstate, a pickle of NumPy arrays by name and slot.
"""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from paddle import Tensor

import distcore
from distcore_paddle.collective import arrays
from distcore_paddle.collective.workarounds.tensors import has_values

_VERSION = 2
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


def write(backend: distcore.Backend[Any, Any, Any], save: distcore.NewSave, state: State, trained: list[str]) -> None:
    """Add this rank's part. ``trained`` names its parameters that have had a gradient."""
    strategy = backend.strategy
    file = f"rank-{strategy.environment.global_rank}.safetensors"
    entries = {
        name: {slot: {"file": file, "shape": list(tensor.shape)} for slot, tensor in slots.items()}
        for name, slots in state.items()
    }
    everyones = strategy.all_gather((entries, trained))
    with backend.together("save the state"):  # a copy may run out of memory
        own = {
            f"{name}/{slot}": arrays.lazy(tensor, is_copied=save.in_background)
            for name, slots in state.items()
            for slot, tensor in slots.items()
        }
    if own:
        save.add_file(file, distcore.TensorFile(own).parts())
    if strategy.is_main:
        tensors: dict[str, dict[str, object]] = defaultdict(dict)
        for ranks_entries, _ in everyones:
            for name, slots in ranks_entries.items():
                tensors[name].update(slots)
        all_trained = sorted({name for _, names in everyones for name in names})
        save.add_file(_INDEX, [json.dumps({"version": _VERSION, "tensors": tensors, "trained": all_trained}).encode()])


def read_pickle(save: distcore.OpenSave, name: str) -> Any:
    """What ``paddle.load`` would give, without running any code that the file names."""
    with save.open(name) as file:
        return save.unpickler(file).load()


class SavedState:
    """The state in a save. It reads only the tensors that a rank asks for."""

    def __init__(self, save: distcore.OpenSave) -> None:
        with save.open(_INDEX) as file:
            index = json.load(file)
        if index["version"] > _VERSION:
            raise distcore.DistcoreError(f"its state has format version {index['version']}; upgrade distcore-paddle")
        self._save = save
        self._files: dict[str, Mapping[str, distcore.LazyTensor]] = {}
        self._open_files = contextlib.ExitStack()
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

    def get(self, name: str, slot: str) -> distcore.LazyTensor:
        """A tensor, which can be read until ``close``."""
        file = self.tensors[name][slot]["file"]
        if file not in self._files:
            self._files[file] = self._open(file)
        return self._files[file][f"{name}/{slot}"]

    def _open(self, file: str) -> Mapping[str, distcore.LazyTensor]:
        if file.endswith(".safetensors"):
            return distcore.TensorFile.open(self._open_files.enter_context(self._save.open(file))).tensors
        return {
            f"{name}/{slot}": arrays.lazy_array(array)
            for name, slots in read_pickle(self._save, file).items()
            for slot, array in slots.items()
        }

    def close(self) -> None:
        self._open_files.close()
