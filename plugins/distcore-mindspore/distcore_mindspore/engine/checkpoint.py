"""The model's and the optimizer's state, in MindSpore's own format. Every rank has all of it, so rank 0 writes it.

::

    model.ckpt       the tensors of the model's ``state_dict()``
    optimizer.ckpt   the optimizer's tensors, named after the parameters that they belong to
    other.pickle     this layout's version, the loss scale, and what the model's ``get_extra_state`` returned
"""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import mindspore
from mindspore import Parameter, Tensor, nn

import distcore
from distcore_mindspore.runtime.tensors import overwrite

_VERSION = 1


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
            tensors |= {f"learning_rate.{param.name}": group["lr"] for param in group["params"]}
    if getattr(optimizer, "dynamic_lr", False):  # a schedule is part of the script; its position is global_step
        skipped |= {id(param) for param in optimizer.learning_rate.get_parameters()}
    elif isinstance(optimizer, nn.Optimizer):
        rates = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate] * optimizer.param_length
        tensors |= {
            f"learning_rate.{param.name}": rate for param, rate in zip(optimizer.parameters, rates, strict=True)
        }
    skipped |= {id(tensor) for tensor in tensors.values()}
    return tensors | {name: param for name, param in optimizer.parameters_and_names() if id(param) not in skipped}


def tensors_by_part(model: nn.Cell, optimizer: nn.Cell | None) -> dict[str, dict[str, Tensor]]:
    """All of the state, under "model" and "optimizer"."""
    parts = {"model": model_tensors(model)}
    return parts if optimizer is None else parts | {"optimizer": _optimizer_tensors(optimizer, model)}


def write(folder: Path, model: nn.Cell, optimizer: nn.Cell | None, loss_scale: distcore.LossScale) -> None:
    for part, tensors in tensors_by_part(model, optimizer).items():
        if tensors:
            _save([{"name": name, "data": tensor} for name, tensor in tensors.items()], folder / f"{part}.ckpt")
    other = {
        "version": _VERSION,
        "loss_scale": loss_scale.state(),
        "extra_state": {name: value for name, value in model.state_dict().items() if not isinstance(value, Tensor)},
    }
    (folder / "other.pickle").write_bytes(pickle.dumps(other))


def read(folder: Path, model: nn.Cell, optimizer: nn.Cell | None, loss_scale: distcore.LossScale) -> None:
    """Nothing is changed until all of the state is known to fit."""
    other = pickle.loads((folder / "other.pickle").read_bytes())
    if other["version"] > _VERSION:
        raise distcore.DistcoreError(f"its state has version {other['version']}; upgrade distcore-mindspore")
    updates: list[tuple[Tensor, Tensor]] = []
    for part, tensors in tensors_by_part(model, optimizer).items():
        file = folder / f"{part}.ckpt"
        saved = mindspore.load_checkpoint(str(file)) if file.exists() else {}
        _require_same_tensors(part, saved, tensors)
        updates += [(tensor, saved[name]) for name, tensor in tensors.items()]
    for tensor, value in updates:
        overwrite(tensor, value)
    if other["extra_state"]:
        model.load_state_dict(other["extra_state"], strict=False)
    loss_scale.restore(other["loss_scale"])


def _require_same_tensors(part: str, saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    fix = f"build the {part} as the saving job did, or carry only the weights over with export()"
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


def export(model: nn.Cell, file: Path) -> None:
    """``save_checkpoint`` deletes an earlier file before it writes, so write beside it and rename."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=file.parent) as folder:
        partial = Path(folder, f"model{file.suffix}")
        _save(model, partial)
        partial.replace(file)


def _save(content: object, file: Path) -> None:
    """MindSpore makes its file readable by the owner alone. Give it the permissions of any other new file."""
    file.touch()
    permissions = file.stat().st_mode
    mindspore.save_checkpoint(content, str(file), format=file.suffix.removeprefix("."))
    file.chmod(permissions)
