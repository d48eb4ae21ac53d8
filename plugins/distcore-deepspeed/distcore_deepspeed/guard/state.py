"""Keep the optimizer's state parameter by parameter, although ZeRO hands it flattened groups.

Plain PyTorch leaves a parameter that has no gradient as it is, and counts each parameter's steps. In a flat tensor such
a parameter would decay and follow its momentum. So from the first step in which one is unused, the optimizer is given a
view for each parameter in place of that tensor. Its state stays flat, where DeepSpeed saves and offloads it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from distcore_deepspeed.internals.slices import Master, Slice

#: An optimizer's entries for one tensor.
State = dict[str, Any]
#: One of an optimizer's ``param_groups``.
Group = dict[str, Any]
#: The key under which a piece has the weights themselves.
WEIGHTS = ""
#: Entries of torch's optimizers that are one number, even where the parameter is one number as well.
SCALARS = ("step", "mu", "mu_product", "eta")


@dataclass
class ParameterState:
    """A parameter's weights and optimizer state, or a rank's part of them, apart from any layout."""

    #: Flat runs of elements by the index of their first. Each has the weights, and the state that has their shape.
    pieces: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)
    #: The rest of the state, such as the step count; None where the optimizer has none for this parameter yet.
    scalars: State | None = None

    @property
    def keys(self) -> list[str]:
        return sorted({key for piece in self.pieces.values() for key in piece})

    def add(self, piece: Slice, weights: torch.Tensor, state: Mapping[str, Any]) -> None:
        """Take a slice of a master tensor and of its state."""
        if piece.size:
            tensors = {key: value for key, value in state.items() if _is_elementwise(key, value, weights)}
            self.pieces[piece.start] = {key: piece.of(flat) for key, flat in {WEIGHTS: weights, **tensors}.items()}
            self.scalars = {key: value for key, value in state.items() if key not in tensors} if state else None

    def copy_to(self, target: torch.Tensor, start: int = 0, key: str = WEIGHTS) -> torch.Tensor:
        """Fill a contiguous tensor with the elements from ``start`` on."""
        flat = target.data.view(-1)
        for first, piece in self.pieces.items():
            low = max(first, start)
            high = min(first + len(piece[WEIGHTS]), start + len(flat))
            if low < high and key in piece:
                flat[low - start : high - start].copy_(piece[key][low - first : high - first])
        return target


class FlatOptimizerState:
    """Hooks around the optimizer's ``step`` that make it treat master tensors as plain PyTorch treats parameters."""

    def __init__(self, masters: Sequence[Master], stepped: Collection[torch.optim.Optimizer]) -> None:
        self._masters = {master.tensor: master for master in masters}
        #: Called with the masters once their gradients are final. Only outside ZeRO is that once in a step.
        self.before_update: Callable[[Sequence[Master]], None] | None = None
        #: Called with each master and its group, just before it is updated.
        self.observer: Callable[[Master, Group], None] | None = None
        #: The parameters that have no gradient in this update.
        self._unused: Collection[nn.Parameter] = ()
        #: For each master tensor that is stepped through views, the scalars of those parameters that have state.
        self._scalars: dict[Master, dict[nn.Parameter, State]] = {}
        self._views: list[tuple[Master, nn.Parameter, torch.Tensor]] = []
        self._replaced: list[tuple[Group, list[torch.Tensor]]] = []
        self._all_groups: list[Group] = []
        #: By its id, each group as it was when this update began.
        self._groups_before: dict[int, Group] = {}
        self._hooks = []
        for optimizer in stepped:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))
        for optimizer in {master.optimizer for master in masters}:
            if isinstance(optimizer, torch.optim.Adagrad):
                self._hooks.append(optimizer.register_step_pre_hook(_make_adagrad_state))

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def owns_hook(self, key: int) -> bool:
        return any(hook.id == key for hook in self._hooks)

    def begin_update(self, unused: Collection[nn.Parameter]) -> None:
        self._unused = unused
        self._groups_before = {}

    def is_stepped_whole(self) -> bool:
        return not (self._unused or self._scalars)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self.before_update:
            self.before_update(list(self._masters.values()))
        # ZeRO calls step() once for each master tensor, but what a group counts must advance once in an update.
        self._all_groups = optimizer.param_groups
        optimizer.param_groups = [group for group in self._all_groups if group["params"]]
        for group in optimizer.param_groups:
            before = self._groups_before.setdefault(id(group), dict(group)) | {"params": group["params"]}
            group.clear()
            group.update(before)
            if self.observer:
                for tensor in group["params"]:
                    self.observer(self._masters[tensor], group)
        if not self.is_stepped_whole():
            for group in optimizer.param_groups:
                self._split(group, [self._masters[tensor] for tensor in group["params"]], self._unused)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._join()
        optimizer.param_groups = self._all_groups

    @contextmanager
    def showing_masters(self, groups: Sequence[Group], as_for_a_step: bool) -> Iterator[None]:
        """Fill the groups that DeepSpeed was given, for another of the optimizer's methods than ``step``."""
        for index, group in enumerate(groups):
            masters = [master for master in self._masters.values() if master.group == index]
            if as_for_a_step:
                self._split(group, masters, unused=())
            else:
                self._replaced.append((group, group["params"]))
                group["params"] = [master.tensor for master in masters]
        try:
            yield
        finally:
            self._join()

    def _split(self, group: Group, masters: Sequence[Master], unused: Collection[nn.Parameter]) -> None:
        self._replaced.append((group, group["params"]))
        group["params"] = [tensor for master in masters for tensor in self._to_update(master, unused)]

    def _to_update(self, master: Master, unused: Collection[nn.Parameter]) -> list[torch.Tensor]:
        """The master tensor itself, or a view of it for each parameter that is used."""
        held = [parameter for parameter, piece in master.slices.items() if piece.size]
        used = [parameter for parameter in held if parameter not in unused]
        if not master.is_flat:
            return [master.tensor] if used else []
        if master not in self._scalars and len(used) == len(held):
            return [master.tensor]
        states = self._states_in(master)
        if master not in self._scalars:
            self._set_scalars(master, {parameter: state.scalars for parameter, state in states.items()})
        views = []
        for parameter in used:
            piece = master.slices[parameter]
            state = dict(states[parameter].pieces[piece.start])
            view = state.pop(WEIGHTS)
            view.grad = None if master.tensor.grad is None else piece.of(master.tensor.grad)
            if parameter in self._scalars[master]:
                master.optimizer.state[view] = state | self._scalars[master][parameter]
            self._views.append((master, parameter, view))
            views.append(view)
        return views

    def _join(self) -> None:
        """Put the master tensors back into their groups, and the state of their views into theirs."""
        for group, originals in self._replaced:
            group["params"] = originals
        for master, parameter, view in self._views:
            state = master.optimizer.state.pop(view, None)
            if not state:
                continue
            tensors = {key: value for key, value in state.items() if _is_elementwise(key, value, view)}
            scalars = {key: value for key, value in state.items() if key not in tensors}
            self._scalars[master][parameter] = scalars
            for key, value in tensors.items():
                target = master.slices[parameter].of(self.flat(master, key))
                if target.data_ptr() != value.data_ptr():  # the optimizer has only now made it
                    target.copy_(value)
            for key, value in scalars.items():  # DeepSpeed's tools expect a step count
                master.optimizer.state[master.tensor].setdefault(key, copy.deepcopy(value))
        self._replaced = []
        self._views = []

    def _states_in(self, master: Master) -> dict[nn.Parameter, ParameterState]:
        states = {parameter: ParameterState() for parameter in master.slices}
        for parameter, state in states.items():
            state.add(master.slices[parameter], master.tensor, master.optimizer.state.get(master.tensor, {}))
            if master in self._scalars:
                state.scalars = self._scalars[master].get(parameter)
        return states

    def _set_scalars(self, master: Master, scalars: Mapping[nn.Parameter, State | None]) -> None:
        self._scalars[master] = {
            parameter: _placed(state, master) for parameter, state in scalars.items() if state is not None
        }

    @staticmethod
    def flat(master: Master, key: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """An entry of a master tensor's state that has its shape. A new one has ``dtype``, unless that is a float."""
        state: dict[str, torch.Tensor] = master.optimizer.state[master.tensor]
        if key not in state:
            is_float = dtype is None or dtype.is_floating_point
            state[key] = torch.zeros_like(master.tensor, dtype=None if is_float else dtype)
        return state[key]

    def own_states(self) -> dict[nn.Parameter, ParameterState]:
        """Views of what this rank holds."""
        states: dict[nn.Parameter, ParameterState] = {}
        for master in self._masters.values():
            states |= self._states_in(master)
        return states

    def separate_scalars(self) -> dict[nn.Parameter, State | None]:
        """The part of this rank's state that the optimizer's own ``state_dict`` lacks."""
        return {
            parameter: scalars.get(parameter)
            for master, scalars in self._scalars.items()
            for parameter, piece in master.slices.items()
            if piece.size
        }

    def restore_tensors(self, master: Master, parameter: nn.Parameter, saved: ParameterState) -> None:
        piece = master.slices[parameter]
        saved.copy_to(piece.of(master.tensor), piece.start)
        if piece.size and saved.scalars is not None:
            for key in set(saved.keys) - {WEIGHTS}:
                saved.copy_to(piece.of(self.flat(master, key)), piece.start, key)

    def restore_scalars(self, master: Master, saved: Mapping[nn.Parameter, State | None]) -> None:
        """Call it once the tensors are restored. A parameter that is not in ``saved`` keeps its own."""
        states = self._states_in(master)
        own = {parameter: saved.get(parameter, state.scalars) for parameter, state in states.items() if state.pieces}
        known = [state for state in own.values() if state is not None]
        self._scalars.pop(master, None)
        if known:
            master.optimizer.state[master.tensor].update(_placed(known[0], master))
        else:
            master.optimizer.state.pop(master.tensor, None)
        if master.is_flat and known and not all(_is_equal(known[0], state) for state in own.values()):
            self._set_scalars(master, own)


def _make_adagrad_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """torch 2.11's Adagrad makes state only in its constructor, and so has none for DeepSpeed's master tensors."""
    first_sum = optimizer.defaults["initial_accumulator_value"]
    for group in optimizer.param_groups:
        new = [tensor for tensor in group["params"] if tensor.grad is not None and not optimizer.state.get(tensor)]
        if new:
            maker = torch.optim.Adagrad(new, initial_accumulator_value=first_sum, fused=group["fused"])
            optimizer.state.update(maker.state)


def _is_elementwise(key: str, value: object, weights: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor) or key in SCALARS:
        return False
    # DeepSpeed saves the weights of a flat tensor without their padding, and its state with it.
    return value.shape == weights.shape or (value.ndim == weights.ndim == 1 and len(value) > len(weights))


def _placed(scalars: State, master: Master) -> State:
    """A copy, on the device where the optimizer expects each entry."""
    is_fused = any(master.optimizer.defaults.get(flag) for flag in ("fused", "capturable"))
    placed = copy.deepcopy(scalars)
    for key, value in placed.items():
        if isinstance(value, torch.Tensor):
            is_on_host = key in ("step", "mu_product") and not is_fused
            placed[key] = value.to("cpu" if is_on_host else master.tensor.device)
    return placed


def _is_equal(first: State, second: State | None) -> bool:
    def plain(state: State) -> State:
        return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in state.items()}

    return second is not None and plain(first) == plain(second)
