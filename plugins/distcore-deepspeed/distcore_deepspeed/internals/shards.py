"""Let a script read and edit parameters between steps at ZeRO stage 3.

DeepSpeed leaves a large parameter as an empty tensor, so that clamping or averaging it does nothing. It keeps a small
one whole, and throws that copy away at the next update. Here a large parameter shows this rank's shard, as under FSDP,
and a whole copy is written back before it is freed.
"""

# DeepSpeed attaches its state to other objects at run time, where mypy cannot see it.
# mypy: disable-error-code="attr-defined, union-attr"

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

import distcore
from distcore_deepspeed.internals.module_calls import parameter_offload
from distcore_deepspeed.internals.patching import overriding, replace, require
from distcore_deepspeed.internals.slices import Slice, is_on_nvme, shard_slices


class Shards:
    """The parameters of one engine at stage 3, with or without an optimizer."""

    def __init__(self, engine: deepspeed.DeepSpeedEngine) -> None:
        _watch_freeing()
        self._offload = parameter_offload(engine)
        self._names = {parameter: name for name, parameter in engine.module.named_parameters()}
        #: The real shards of the parameters that the script has assigned to.
        self._displaced: dict[nn.Parameter, torch.Tensor] = {}
        self._is_on_nvme = is_on_nvme(engine) or self._offload.offload_device == "nvme"
        for parameter in self._names:
            is_plain = not self._is_on_nvme and parameter.ds_tensor.dtype == parameter.dtype  # and so not quantised
            parameter.distcore_slice = slice_of(parameter) if is_plain else None
            parameter.distcore_shows_shard = False
            # DeepSpeed would otherwise free the small parameters too, until it has recorded the order of the modules.
            parameter.is_external_param |= parameter.ds_persist
        self.note_versions()
        _gather_before_other_hooks(engine.module, self._offload)

    def show(self) -> None:
        """Make each small parameter whole, and each large one its shard. It is a collective."""
        for parameter in self._names:
            # Showing a shard that is offloaded would move the parameter, and so `model.device`, to the CPU.
            is_near = parameter.ds_tensor.device.type == parameter.device.type
            parameter.distcore_shows_shard = is_near and parameter.distcore_slice is not None
            if parameter.distcore_shows_shard and parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                parameter.data = parameter.distcore_slice.of(parameter.ds_tensor)
        self.gather_small()

    def hide(self) -> None:
        """Make every parameter empty, as DeepSpeed expects when it starts."""
        self.release()
        for parameter in self._names:
            parameter.distcore_shows_shard = False
            parameter.data = parameter.data.new_empty(0)

    def is_kept_whole(self, parameter: nn.Parameter) -> bool:
        """Whether it is small, and every rank has all of it now."""
        return bool(parameter.ds_persist) and is_whole(parameter)

    def gather_small(self) -> None:
        small = [parameter for parameter in self._offload.persistent_parameters if not is_whole(parameter)]
        if small:
            small[0].all_gather(small)

    def keep_assignments(self) -> None:
        """Where the script has assigned to a shard's ``.data``, have DeepSpeed gather those values.

        The real shard is left as it is until ``settle_assignments``. A script that swaps in averaged weights for an
        evaluation holds on to it, and assigns it back.
        """
        for parameter in self._names:
            is_shown = parameter.distcore_shows_shard and parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE
            piece = parameter.distcore_slice
            if not is_shown or not piece.size or parameter.data_ptr() == parameter.ds_tensor.data_ptr():
                continue
            real = self._displaced.setdefault(parameter, parameter.ds_tensor.data)
            if parameter.data_ptr() == real.data_ptr():
                parameter.ds_tensor.data = self._displaced.pop(parameter)
                continue
            values = parameter.data.reshape(-1)
            if len(values) == parameter.ds_numel:
                values = values.narrow(0, piece.start, piece.size)
            parameter.ds_tensor.data = torch.zeros_like(real)
            parameter.data = piece.of(parameter.ds_tensor).copy_(values)

    def settle_assignments(self) -> None:
        """Copy the assigned values into the real shards. Call it after ``release``."""
        while self._displaced:
            parameter, real = self._displaced.popitem()
            parameter.ds_tensor.data = real.copy_(parameter.ds_tensor.data)
            parameter.data = parameter.distcore_slice.of(real)

    def release(self) -> None:
        """Free every whole copy, and keep the edits to it."""
        self.keep_assignments()
        for parameter in self._names:
            if not parameter.ds_persist:
                _write_back(parameter)
        self._offload.partition_all_parameters()

    def release_large(self) -> None:
        """DeepSpeed holds on to parameters after a forward pass, in the hope of a backward pass."""
        self._offload.release_backward_leftovers()
        self.keep_assignments()
        large = (parameter for parameter in self._names if not parameter.ds_persist)
        if any(parameter.ds_status != ZeroParamStatus.NOT_AVAILABLE for parameter in large):
            self.release()
        self.gather_small()

    def note_new_weights(self) -> None:
        """Call it after writing to the shards."""
        for parameter in self._names:
            replace(parameter, "ds_secondary_tensor", None)  # the copy that hpZ keeps within a node
        self.gather_small()
        self.note_versions()

    def note_versions(self) -> None:
        self._versions = {parameter: (parameter._version, parameter.ds_tensor._version) for parameter in self._names}

    def refuse_lost_edits(self) -> None:
        for parameter, (version, shard_version) in self._versions.items():
            if parameter._version == version or parameter.distcore_shows_shard:
                continue
            if self._is_on_nvme:
                fix = "with offload to NVMe the change would be lost; offload to cpu instead"
            elif not parameter.ds_persist and parameter.ds_tensor._version == shard_version:
                fix = "it was empty; edit it inside `with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):`"
            else:
                continue
            raise distcore.DistcoreError(f"{self._names[parameter]} was changed in place at ZeRO stage 3, but {fix}")


def own_shard(parameter: nn.Parameter) -> tuple[int, torch.Tensor] | None:
    """Where this rank's shard starts in the parameter, and its values; None if they are quantised or on NVMe."""
    piece = getattr(parameter, "distcore_slice", None)
    return piece and (piece.start, piece.of(parameter.ds_tensor))


def _gather_before_other_hooks(model: nn.Module, offload: object) -> None:
    """Let a module's own hooks see whole parameters, as those of spectral norm, weight norm and pruning must."""
    handles = [
        require(offload, "fwd_pre_hook"),
        *require(offload, "forward_hooks"),
        *require(offload, "backward_hooks"),
    ]
    deepspeeds = {handle.id for handle in handles}
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for key in [key for key in hooks if key not in deepspeeds]:
            hooks[key] = hooks.pop(key)


def slice_of(parameter: nn.Parameter) -> Slice:
    """The elements of a parameter that are in this rank's shard."""
    group = parameter.ds_process_group
    return next(shard_slices([parameter.ds_numel], dist.get_rank(group), dist.get_world_size(group)))


def is_whole(parameter: nn.Parameter) -> bool:
    return bool(parameter.ds_status == ZeroParamStatus.AVAILABLE)


def _write_back(parameter: nn.Parameter) -> None:
    shard = own_shard(parameter)
    if shard and is_whole(parameter):
        start, values = shard
        values.data.copy_(parameter.data.reshape(-1).narrow(0, start, len(values)))


@functools.cache
def _watch_freeing() -> None:
    def write_back_and_free(parameter: nn.Parameter) -> None:
        if parameter.ds_persist:
            _write_back(parameter)
        watcher = getattr(parameter, "distcore_before_freeing", None)
        if watcher is not None:
            watcher(parameter)
        free(parameter)
        if getattr(parameter, "distcore_shows_shard", False):
            parameter.data = parameter.distcore_slice.of(parameter.ds_tensor)

    free = replace(partition_parameters, "free_param", write_back_and_free)


@contextmanager
def showing_shapes(parameters: Iterable[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Give each empty parameter its shape, but no memory, so that ``make_optimizer`` can group by ``ndim``."""
    emptied = {
        parameter: parameter.data
        for parameter in parameters
        if hasattr(parameter, "ds_shape") and not parameter.numel()
    }
    for parameter, data in emptied.items():
        parameter.data = data.new_zeros(()).expand(parameter.ds_shape)
    try:
        yield list(emptied)
    finally:
        for parameter, data in emptied.items():
            parameter.data = data


@contextmanager
def refusing_edits(shown: Iterable[nn.Parameter], names: Mapping[nn.Parameter, str]) -> Iterator[None]:
    """For ``make_optimizer``, in which an edit of what ``showing_shapes`` has ``shown`` would be lost."""
    marks = {parameter: parameter.data for parameter in shown if parameter.is_floating_point() and parameter.numel()}
    for data in marks.values():
        data.fill_(torch.finfo(data.dtype).tiny)  # as good as zero, but no initialiser gives it
    try:
        yield
    except RuntimeError as error:
        if marks and "refers to a single memory location" in str(error):
            raise _edit_error("a weight") from error
        raise
    for parameter, data in marks.items():
        if parameter.data_ptr() != data.data_ptr() or data[(0,) * data.ndim] != torch.finfo(data.dtype).tiny:
            raise _edit_error(names[parameter])


def _edit_error(name: str) -> distcore.ConfigError:
    message = f"it changes {name}, which has no values there at ZeRO stage 3"
    return distcore.ConfigError.of("make_optimizer", message, "change it where the model is made")


@contextmanager
def explaining_shape_errors() -> Iterator[None]:
    """For a backward pass, where autograd meets a shard in place of a whole parameter."""
    try:
        yield
    except RuntimeError as error:
        if not re.search(r"returned an invalid gradient|must be a matrix|The size of tensor", str(error)):
            raise
        raise distcore.DistcoreError(
            "at ZeRO stage 3 a large parameter is whole only while its module runs, and this loss needs one at another "
            "time, as a penalty on the weights or on a gradient does; compute it in the module's forward(), use the "
            f"optimizer's weight_decay, or use zero_stage 2 ({error})"
        ) from error


def shard(model: nn.Module, config: dict[str, object], dtype: torch.dtype) -> None:
    """Divide an existing model's parameters among the ranks, with rank 0's values."""
    partition = require(deepspeed.zero.Init, "_zero_init_param")

    def cast_and_partition(init: deepspeed.zero.Init, parameter: nn.Parameter) -> None:
        """zero.Init does not cast what already exists. Casting the model first would need memory for all of it."""
        if dtype != torch.float32 and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
        partition(init, parameter)

    with overriding(deepspeed.zero.Init, "_zero_init_param", cast_and_partition):
        deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=dtype)
