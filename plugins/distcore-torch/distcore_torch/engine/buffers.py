"""Copy a model's buffers before a step, and put them back if the step is skipped. The host need not wait to know."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import SupportsFloat

import torch
from torch import nn

from distcore_torch import internals
from distcore_torch.engine.update import PendingNorm

#: A buffer above this size is copied only if the first steps change it, or once an operation has. Most are masks.
_LARGE_BYTES = 1 << 20
#: Above this size, as for large integer ones such as quantised weights, not even the first steps get a copy.
_HUGE_BYTES = 1 << 28
_FIRST_STEPS = 3

#: A module, the name of one of its buffers, and that buffer.
_Place = tuple[nn.Module, str, torch.Tensor]


class _Pack:
    """Buffers of one type with their copy, which is one tensor, so that each operation is one kernel."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        self.buffers = buffers
        self._before, self.copies = self._allocate()
        self._scratch: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    def _allocate(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        sizes = [buffer.numel() for buffer in self.buffers]
        flat = self.buffers[0].new_empty(sum(sizes))
        return flat, [part.view(buffer.shape) for part, buffer in zip(flat.split(sizes), self.buffers, strict=True)]

    def keep(self) -> None:
        torch._foreach_copy_(self.copies, self.buffers)

    def restore_unless(self, was_applied: torch.Tensor) -> None:
        self._scratch = self._scratch or self._allocate()
        flat, parts = self._scratch
        torch._foreach_copy_(parts, self.buffers)
        torch.where(was_applied, flat, self._before, out=flat)
        torch._foreach_copy_(self.buffers, parts)


class BufferCopies:
    """A copy of the buffers that a model has on a device, from before a step."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._registries = [(module, internals.buffers_of(module)) for module in model.modules()]
        self._places: list[_Place] = []
        self._packs: list[_Pack] = []
        #: Which buffers ``_packs`` were made for.
        self._outline: list[tuple[int, torch.Size]] = []
        #: The buffers that are taken to be constant, by their id, each with its version at that time.
        self._constants: dict[int, tuple[torch.Tensor, int]] = {}
        self._steps = 0
        self._changed: set[int] = set()
        for buffer in filter(self._can_copy, model.buffers()):
            if buffer.nbytes > (_HUGE_BYTES if buffer.is_floating_point() else _LARGE_BYTES):
                self._constants[id(buffer)] = buffer, internals.version_of(buffer)

    @torch.no_grad()
    def keep(self) -> None:
        self._places = [
            (module, name, buffer)
            for module, registry in self._registries
            if registry
            for name, buffer in registry.items()
            if buffer is not None
        ]
        for key, (buffer, version) in list(self._constants.items()):
            if internals.version_of(buffer) != version:
                del self._constants[key]
        self._arrange([buffer for _, _, buffer in self._places if id(buffer) not in self._constants])
        for pack in self._packs:
            pack.keep()

    def _arrange(self, buffers: Sequence[torch.Tensor]) -> None:
        outline = [(id(buffer), buffer.shape) for buffer in buffers]
        if outline == self._outline:
            return
        by_type = defaultdict(list)
        for buffer in filter(self._can_copy, dict.fromkeys(buffers)):
            by_type[buffer.dtype].append(buffer)
        self._packs = [_Pack(same) for same in by_type.values()]
        self._outline = outline

    def _can_copy(self, buffer: torch.Tensor) -> bool:
        if type(buffer) is not torch.Tensor or buffer.layout != torch.strided or buffer.is_quantized:
            return False
        is_expanded = any(size > 1 and not stride for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
        return buffer.device == self._device and not is_expanded and not buffer.is_inference()

    @torch.no_grad()
    def restore(self, norm: SupportsFloat) -> None:
        """Put the copy back unless ``norm`` is finite, and forget it."""
        places = self._places
        self._places = []
        if not places:
            return
        self._steps += 1
        if self._steps <= _FIRST_STEPS:
            self._note_changes()
        if isinstance(norm, PendingNorm) or not math.isfinite(norm):
            self._restore(places, norm)
        if self._steps == _FIRST_STEPS:
            for buffer, _ in self._unchanged_and_large():
                self._constants[id(buffer)] = buffer, internals.version_of(buffer)

    def _restore(self, places: Sequence[_Place], norm: SupportsFloat) -> None:
        replaced = [
            (module, name, old) for module, name, old in places if internals.buffers_of(module).get(name) is not old
        ]
        if isinstance(norm, PendingNorm) and self._has_same_shapes(replaced):
            was_applied = norm.on_device.isfinite()
            for pack in self._packs:
                pack.restore_unless(was_applied)
            for module, name, old in replaced:
                setattr(module, name, torch.where(was_applied, getattr(module, name), old))
        elif not math.isfinite(norm):
            self._restore_now(replaced)

    def _has_same_shapes(self, replaced: Sequence[_Place]) -> bool:
        was_resized = any(
            buffer.shape != copy.shape
            for pack in self._packs
            for buffer, copy in zip(pack.buffers, pack.copies, strict=True)
        )
        return not was_resized and all(_are_alike(getattr(module, name, None), old) for module, name, old in replaced)

    def _restore_now(self, replaced: Sequence[_Place]) -> None:
        for pack in self._packs:
            for buffer, copy in zip(pack.buffers, pack.copies, strict=True):
                if buffer.shape != copy.shape:
                    buffer.resize_(copy.shape)
                buffer.copy_(copy)
        for module, name, old in replaced:
            # A cache that has grown, as for rotary positions, goes with a length that the module keeps elsewhere.
            if _are_alike(getattr(module, name, None), old) or name in module.state_dict():
                setattr(module, name, old)

    def _note_changes(self) -> None:
        """It compares values, since an edit through ``data`` leaves no other trace."""
        self._changed.update(id(buffer) for buffer, copy in self._unchanged_and_large() if not buffer.equal(copy))

    def _unchanged_and_large(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [
            (buffer, copy)
            for pack in self._packs
            for buffer, copy in zip(pack.buffers, pack.copies, strict=True)
            if buffer.nbytes > _LARGE_BYTES and id(buffer) not in self._changed
        ]


def _are_alike(new: object, old: torch.Tensor) -> bool:
    return isinstance(new, torch.Tensor) and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
