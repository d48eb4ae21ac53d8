"""Let a script compute with a sharded parameter outside the forward pass of its unit, as a weight penalty does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils._pytree import tree_leaves, tree_map_only

#: What asks about a tensor, or about this rank's shard of it, and computes nothing with its values.
_QUESTIONS = frozenset(
    {
        *("__get__", "__set__", "__delete__", "__dir__", "__len__", "__repr__", "__format__", "__hash__"),
        *("__reduce_ex__", "__deepcopy__", "data_ptr", "detach", "dim", "element_size", "get_device", "has_names"),
        *("is_complex", "is_contiguous", "is_floating_point", "is_inference", "is_pinned", "ndimension", "nelement"),
        *("numel", "register_hook", "register_post_accumulate_grad_hook", "size", "storage_offset", "stride"),
        "untyped_storage",
    }
)
#: The attributes that do compute.
_TRANSPOSES = (torch.Tensor.T, torch.Tensor.mT, torch.Tensor.H, torch.Tensor.mH)
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")


class WholeOnUse:
    """Gathers a sharded parameter when the script computes with it, and averages the gradient that comes of that.

    FSDP2 gathers a parameter only while its unit runs. At any other time the script finds a DTensor, which cannot be
    mixed with the loss. Every rank must use the same parameters in the same order, since each use is a collective.

    Args:
        parameters: Parameters that FSDP2 has sharded.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = [parameter for parameter in parameters if type(cast("object", parameter)) is DTensor]
        #: The leaves that collect each parameter's gradient. FSDP2 adds to its own on another stream.
        self._leaves: dict[torch.Tensor, torch.Tensor] = {}
        self._is_on = False
        guard = self

        class ShardedParameter(DTensor):
            """A class of its own, since a function mode would slow down every other operation too."""

            __slots__ = ()

            @classmethod
            def __torch_function__(
                cls, function: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
            ) -> object:
                return guard._call(function, arguments, keywords or {})

        self._class = ShardedParameter

    def turn(self, on: bool) -> None:
        """Start or stop gathering. It must be off for a backward pass, an update and a checkpoint."""
        if on != self._is_on:
            self._is_on = on
            _set_class(self._parameters, self._class if on else DTensor)

    @contextmanager
    def turned(self, on: bool) -> Iterator[None]:
        was_on = self._is_on
        self.turn(on)
        try:
            yield
        finally:
            self.turn(was_on)

    def add_gradients(self) -> list[torch.Tensor]:
        """After a backward pass, add what it gave the gathered copies to their parameters, and return those."""
        reached = []
        for parameter, leaf in self._leaves.items():
            if leaf.grad is not None:
                parameter.grad = leaf.grad if parameter.grad is None else parameter.grad + leaf.grad
                leaf.grad = None
                reached.append(parameter)
        return reached

    def forget_copies(self) -> None:
        """Call it after an update, when no backward pass can reach the earlier copies any more."""
        self._leaves.clear()

    def _call(self, function: Callable[..., object], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> object:
        tensors = [value for value in tree_leaves((arguments, keywords)) if isinstance(value, DTensor)]
        watched = [tensor for tensor in tensors if type(tensor) is self._class]
        _set_class(watched, DTensor)
        try:
            # A script that brings DTensors of its own knows about shards.
            if len(watched) == len(tensors) and _computes(function, arguments):
                arguments, keywords = tree_map_only(DTensor, self._gather, (arguments, keywords))
            return function(*arguments, **keywords)
        finally:
            _set_class(watched, self._class)

    def _gather(self, parameter: DTensor) -> torch.Tensor:
        if not (torch.is_grad_enabled() and parameter.requires_grad):
            return cast("DTensor", parameter.detach()).full_tensor()
        if parameter not in self._leaves:
            self._leaves[parameter] = parameter.detach().requires_grad_()
        # The first axis is the data ranks', whose losses are averaged. Tensor-parallel ranks repeat one loss.
        others = [Replicate()] * (parameter.device_mesh.ndim - 1)
        whole = cast("DTensor", self._leaves[parameter]).full_tensor(grad_placements=[Partial(), *others])
        ranks = parameter.device_mesh.size(0)
        whole.register_hook(lambda gradient: gradient / ranks)
        return whole


def _computes(function: Callable[..., object], arguments: Sequence[Any]) -> bool:
    """Whether this call reads a parameter's values, rather than asking about it or editing its shard in place."""
    name = getattr(function, "__name__", "")
    if name in _QUESTIONS:
        return any(getattr(function, "__self__", None) is attribute for attribute in _TRANSPOSES)
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return not (is_in_place and any(isinstance(value, DTensor) for value in tree_leaves(arguments[:1])))


def _set_class(tensors: Iterable[torch.Tensor], kind: type[DTensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = kind
