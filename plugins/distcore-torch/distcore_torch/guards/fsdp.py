"""Keep training under FSDP2 correct for scripts that call the model between steps, or that branch on their data."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

import distcore
from distcore_torch import internals
from distcore_torch.guards import call_order

if TYPE_CHECKING:
    from distcore_torch.guards.usage import GradientLog
    from distcore_torch.layout.placement import Placement


class FullySharded:
    """FSDP2 matches the ranks' collectives by their order alone, so ranks that call different units would mix them up.

    ``checking_calls`` prevents that where the Engine runs the forward pass. For a pipeline and for a script's own
    forward passes, a checksum of the calls is compared before the update.
    """

    def __init__(
        self,
        placement: Placement,
        log: GradientLog,
        autocast: Callable[[], AbstractContextManager[object]],
        tensors_in: Callable[[object], list[torch.Tensor]],
    ) -> None:
        self._placement = placement
        self._log = log
        self._autocast = autocast
        self._tensors_in = tensors_in
        self._strategy = placement.strategy
        root = placement.root
        parallel = placement.strategy.plan.parallel
        self._is_pipeline = parallel.pipeline_stage > 1
        self._root = cast("FSDPModule", root)
        names = {module: name for name, module in placement.model.named_modules()}
        is_stage_3 = parallel.zero_stage == 3
        self._units = [
            call_order.Unit(module, names.get(module) or "the model", is_stage_3 and module is not root)
            for module in root.modules()
            if isinstance(cast("object", module), FSDPModule)
        ]
        #: The order of the calls with gradients enabled, and without.
        self._orders = {is_training: call_order.CallOrder(self._strategy) for is_training in (True, False)}
        # Older versions lack the method. In a pipeline it would mix bf16 zeros with accumulated fp32 gradients.
        self._fills_in_unused = hasattr(root, "set_reduce_scatter_unused_params") and not (
            self._is_pipeline and placement.casts_parameters
        )
        if self._fills_in_unused:
            self._root.set_reduce_scatter_unused_params(True)
        self._is_run_by_engine = False
        self._checksum = 0
        self._called: set[int] = set()
        self._unwatched = set(placement.held) - placement.unsharded
        self._watched_units: set[int] = set()
        self._contexts: list[ExitStack] = []
        for index, unit in enumerate(self._units):
            before = partial(self._before_gather, index)
            after = partial(self._after_gather, index)
            unit.module.register_forward_pre_hook(torch.compiler.disable(before), prepend=True)
            unit.module.register_forward_pre_hook(torch.compiler.disable(after))
        root.register_forward_hook(torch.compiler.disable(self._after_model), always_call=True)

    def _before_gather(self, index: int, unit: nn.Module, _: object) -> None:
        self._called.add(index)
        self._add_to_checksum(index + 1)
        self._units[index].report_call()
        if index == 0 and self._placement.casts_parameters and not self._is_run_by_engine:
            self._contexts.append(stack := ExitStack())  # bf16 weights take fp32 inputs only under autocast
            stack.enter_context(self._autocast())

    def _after_gather(self, index: int, unit: nn.Module, _: object) -> None:
        """Gradients go to the gathered parameters, which FSDP2 makes once, at a unit's first forward pass."""
        if index not in self._watched_units:
            self._watched_units.add(index)
            for position in sorted(self._unwatched):
                if (gathered := self._placement.gathered_parameter(position)) is not None:
                    self._unwatched.remove(position)
                    self._log.watch(position, gathered)

    def _after_model(self, model: nn.Module, _: object, output: object) -> None:
        if self._contexts:
            self._contexts.pop().close()
        # With no backward pass to come, the script would next edit, freeze or copy the temporary gathered parameters.
        if not self._is_run_by_engine and not any(tensor.requires_grad for tensor in self._tensors_in(output)):
            self.reshard()

    def reshard(self) -> None:
        for unit in self._units:
            cast("FSDPModule", unit.module).reshard()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context in which the Engine runs the model. The Engine then reshards the model itself."""
        self._is_run_by_engine = True
        try:
            yield
        except Exception:
            self._called = set()
            self._checksum = 0
            if hasattr(self._root, "reset_iter_state") and self._watched_units:  # older versions lack the method
                self._root.reset_iter_state()
            raise
        finally:
            self._is_run_by_engine = False

    def checking_calls(self) -> AbstractContextManager[None]:
        """The context for one call of the user's function."""
        if self._is_pipeline or self._strategy.plan.layout.size("data") == 1:
            return nullcontext()
        return self._orders[torch.is_grad_enabled()].checking()

    def refresh_gradient_types(self) -> None:
        internals.refresh_gradient_types(unit.module for unit in self._units)

    def before_micro_batch(self, is_last: bool) -> None:
        plan = self._strategy.plan
        if plan.parallel.zero_stage == 2:
            self._root.set_reshard_after_backward(is_last)
        if plan.layout.size("replicate") > 1:
            self._root.set_requires_all_reduce(is_last)

    def after_backward(self, reached: Collection[int]) -> None:
        if not self._fills_in_unused:
            self._add_to_checksum(zlib.crc32(repr(sorted(reached)).encode()))

    def _add_to_checksum(self, number: int) -> None:
        self._checksum = (self._checksum * 31 + number) % call_order.CHECKSUM_MODULUS

    def checksums(self) -> list[float]:
        """Numbers to add up over all ranks, and to pass to ``require_same_path``: two for each pipeline stage."""
        numbers = [0.0] * 2 * self._strategy.plan.parallel.pipeline_stage
        stage = self._placement.stage
        numbers[2 * stage : 2 * stage + 2] = self._checksum, self._checksum**2
        return numbers

    def require_same_path(self, sums: Sequence[float], reached: Collection[int] = ()) -> None:
        """Raise on every rank if the ranks of any one stage have different checksums."""
        called = self._called
        self._called = set()
        self._checksum = 0
        ranks = self._strategy.plan.world_size // self._strategy.plan.parallel.pipeline_stage
        if all(call_order.are_all_equal(sums[index], sums[index + 1], ranks) for index in range(0, len(sums), 2)):
            return
        units = {self._units[index].name for index in called}
        parameters = {self._placement.names[index] for index in reached}
        stages: dict[int, list[tuple[set[str], set[str]]]] = {}
        for stage, *names in self._strategy.all_gather((self._placement.stage, units, parameters)):
            stages.setdefault(stage, []).append((names[0], names[1]))
        by_unit, by_parameter = (
            sorted(name for each in stages.values() for name in _not_in_all([names[kind] for names in each]))
            for kind in (0, 1)
        )
        if by_unit or self._fills_in_unused:
            call_order.refuse_different_calls(by_unit[0] if by_unit else "the order of the units")
        raise distcore.DistcoreError(
            f"the ranks differ in their use of {by_parameter[0] if by_parameter else 'some parameters'}, which FSDP2 "
            "cannot average here, so the step was not applied; use every parameter on every rank, set "
            "parallel.zero_stage to 0 or 1, or use torch 2.13 or newer "
            "(in a pipeline, with torch.cast_parameters: false)"
        )


def _not_in_all(sets: Sequence[set[str]]) -> set[str]:
    return set.union(*sets) - set.intersection(*sets)
