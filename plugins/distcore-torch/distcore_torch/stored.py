"""Parameters whose values are still in files, so that each rank can read only its share of them.

A model's factory may do anything with what it has loaded: wrap it for LoRA, convert it, resize its embeddings. So such
a parameter looks like any other. Its memory is reserved but untouched, and is filled if the factory uses its values.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from distcore_torch.dtensors import Region
from distcore_torch.intercepting import Function, Interceptor

#: Takes a region of a tensor, and yields blocks of its values, each with its position within that region.
Reader = Callable[[Region], Iterator[tuple[Region, torch.Tensor]]]
#: Identifies a StoredTensor on every rank: the index of its reader, and its types.
Reference = tuple[int, tuple[torch.dtype, ...]]

#: The functions that neither read nor write values. Any other has its arguments filled first.
_NEED_NO_VALUES = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement", "stride"),
    *("element_size", "is_contiguous", "is_complex", "is_floating_point", "requires_grad_", "detach", "data_ptr"),
    *("empty_like", "zeros_like", "register_hook", "_use_count", "_has_compatible_shallow_copy_type"),
}
_CONVERSIONS = {"to", "float", "double", "half", "bfloat16", "cpu"}
_CURRENT: ContextVar[DeferredReads | None] = ContextVar("deferred_reads", default=None)


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet."""

    shape: torch.Size
    #: The types to which it has been converted, in order. Each may round it.
    dtypes: tuple[torch.dtype, ...]
    reader: Reader

    def read(self, region: Region = (), out: torch.Tensor | None = None) -> torch.Tensor:
        """The values in ``region``, which has a slice for each leading dimension."""
        ranges = [
            range(size)[region[axis] if axis < len(region) else slice(None)] for axis, size in enumerate(self.shape)
        ]
        if out is None:
            out = torch.empty([len(span) for span in ranges], dtype=self.dtypes[-1], device="cpu")
        for place, block in self.reader(tuple(slice(span.start, span.stop) for span in ranges)):
            for dtype in self.dtypes[:-1]:
                block = block.to(dtype)
            out[place].copy_(block)
        return out


class DeferredReads(Interceptor):
    """Watches what a factory does with the tensors that it has not read."""

    def __init__(self, is_split: bool = True) -> None:
        super().__init__()
        #: Whether a rank will hold only a part of the model.
        self.is_split = is_split
        self._offered: list[StoredTensor] = []
        self._unread: weakref.WeakKeyDictionary[torch.UntypedStorage, StoredTensor] = weakref.WeakKeyDictionary()

    @staticmethod
    def current() -> DeferredReads | None:
        """Return None unless an Engine is calling the factory, and will read the values afterwards."""
        return _CURRENT.get()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context for one call of the factory. Any earlier call is forgotten."""
        self._offered.clear()
        self._unread.clear()
        token = _CURRENT.set(self)
        try:
            with self:
                yield
        finally:
            _CURRENT.reset(token)

    def defer(self, parameter: nn.Parameter, stored: StoredTensor) -> None:
        """Make ``parameter`` stand for ``stored``. Every rank must defer the same tensors in the same order."""
        self._offered.append(stored)
        placeholder = nn.Parameter(self._placeholder(stored), parameter.requires_grad)
        vars(placeholder).update(vars(parameter))
        torch.utils.swap_tensors(parameter, placeholder)

    def references(self, model: nn.Module) -> dict[str, Reference]:
        """The parameters that still stand for a whole StoredTensor."""
        numbers = {stored.reader: number for number, stored in enumerate(self._offered)}
        found = {name: self._whole(parameter) for name, parameter in model.named_parameters()}
        return {name: (numbers[stored.reader], stored.dtypes) for name, stored in found.items() if stored}

    def resolve(self, reference: Reference) -> StoredTensor:
        return dataclasses.replace(self._offered[reference[0]], dtypes=reference[1])

    def read_remaining(self) -> None:
        """Fill every tensor that is still unread and in use. Empty the parameters that are to be split first."""
        for storage in list(self._unread):
            self._fill(storage)

    def intercept(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        name = getattr(func, "__name__", "")
        if not self._unread or name in _NEED_NO_VALUES:
            return func(*args, **kwargs)
        if name in _CONVERSIONS and (stored := self._whole(args[0])) and not _is_recorded(args[0]):
            sample = func(args[0].new_empty(0), *args[1:], **kwargs) if "memory_format" not in kwargs else None
            if isinstance(sample, torch.Tensor) and sample.is_cpu:
                if sample.dtype != stored.dtypes[-1]:
                    return self._placeholder(dataclasses.replace(stored, dtypes=(*stored.dtypes, sample.dtype)))
                if not kwargs.get("copy"):
                    return args[0]
        for argument in (*args, *kwargs.values()):
            items = argument if isinstance(argument, list | tuple) else (argument,)
            for value in items:
                if self._stored_behind(value):
                    self._fill(value.untyped_storage())
        return func(*args, **kwargs)

    def _placeholder(self, stored: StoredTensor) -> torch.Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtypes[-1], device="cpu")
        self._unread[tensor.untyped_storage()] = stored
        return tensor

    def _stored_behind(self, value: object) -> StoredTensor | None:
        if type(value) is not torch.Tensor and type(value) is not nn.Parameter:
            return None
        return self._unread.get(value.untyped_storage()) if value.layout == torch.strided and value.is_cpu else None

    def _whole(self, tensor: torch.Tensor) -> StoredTensor | None:
        stored = self._stored_behind(tensor)
        return stored if stored and tensor.shape == stored.shape and tensor.is_contiguous() else None

    def _fill(self, storage: torch.UntypedStorage) -> None:
        stored = self._unread.pop(storage)
        stored.read(out=torch.empty(0, dtype=stored.dtypes[-1], device="cpu").set_(storage).view(stored.shape))


def _is_recorded(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
