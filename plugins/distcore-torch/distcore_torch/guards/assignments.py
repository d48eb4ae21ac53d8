"""Make ``parameter.data = ...`` change a sharded or split parameter, as a momentum teacher's update relies on.

torch gives the DTensor the new value's shape and type, and leaves its shard as it was, without an error.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distcore_torch import internals
from distcore_torch.dtensors import is_dtensor

_PLAIN_DATA: Any = torch.Tensor.data
#: The results of ``.data`` that the script still holds, each with the id of the tensor whose shard it shares.
_aliases = WeakIdKeyDictionary()


@functools.cache
def keep_assignments() -> None:
    """Change ``.data`` of every DTensor in this process."""
    from torch.distributed.tensor import DTensor

    DTensor.data = property(_read, _assign)  # type: ignore[assignment]


def _read(tensor: torch.Tensor) -> torch.Tensor:
    alias: torch.Tensor = _PLAIN_DATA.__get__(tensor)
    _aliases[alias] = id(tensor)
    return alias


def _assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """The shard is overwritten and not replaced, since FSDP2 gathers from its memory."""
    if not is_dtensor(value) or (value.shape, value.dtype, value.device) != (tensor.shape, tensor.dtype, tensor.device):
        _PLAIN_DATA.__set__(tensor, value)
        return
    # A script that swaps other weights in keeps the present ones in this way, to put them back later.
    for alias, owner in list(_aliases.items()):
        if owner == id(tensor) and alias is not value:
            internals.copy_shard(alias)
            del _aliases[alias]
    _PLAIN_DATA.__get__(tensor).copy_(value.detach())
