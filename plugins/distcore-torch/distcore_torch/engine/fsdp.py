"""Keep a model under FSDP2 right for scripts that call it between steps, or that branch on their data."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING, NoReturn, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

import distcore
from distcore_torch.engine import internals

if TYPE_CHECKING:
    from distcore_torch.engine.placement import Placement
    from distcore_torch.engine.usage import GradientLog

_CHECKSUM_MODULUS = 65521
_END_OF_PASS = -1


class FullySharded:
    """FSDP2 matches the ranks' collectives by their order alone, so it mixes up units that are called in another."""

    def __init__(
        self,
        placement: Placement,
        log: GradientLog,
        autocast: Callable[[], AbstractContextManager[object]],
        tensors_in: Callable[[object], list[torch.Tensor]],
    ) -> None:
        self._placement, self._log, self._autocast, self._tensors_in = placement, log, autocast, tensors_in
        self._strategy, root = placement.strategy, placement.root
        self._is_pipeline = self._strategy.plan.parallel.pipeline_stage > 1
        self._units = [each for each in root.modules() if isinstance(cast("object", each), FSDPModule)]
        self._root = cast("FSDPModule", root)
        # Older versions lack the method. In a pipeline it would mix bf16 zeros with accumulated fp32 gradients.
        self._fills_in_unused = hasattr(root, "set_reduce_scatter_unused_params") and not (
            self._is_pipeline and placement.casts_parameters
        )
        if self._fills_in_unused:
            self._root.set_reduce_scatter_unused_params(True)
        #: Whether the Engine is running the model, and will reshard it itself.
        self.is_in_pass = False
        #: Whether the ranks compare each unit before they gather it. That waits for the device, so it is done once.
        self.compares_each_unit = False
        self._may_branch = False
        self._checksum = 0
        self._called: set[int] = set()
        self._unwatched = set(placement.held) - placement.unsharded
        self._watched_units: set[int] = set()
        self._contexts: list[ExitStack] = []
        for index, unit in enumerate(self._units):
            unit.register_forward_pre_hook(torch.compiler.disable(partial(self._before_gather, index)), prepend=True)
            unit.register_forward_pre_hook(torch.compiler.disable(partial(self._after_gather, index)))
        root.register_forward_hook(torch.compiler.disable(self._after_model), always_call=True)

    def _before_gather(self, index: int, unit: nn.Module, _: object) -> None:
        self._called.add(index)
        self._add_to_checksum(index + 1)
        if self.compares_each_unit:
            self._compare(index)
        if index == 0 and self._placement.casts_parameters and not self.is_in_pass:
            self._contexts.append(stack := ExitStack())  # bf16 weights take fp32 inputs only under autocast
            stack.enter_context(self._autocast())

    def _after_gather(self, index: int, unit: nn.Module, _: object) -> None:
        """Gradients go to the gathered parameters, which FSDP2 makes once, at a unit's first forward pass."""
        if index not in self._watched_units:
            self._watched_units.add(index)
            for position in sorted(self._unwatched):
                if (gathered := self._placement.stand_in_for(position)) is not None:
                    self._unwatched.remove(position)
                    self._log.watch(position, gathered)

    def _after_model(self, model: nn.Module, _: object, output: object) -> None:
        if self._contexts:
            self._contexts.pop().close()
        # With no backward pass to come, the script would next edit, freeze or copy the temporary gathered parameters.
        if not self.is_in_pass and not any(tensor.requires_grad for tensor in self._tensors_in(output)):
            self.reshard()

    def reshard(self) -> None:
        for unit in self._units:
            cast("FSDPModule", unit).reshard()

    def recover(self) -> None:
        """After an error in the middle of a pass. Older versions of torch lack the method."""
        if hasattr(self._root, "reset_iter_state") and self._watched_units:
            self._root.reset_iter_state()

    def refresh_gradient_types(self) -> None:
        internals.refresh_gradient_types(self._units)

    def before_micro_batch(self, is_last: bool) -> None:
        plan = self._strategy.plan
        if plan.parallel.zero_stage == 2:
            self._root.set_reshard_after_backward(is_last)
        if plan.layout.size("replicate") > 1:
            self._root.set_requires_all_reduce(is_last)

    def after_forward(self) -> None:
        if self.compares_each_unit:
            self._compare(_END_OF_PASS)
            self._may_branch |= len(self._called) < len(self._units)
            self._called = set()
        elif self._may_branch:  # the backward passes of ranks that have taken different branches would not even end
            self.require_same_path(self._strategy._sum(self.checksums()))

    def after_backward(self, reached: Collection[int]) -> None:
        if not self._fills_in_unused:
            self._add_to_checksum(zlib.crc32(repr(sorted(reached)).encode()))

    def _add_to_checksum(self, number: int) -> None:
        self._checksum = (self._checksum * 31 + number) % _CHECKSUM_MODULUS

    def checksums(self) -> list[float]:
        """Numbers to add up over all ranks, and to pass to ``require_same_path``: two for each pipeline stage."""
        numbers, stage = [0.0] * 2 * self._strategy.plan.parallel.pipeline_stage, self._placement.stage
        numbers[2 * stage : 2 * stage + 2] = self._checksum, self._checksum**2
        return numbers

    def require_same_path(self, sums: Sequence[float], reached: Collection[int] = ()) -> None:
        """Refuse, on every rank, where the checksums of one stage's ranks have any variance."""
        called, self._called, self._checksum = self._called, set(), 0
        ranks = self._strategy.plan.world_size // self._strategy.plan.parallel.pipeline_stage
        if all(int(total) ** 2 == ranks * int(squares) for total, squares in zip(sums[::2], sums[1::2], strict=True)):
            return
        units = {self._name_of(index) for index in called}
        parameters = {self._placement.names[index] for index in reached}
        stages: dict[int, list[tuple[set[str], set[str]]]] = {}
        for stage, *names in self._strategy.all_gather((self._placement.stage, units, parameters)):
            stages.setdefault(stage, []).append((names[0], names[1]))
        by_unit, by_parameter = (
            sorted(name for each in stages.values() for name in _not_in_all([names[kind] for names in each]))
            for kind in (0, 1)
        )
        if by_unit or self._fills_in_unused:
            _refuse_units(by_unit[0] if by_unit else "the order of the units")
        raise distcore.DistcoreError(
            f"the ranks differ in their use of {by_parameter[0] if by_parameter else 'some parameters'}, which FSDP2 "
            "cannot average here, so the step was not applied; use every parameter on every rank, set "
            "parallel.zero_stage to 0 or 1, or use torch 2.13 or newer "
            "(in a pipeline, with torch.cast_parameters: false)"
        )

    def _compare(self, index: int) -> None:
        extremes = torch.tensor([index, -index], device=self._strategy.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._placement.mesh.get_group("data"))
        highest, negated_lowest = extremes.tolist()
        if highest != -negated_lowest:
            _refuse_units(self._name_of(-negated_lowest if negated_lowest < 0 else highest))

    def _name_of(self, index: int) -> str:
        names = {module: name for name, module in self._placement.model.named_modules()}
        return names.get(self._units[index]) or "the model"


def _not_in_all(sets: Sequence[set[str]]) -> set[str]:
    return set.union(*sets) - set.intersection(*sets)


def _refuse_units(name: str) -> NoReturn:
    raise distcore.DistcoreError(
        f"the ranks differ in their calls of {name}, but FSDP2 gathers each unit on all ranks at once, so the step was "
        "not applied; pass units= that every rank calls in the same order, or set parallel.zero_stage to 0 or 1"
    )
