"""Refuse a forward pass that changes a large parameter at stage 3.

An edit of the whole copy is dropped with that copy. An edit of the shard may come after DeepSpeed has prefetched it.
"""

# DeepSpeed attaches its state to parameters at run time, where mypy cannot see it.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from typing import NoReturn

import deepspeed
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

import distcore
from distcore_deepspeed.internals.patching import require
from distcore_deepspeed.internals.shards import is_whole, own_shard

_PERIOD = 100


class EditsInForward:
    """Watches a model's first call and every hundredth from then on, since comparing values makes the host wait."""

    def __init__(self, engine: deepspeed.DeepSpeedEngine) -> None:
        self._model: nn.Module = engine.module
        is_gathered_exactly = not require(engine, "zero_quantized_weights")()
        self._names = {
            parameter: name
            for name, parameter in self._model.named_parameters()
            if is_gathered_exactly and not parameter.ds_persist and own_shard(parameter)
        }
        self._calls = 0
        #: During a watched call, the checksum of each shard when the call began or its parameter was last freed.
        self._checksums: dict[nn.Parameter, int] = {}
        self._hooks_of_call: list[RemovableHandle] = []
        # Lambdas, since copy.deepcopy(model) would copy this object along with a bound method.
        self._hooks = [
            self._model.register_forward_pre_hook(torch.compiler.disable(lambda *_: self._begin())),
            self._model.register_forward_hook(torch.compiler.disable(lambda *_: self._end()), always_call=True),
        ]

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _begin(self) -> None:
        is_watched = self._calls % _PERIOD == 0
        self._calls += 1
        if not (is_watched and self._names):
            return
        for parameter in self._names:
            self._checksums[parameter] = _checksum_of_shard(parameter)
            parameter.distcore_before_freeing = self._check_copy
        check_shards = torch.compiler.disable(self._check_shards)
        for module in self._model.modules():
            if module is not self._model and not self._names.keys().isdisjoint(module.parameters(recurse=False)):
                self._hooks_of_call.append(module.register_forward_pre_hook(check_shards, prepend=True))

    def _end(self) -> None:
        watched = list(self._checksums)
        while self._hooks_of_call:
            self._hooks_of_call.pop().remove()
        for parameter in watched:
            parameter.distcore_before_freeing = None
        try:
            for parameter in watched:  # DeepSpeed keeps some whole for the backward pass
                self._check_copy(parameter)
        finally:
            self._checksums = {}

    def _check_shards(self, module: nn.Module, _: object) -> None:
        """It runs before DeepSpeed gathers the module's parameters."""
        for parameter in self._checksums.keys() & module.parameters(recurse=False):
            is_shown = parameter.distcore_shows_shard and parameter.ds_status.name == "NOT_AVAILABLE"
            is_assigned = is_shown and parameter.numel() and parameter.data_ptr() != parameter.ds_tensor.data_ptr()
            if is_assigned or _checksum_of_shard(parameter) != self._checksums[parameter]:
                self._refuse(parameter)

    def _check_copy(self, parameter: nn.Parameter) -> None:
        """``GatheredParameters`` has written an edit of the script's to the shard by now, so that passes."""
        shard = own_shard(parameter)
        if shard is None or not is_whole(parameter):
            return
        start, values = shard
        copy = parameter.data.reshape(-1).narrow(0, start, len(values))
        if not torch.allclose(copy, values.to(copy.device), rtol=0, atol=0, equal_nan=True):
            self._refuse(parameter)
        self._checksums[parameter] = _checksum_of_shard(parameter)

    def _refuse(self, parameter: nn.Parameter) -> NoReturn:
        raise distcore.DistcoreError(
            f"the forward pass changes {self._names[parameter]}, but at ZeRO stage 3 it has only a temporary copy, so "
            "the change would be lost; make the change between steps, or use zero_stage 2"
        )


def _checksum_of_shard(parameter: nn.Parameter) -> int:
    return int(parameter.ds_tensor.data.view(torch.int16).sum(dtype=torch.int16))
