"""The model's and the optimizers' state. Every rank has all of it, so rank 0 writes it.

::

    model.safetensors      the tensors of the model's ``state_dict()``, with the names that an export gives them
    optimizer.safetensors  the optimizer's tensors, named after the parameters that they belong to
    optimizer-2.safetensors and so on, for further optimizers
    other.pickle           this layout's version, the loss scale, and what the model's ``get_extra_state`` returned

In version 1 the tensors were in MindSpore's own format, in model.ckpt and optimizer.ckpt.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import mindspore
import numpy
from mindspore import Parameter, Tensor, nn

import distcore
from distcore_mindspore.engine import arrays
from distcore_mindspore.runtime.tensors import overwrite

_VERSION = 2
_RATE = "learning_rate."
_EXPORT_NAMES = "export_names"


class Unpickler(distcore.DataUnpickler):
    """Also reads MindSpore's tensors, which an ``extra`` may hold."""

    allowed = distcore.DataUnpickler.allowed | {
        "mindspore.common.tensor.Tensor",
        "mindspore.common.parameter.Parameter",
    }


def model_tensors(model: nn.Cell, trained: Iterable[Parameter] = ()) -> dict[str, Tensor]:
    """The model's tensors by name, with any ``trained`` parameter that is outside it, such as a loss's temperature."""
    tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    own = {id(tensor) for tensor in tensors.values()}
    return tensors | {f"outside the model: {param.name}": param for param in trained if id(param) not in own}


def _optimizer_tensors(optimizer: nn.Cell, model: nn.Cell) -> dict[str, Tensor]:
    """The optimizer's state, under names that do not depend on the order of its groups.

    MindSpore numbers a group's learning rate by the group's position, which a resumed script may have changed.
    """
    own = {id(tensor) for tensor in model_tensors(model).values()}
    tensors = {param.name: param for param in optimizer.parameters if id(param) not in own}
    skipped = own | {id(param) for param in optimizer.parameters}
    for group in getattr(optimizer, "param_groups", ()):  # mindspore.experimental.optim and mint.optim
        tensors |= {moment.name: moment for moment in group.get("max_exp_avg_sq", ())}
        if isinstance(group["lr"], Parameter):
            tensors |= {f"{_RATE}{param.name}": group["lr"] for param in group["params"]}
    if getattr(optimizer, "dynamic_lr", False):  # a schedule is part of the script; its position is global_step
        skipped |= {id(param) for param in optimizer.learning_rate.get_parameters()}
    elif isinstance(optimizer, nn.Optimizer):
        rates = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate] * optimizer.param_length
        tensors |= {f"{_RATE}{param.name}": rate for param, rate in zip(optimizer.parameters, rates, strict=True)}
    skipped |= {id(tensor) for tensor in tensors.values()}
    return tensors | {name: param for name, param in optimizer.parameters_and_names() if id(param) not in skipped}


def tensors_by_part(model: nn.Cell, optimizers: Sequence[nn.Cell]) -> dict[str, dict[str, Tensor]]:
    """All of the state, under "model", "optimizer", "optimizer-2" and so on."""
    parts = {"model": model_tensors(model)}
    for number, optimizer in enumerate(optimizers, 1):
        parts["optimizer" if number == 1 else f"optimizer-{number}"] = _optimizer_tensors(optimizer, model)
    return parts


def optimizer_settings(model: nn.Cell, optimizers: Sequence[nn.Cell]) -> dict[str, list[float]]:
    """The settings that loading would overwrite. Weight decay and schedules are the script's own."""
    settings = {}
    for number, optimizer in enumerate(optimizers, 1):
        suffix = "" if number == 1 else f" of optimizer {number}"
        tensors = _optimizer_tensors(optimizer, model)
        rates = {id(tensor): tensor for name, tensor in tensors.items() if name.startswith(_RATE)}
        settings[f"learning rate{suffix}"] = sorted({float(rate) for rate in rates.values()})
        if "momentum" in tensors:
            settings[f"momentum{suffix}"] = [float(tensors["momentum"])]
    return settings


def export_names(model: nn.Cell) -> dict[str, str]:
    """For each tensor that an export has, the name under which ``load_param_into_net`` looks for it."""
    by_identity = {id(tensor): (key, tensor) for key, tensor in reversed(model_tensors(model).items())}
    return {key: getattr(tensor, "name", key) for key, tensor in reversed(by_identity.values())}


def non_finite(parameters: Mapping[str, Tensor]) -> list[str]:
    return [name for name, value in parameters.items() if not numpy.isfinite(value.float().asnumpy()).all()]


def write(save: distcore.NewSave, model: nn.Cell, optimizers: Sequence[nn.Cell], scale: distcore.LossScale) -> None:
    for part, tensors in tensors_by_part(model, optimizers).items():
        stored = {name: arrays.lazy(tensor) for name, tensor in tensors.items()}
        if save.in_background:
            stored = {name: tensor.copied() for name, tensor in stored.items()}
        metadata = {_EXPORT_NAMES: json.dumps(export_names(model))} if part == "model" else {}
        save.add_file(f"{part}.safetensors", distcore.TensorFile(stored, metadata).parts())
    other = {
        "version": _VERSION,
        "loss_scale": scale.state(),
        "extra_state": {name: value for name, value in model.state_dict().items() if not isinstance(value, Tensor)},
    }
    save.add_file("other.pickle", [save.pickle(other)])


def read(save: distcore.OpenSave, model: nn.Cell, optimizers: Sequence[nn.Cell], scale: distcore.LossScale) -> None:
    """Nothing is changed until all of the state is known to fit."""
    with save.open("other.pickle") as file:
        other = save.unpickle(file.read())
    if other["version"] > _VERSION:
        raise distcore.DistcoreError(f"its state has version {other['version']}; upgrade distcore-mindspore")
    updates: list[tuple[Tensor, distcore.LazyTensor]] = []
    with ExitStack() as stack:
        for part, tensors in tensors_by_part(model, () if save.only_model else optimizers).items():
            saved = stack.enter_context(_open_part(save, part)).tensors
            _require_same_tensors(part, saved, tensors)
            updates += [(tensor, saved[name]) for name, tensor in tensors.items()]
        for tensor, stored in updates:
            overwrite(tensor, arrays.read_tensor(stored))
    if other["extra_state"]:
        model.load_state_dict(other["extra_state"], strict=False)
    if not save.only_model:
        scale.restore(other["loss_scale"])


@contextmanager
def saved_weights(save: distcore.OpenSave) -> Iterator[Mapping[str, distcore.LazyTensor]]:
    """The model's tensors, under the names for an export."""
    with _open_part(save, "model") as file:
        names = json.loads(file.metadata.get(_EXPORT_NAMES, "{}")) or {name: name for name in file.tensors}
        yield {name: file.tensors[key] for key, name in names.items()}


@contextmanager
def _open_part(save: distcore.OpenSave, part: str) -> Iterator[distcore.TensorFile]:
    if save.has(f"{part}.safetensors"):
        with save.open(f"{part}.safetensors") as file:
            yield distcore.TensorFile.open(file)
    else:
        name = f"{part}.ckpt"
        tensors = mindspore.load_checkpoint(str(save.local_file(name))) if save.has(name) else {}
        yield distcore.TensorFile({name: arrays.lazy(tensor) for name, tensor in tensors.items()})


def _require_same_tensors(part: str, saved: Mapping[str, distcore.LazyTensor], own: Mapping[str, Tensor]) -> None:
    fix = f'build the {part} as the saving job did, or take just the weights with only="model"'
    for name in sorted(saved.keys() ^ own.keys()):
        holder = "the save" if name in saved else "this job"
        raise distcore.DistcoreError(f"only {holder} has the {part}'s {name}; {fix}")
    first_names: dict[int, str] = {}
    for name, tensor in own.items():
        if saved[name].shape != tensor.shape:
            raise distcore.DistcoreError(
                f"the {part}'s {name} has the shape {saved[name].shape} in the save and {tensor.shape} here; {fix}"
            )
        first = first_names.setdefault(id(tensor), name)
        if first != name and saved[first].read() != saved[name].read():
            raise distcore.DistcoreError(f"the {part}'s {first} and {name} differ in the save and are one here; {fix}")
