"""Runs each operator either for real or on fake tensors, and notes what it would allocate on the device.

Weights, and whatever is computed from them, are fake. Data stays real, because samplers, collators and a model's own
mask logic read it, and would otherwise fail or take another path than in the job.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

import distcore
from distcore_torch.rehearsal import internals, unknown
from distcore_torch.rehearsal.internals import FakeTensor
from distcore_torch.rehearsal.ledger import Ledger

#: A new floating-point tensor of this size is fake. Weights begin uninitialised, and data does not.
_FAKE_FROM_BYTES = 2**24
_UNINITIALISED_FAKE_FROM_BYTES = 2**12
#: So is what a pass blows its data up to from this many elements, such as the attention mask of a long row.
_BLOWN_UP_FROM_ELEMENTS = 2**25
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


class FakeDevice(internals.TorchDispatchMode):
    """Every tensor says that it is on the CPU. Those in ``ledger`` stand for the ones on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self._fake_mode = internals.new_fake_mode()
        #: Real storages that a fake value has been written to, so that what they hold means nothing.
        self._overwritten: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._part: str | None = None

    @contextmanager
    def allocating(self, part: str | None) -> Iterator[None]:
        """Count every new tensor under ``part``. With None, only the results of tensors on the device count."""
        outer = self._part
        self._part = part
        try:
            yield
        finally:
            self._part = outer

    def make_fake(self, parameter: nn.Parameter | None) -> None:
        """Replace a parameter's values in place, so that every tie to it stays."""
        if type(parameter) is nn.Parameter and parameter.is_cpu:
            with self._fake_mode:
                data = torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device="cpu")
            fake = nn.Parameter(data, parameter.requires_grad)
            vars(fake).update(vars(parameter) | vars(fake))
            try:
                torch.utils.swap_tensors(parameter, fake)
            except RuntimeError:  # something else holds it
                self._overwritten[id(parameter.untyped_storage())] = parameter.untyped_storage()

    def is_fake(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, FakeTensor) or (
            tensor.layout == torch.strided and id(tensor.untyped_storage()) in self._overwritten
        )

    def __torch_dispatch__(
        self,
        func: internals.Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if any(kind not in (FakeTensor, torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a DTensor calls again with its local tensors
        # DTensor works out shapes on full-size fake tensors of its own, which no rank allocates.
        if func.namespace in ("prim", "profiler") or internals.active_fake_mode() is not None:
            return func(*args, **kwargs)
        inputs = list(_tensors((*args, *kwargs.values())))
        if any(map(self.is_fake, inputs)) or (not inputs and _makes_large_floats(func, args, kwargs)):
            result = self._run_fake(func, args, kwargs, inputs)
        else:
            result = self._fake_if_blown_up(func, args, kwargs, inputs)
            if result is None:
                result = func(*args, **kwargs)
        self._count(func, inputs, result)
        return result

    def _fake_if_blown_up(
        self, func: internals.Operator, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Sequence[torch.Tensor]
    ) -> torch.Tensor | None:
        """In a pass, the fake result of an operator that makes something huge out of real inputs that are not."""
        if self._part != "activations" or func.is_view or func.namespace != "aten" or internals.is_in_place(func):
            return None
        sizes = [size for value in args if isinstance(value, list | tuple) for size in value if isinstance(size, int)]
        most_elements = math.prod(max(size, 1) for size in (*sizes, *(tensor.numel() for tensor in inputs)))
        held = sum(storage.nbytes() for storage in storages(inputs))
        if most_elements < _BLOWN_UP_FROM_ELEMENTS or held >= _BLOWN_UP_FROM_ELEMENTS:
            return None
        try:
            with self._fake_mode:
                result = func(*args, **kwargs)
        except (*internals.NEEDS_VALUES, internals.UnsupportedOperatorException):
            return None
        return result if isinstance(result, torch.Tensor) and result.numel() >= _BLOWN_UP_FROM_ELEMENTS else None

    def _run_fake(
        self, func: internals.Operator, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Sequence[torch.Tensor]
    ) -> object:
        if func is torch.ops.aten._local_scalar_dense.default:
            if not unknown.is_asked_by_the_engine():
                unknown.refuse("this line reads a tensor's value")
            return _made_up_value(inputs[0])
        is_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if func.namespace == "c10d" or (func.is_view and inputs and is_real):
            return func(*args, **kwargs)
        for tensor in _tensors((*internals.written_arguments(func, args), kwargs.get("out"))):
            if not isinstance(tensor, FakeTensor):
                self._overwritten[id(tensor.untyped_storage())] = tensor.untyped_storage()
        if func.__name__.startswith("_foreach") and func.__name__.partition(".")[0].endswith("_"):
            return None  # an optimizer's update in place allocates nothing, and is slow to fake
        try:
            with self._fake_mode:
                return func(*args, **kwargs)
        except internals.NEEDS_VALUES:
            unknown.refuse(f"the result of {func} depends on a tensor's values")
        except internals.UnsupportedOperatorException:
            hint = "the job itself may be fine; register a fake implementation with torch.library.register_fake"
            message = f"{func} cannot run on fake tensors"
            raise distcore.ConfigError(distcore.Finding.error("needs-real-values", "", message, hint)) from None

    def _count(self, func: internals.Operator, inputs: Sequence[torch.Tensor], result: object) -> None:
        ledger = self.ledger
        sources = list(storages(inputs))
        if self._part is None and not any(storage in ledger for storage in sources):
            return
        for storage in storages(_tensors((result,))):
            if storage in ledger or not any(storage is source for source in sources):
                ledger.add(storage, self._part or "activations")
        if func.namespace in _COLLECTIVES and "wait" not in func.__name__:
            for storage in sources:
                if ledger.part_of(storage) == "activations":
                    ledger.assign(storage, "communication")


def storages(tensors: Iterable[torch.Tensor | None]) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        if tensor is None:
            continue
        local = internals.local_tensor(tensor)
        if local.device.type != "meta":
            with suppress(NotImplementedError):  # a sparse tensor has none
                yield local.untyped_storage()


def _made_up_value(tensor: torch.Tensor) -> float:
    if tensor.dtype == torch.bool:
        return False
    return 1.0 if tensor.is_floating_point() else 1


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _makes_large_floats(func: internals.Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    shape = next((value for value in args if isinstance(value, list | tuple)), None)
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    device = kwargs.get("device")
    if shape is None or not dtype.is_floating_point or "randint" in func.__name__ or (device and device.type != "cpu"):
        return False
    limit = _UNINITIALISED_FAKE_FROM_BYTES if func.__name__.startswith("empty") else _FAKE_FROM_BYTES
    return bool(math.prod(shape) * dtype.itemsize >= limit)
