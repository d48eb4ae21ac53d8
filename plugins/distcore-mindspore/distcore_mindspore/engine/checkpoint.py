"""The model's and the optimizer's state, in MindSpore's own format. Every rank has all of it, so rank 0 writes it.

::

    model.ckpt       the tensors of the model's ``state_dict()``
    optimizer.ckpt   the optimizer's tensors, named after the parameters that they belong to
    other.pickle     this layout's version, the loss scale, and what the model's ``get_extra_state`` returned
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import mindspore
import numpy
from mindspore import Parameter, Tensor, nn

import distcore
from distcore_mindspore.runtime.tensors import overwrite

_VERSION = 1
_RATE = "learning_rate."
EXPORT_SUFFIXES = (".ckpt", ".safetensors")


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


def tensors_by_part(model: nn.Cell, optimizer: nn.Cell | None) -> dict[str, dict[str, Tensor]]:
    """All of the state, under "model" and "optimizer"."""
    parts = {"model": model_tensors(model)}
    return parts if optimizer is None else parts | {"optimizer": _optimizer_tensors(optimizer, model)}


def optimizer_settings(model: nn.Cell, optimizer: nn.Cell) -> dict[str, list[float]]:
    """The settings that loading would overwrite. Weight decay and schedules are the script's own."""
    tensors = _optimizer_tensors(optimizer, model)
    rates = {id(tensor): tensor for name, tensor in tensors.items() if name.startswith(_RATE)}
    settings = {"learning rate": sorted({float(rate) for rate in rates.values()})}
    if "momentum" in tensors:
        settings["momentum"] = [float(tensors["momentum"])]
    return settings


def non_finite(parameters: Mapping[str, Tensor]) -> list[str]:
    return [name for name, value in parameters.items() if not numpy.isfinite(value.float().asnumpy()).all()]


def write(save: distcore.NewSave, model: nn.Cell, optimizer: nn.Cell | None, loss_scale: distcore.LossScale) -> None:
    for part, tensors in tensors_by_part(model, optimizer).items():
        if tensors:
            _save_tensors(tensors, save.local_file(f"{part}.ckpt"))
    other = {
        "version": _VERSION,
        "loss_scale": loss_scale.state(),
        "extra_state": {name: value for name, value in model.state_dict().items() if not isinstance(value, Tensor)},
    }
    save.add_file("other.pickle", [save.pickle(other)])


def read(save: distcore.OpenSave, model: nn.Cell, optimizer: nn.Cell | None, loss_scale: distcore.LossScale) -> None:
    """Nothing is changed until all of the state is known to fit."""
    with save.open("other.pickle") as file:
        other = save.unpickle(file.read())
    if other["version"] > _VERSION:
        raise distcore.DistcoreError(f"its state has version {other['version']}; upgrade distcore-mindspore")
    updates: list[tuple[Tensor, Tensor]] = []
    for part, tensors in tensors_by_part(model, None if save.only_model else optimizer).items():
        saved = _load_tensors(save, part)
        _require_same_tensors(part, saved, tensors)
        updates += [(tensor, saved[name]) for name, tensor in tensors.items()]
    for tensor, value in updates:
        overwrite(tensor, value)
    if other["extra_state"]:
        model.load_state_dict(other["extra_state"], strict=False)
    if not save.only_model:
        loss_scale.restore(other["loss_scale"])


def _require_same_tensors(part: str, saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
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
        if first != name and saved[first].asnumpy().tobytes() != saved[name].asnumpy().tobytes():
            raise distcore.DistcoreError(f"the {part}'s {first} and {name} differ in the save and are one here; {fix}")


def export_model(model: nn.Cell, export: distcore.Export) -> Path:
    file = _export_file(export)
    _save(model, file)
    if export.dtype is not None:
        _save_tensors(mindspore.load_checkpoint(str(file), format=_format_of(file)), file, export.dtype)
    return file


def export_save(save: distcore.OpenSave, export: distcore.Export) -> Path:
    file = _export_file(export)
    _save_tensors(_load_tensors(save, "model"), file, export.dtype)
    return file


def _export_file(export: distcore.Export) -> Path:
    """The destination itself if it ends in .ckpt or .safetensors, or else model.ckpt in that folder."""
    file = export.path if export.path.suffix in EXPORT_SUFFIXES else export.path / "model.ckpt"
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _load_tensors(save: distcore.OpenSave, part: str) -> Mapping[str, Tensor]:
    name = f"{part}.ckpt"
    return mindspore.load_checkpoint(str(save.local_file(name))) if save.has(name) else {}


def _save_tensors(tensors: Mapping[str, Tensor], file: Path, dtype: str | None = None) -> None:
    entries = []
    for name, tensor in tensors.items():
        if dtype is not None and tensor.is_floating_point():
            tensor = tensor.astype(getattr(mindspore, dtype))
        entries.append({"name": name, "data": tensor})
    _save(entries, file)


def _save(content: object, file: Path) -> None:
    """MindSpore makes its file readable by the owner alone. Give it the permissions of any other new file."""
    file.touch()
    permissions = file.stat().st_mode
    mindspore.save_checkpoint(content, str(file), format=_format_of(file))
    file.chmod(permissions)


def _format_of(file: Path) -> str:
    return file.suffix.removeprefix(".")
