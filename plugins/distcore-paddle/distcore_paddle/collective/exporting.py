"""Write weights for use without distcore, from a running job or from a save, one tensor at a time."""

from __future__ import annotations

import contextlib
import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor

import distcore
from distcore_paddle.collective import arrays, checkpoint

SUFFIXES = (".pdparams", ".safetensors")
Weights = Mapping[str, distcore.LazyTensor]


def write(weights: Weights, export: distcore.Export) -> Path:
    """Write one file if the destination ends in .pdparams or .safetensors, or else model.pdparams in that folder."""
    path = export.path if export.path.suffix in SUFFIXES else export.path / "model.pdparams"
    path.parent.mkdir(parents=True, exist_ok=True)
    converted = {name: arrays.converted(tensor, export.dtype) for name, tensor in weights.items()}
    with export.create(path) as file:
        if path.suffix == ".safetensors":
            for part in distcore.TensorFile(converted).parts():
                file.write(part)
        else:
            pickler = pickle.Pickler(file, protocol=4)
            pickler.fast = True  # or it would keep every array, in case one comes again
            pickler.dump(_StateDict(converted))
    return path


class _StateDict:
    """Is pickled as the dict of arrays that ``paddle.load`` reads, each of which is fetched in its turn."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __reduce__(self) -> tuple[Any, ...]:
        items = ((name, arrays.read_array(tensor)) for name, tensor in self._weights.items())
        return OrderedDict, (), None, None, items


def write_from_save(save: distcore.OpenSave, export: distcore.Export) -> Path:
    with contextlib.closing(checkpoint.SavedState(save)) as saved:
        names = [name for name, slots in saved.tensors.items() if slots and not name.startswith(checkpoint.OUTSIDE)]
        return write({name: saved.get(name, checkpoint.WEIGHT) for name in names}, export)


@contextlib.contextmanager
def whole_model(strategy: distcore.Strategy, state: Mapping[str, Tensor]) -> Iterator[Weights]:
    """On the main rank, every stage's weights; nothing on the others, which send a tensor whenever it is read.

    ``state`` is this rank's stage.
    """
    weights = {name: arrays.lazy(tensor) for name, tensor in state.items()} if strategy.is_main else {}
    stages = strategy.plan.layout.groups("pipeline")[0]
    if len(stages) == 1:
        yield weights
        return
    outlines = strategy.all_gather({name: (arrays.dtype_name(own), tuple(own.shape)) for name, own in state.items()})
    pipeline = paddle.distributed.fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    if not strategy.is_main:
        while request := strategy.broadcast(None):
            sender, name = request
            if sender == strategy.environment.global_rank:
                paddle.distributed.send(state[name].detach().contiguous(), 0, pipeline)
        yield weights
        return

    def fetch(sender: int, name: str) -> memoryview:
        dtype, shape = outlines[sender][name]
        received = paddle.empty(list(shape), getattr(paddle, dtype))
        strategy.broadcast((sender, name))
        paddle.distributed.recv(received, sender, pipeline)
        return arrays.bytes_of(received.numpy())

    for rank in stages[1:]:
        for name, (dtype, shape) in outlines[rank].items():
            weights[name] = distcore.LazyTensor(dtype, shape, partial(fetch, rank, name))
    try:
        yield weights
    finally:
        strategy.broadcast(None)
