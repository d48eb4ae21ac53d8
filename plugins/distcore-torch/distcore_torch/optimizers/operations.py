"""Notice the operations in an optimizer's step that bear on how its parameters may be divided."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from distcore_torch.intercepting import Function, Interceptor

#: These pick elements out, or make a tensor of another size, and combine nothing.
_SELECTIONS = ("__getitem__", "masked_select", "new")


class Operations(Interceptor):
    """A context that records what kinds of operation run in it."""

    def __init__(self) -> None:
        super().__init__()
        #: Whether any result is in half precision.
        self.has_rounding = False
        #: The first function that makes one number of several elements, as a norm or a mean does.
        self.reduction: str | None = None
        #: The first function of ``torch.distributed``.
        self.collective: str | None = None

    def intercept(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        outputs = _dense_tensors_in(result)
        if any(output.is_floating_point() and output.itemsize < 4 for output in outputs):
            self.has_rounding = True
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            self.collective = self.collective or name
        elif args and not name.startswith(_SELECTIONS) and _is_reduced(_dense_tensors_in(args[0]), outputs):
            self.reduction = self.reduction or name
        return result


def _dense_tensors_in(value: object) -> list[torch.Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in values if isinstance(tensor, torch.Tensor) and not tensor.is_sparse]


def _is_reduced(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
    """A truth value does not count, since it is a test such as for NaN, and neither does a view."""
    sizes = [output.numel() for output in outputs if output.dtype != torch.bool and output._base is None]
    return bool(inputs and sizes) and max(sizes) < max(tensor.numel() for tensor in inputs)
