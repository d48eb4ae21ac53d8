"""Keep training under FSDP2 correct for scripts that call the model between steps, or that branch on their data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

import distcore
from distcore_torch import internals
from distcore_torch.dtensors import is_dtensor
from distcore_torch.guards import assignments, call_order, fsdp_collectives, fsdp_reset
from distcore_torch.guards.agreement import CHECKSUM_MODULUS, are_all_equal, checksum_of
from distcore_torch.guards.forward_edits import ForwardEdits
from distcore_torch.guards.replacing import pass_through_hooks
from distcore_torch.guards.step_tape import NO_DEPARTURE, StepTape
from distcore_torch.guards.usage import GradientLog, thawed
from distcore_torch.strategy import shared_groups

if TYPE_CHECKING:
    from distcore_torch.strategy.group import ProcessGroupStrategy


@dataclass
class _Slot:
    """A module's attribute that holds a sharded parameter, or while its unit runs, the gathered copy."""

    module: nn.Module
    attribute: str
    index: int
    #: FSDP2 makes the copy once, at the unit's first forward pass.
    gathered: torch.Tensor | None = None

    @property
    def present(self) -> torch.Tensor:
        return cast("torch.Tensor", getattr(self.module, self.attribute))


def _tensors_in(output: object) -> list[torch.Tensor]:
    return [value for value in tree_leaves(output) if isinstance(value, torch.Tensor)]


class FullySharded:
    """Watches the calls of a model's FSDP2 units, and the gradients of their gathered parameters.

    FSDP2 matches the ranks' collectives by their order alone, so ranks that call different units would mix them up.
    ``checking_calls`` prevents that. For forward passes outside it, a checksum of the calls is compared before the
    update.

    Args:
        model: The model, which is sharded and has no parameter gathered. It need not be a unit itself.
        strategy: The job's strategy.
        log: Where the gradients are to be recorded.
        stage: In a pipeline, the part of the model that this rank runs.
        autocast: Where the weights are gathered in half precision, the context in which they take fp32 inputs.
        tensors_in: Finds the tensors in the model's output.
    """

    def __init__(
        self,
        model: nn.Module,
        strategy: ProcessGroupStrategy,
        log: GradientLog,
        *,
        stage: nn.Module | None = None,
        autocast: Callable[[], AbstractContextManager[object]] | None = None,
        tensors_in: Callable[[object], list[torch.Tensor]] = _tensors_in,
    ) -> None:
        assignments.keep_assignments()
        self._strategy = strategy
        self._log = log
        self._autocast = autocast
        self._tensors_in = tensors_in
        self._root = model if stage is None else stage
        self._is_pipeline = strategy.plan.parallel.pipeline_stage > 1
        self._stage_number = strategy.plan.layout.coordinates(strategy.environment.global_rank or 0)["pipeline"]
        self._names = [name for name, _ in model.named_parameters()]
        self._parameters = list(model.parameters())
        self._units = [
            call_order.Unit(module, name or "the model")
            for name, module in _named_as_in(model, self._root)
            if _is_unit(module)
        ]
        indices = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        self._slots = [list(_own_slots(unit.module, indices)) for unit in self._units]
        self._checks = shared_groups.get("call order", call_order.Checks)
        self._tape: StepTape | None = None
        #: The order of the calls in each kind of forward pass.
        self._orders: dict[Hashable, call_order.CallOrder] = defaultdict(
            partial(call_order.CallOrder, strategy, self._checks)
        )
        # Older versions lack the method. In a pipeline it would mix bf16 zeros with accumulated fp32 gradients.
        self._fills_in_unused = hasattr(FSDPModule, "set_reduce_scatter_unused_params") and not (
            self._is_pipeline and autocast is not None
        )
        if self._fills_in_unused:
            for unit in self._sharded_modules():
                unit.set_reduce_scatter_unused_params(True, recurse=False)
        self._is_in_loop = False
        self._checksum = 0
        self._called: set[int] = set()
        self._unwatched_units = set(range(len(self._units)))
        #: The parameters whose gradients the log records: those of the units that have run.
        self.watched: set[int] = set()
        self._units_that_ran: set[int] = set()
        self._contexts: list[ExitStack] = []
        self._hooks = list(self._add_hooks())

    def _add_hooks(self) -> Iterator[RemovableHandle]:
        untraced = torch.compiler.disable
        for index, unit in enumerate(self._units):
            yield unit.module.register_forward_pre_hook(untraced(partial(self._before_gather, index)), prepend=True)
            yield unit.module.register_forward_pre_hook(untraced(partial(self._after_gather, index)))
            edits = ForwardEdits(partial(self._parameters_in, index))
            yield unit.module.register_forward_pre_hook(untraced(edits.before_forward))
            yield unit.module.register_forward_hook(untraced(edits.after_forward), prepend=True)
            yield unit.module.register_forward_hook(untraced(partial(self._after_unit, index)))
        yield self._root.register_forward_hook(untraced(self._after_model), always_call=True)

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _sharded_modules(self) -> list[FSDPModule]:
        return [cast("FSDPModule", unit.module) for unit in self._units]

    def _parameters_in(self, index: int) -> dict[str, torch.Tensor]:
        return {self._names[slot.index]: slot.present for slot in self._slots[index]}

    def _before_gather(self, index: int, unit: nn.Module, _: object) -> None:
        self._called.add(index)
        self._add_to_checksum(index + 1)
        self._checks.report_call(self._units[index])
        if unit is self._root and self._autocast is not None and not self._is_in_loop:
            stack = ExitStack()
            self._contexts.append(stack)
            stack.enter_context(self._autocast())

    def _after_gather(self, index: int, *_: object) -> None:
        """Gradients go to the gathered parameters."""
        if index not in self._unwatched_units:
            return
        for slot in self._slots[index]:
            if slot.present is not self._parameters[slot.index]:
                self._unwatched_units.discard(index)
                slot.gathered = slot.present
                _stand_in(slot.gathered, self._parameters[slot.index])
                self._log.watch(slot.index, slot.gathered)
                self.watched.add(slot.index)

    def watch_gathered(self) -> None:
        """Call it before a backward pass if a unit is run through a method other than ``forward``, and so no hook."""
        for index in tuple(self._unwatched_units):
            self._after_gather(index)

    def is_gathered_copy(self, tensor: torch.Tensor) -> bool:
        return any(slot.gathered is tensor for slots in self._slots for slot in slots)

    def _after_unit(self, index: int, *_: object) -> None:
        if index not in self._units_that_ran:
            self._units_that_ran.add(index)
            is_gathered = any(slot.present is slot.gathered for slot in self._slots[index])
            self._units[index].reshards_after_forward = not is_gathered

    def _after_model(self, model: nn.Module, _: object, output: object) -> None:
        if self._contexts:
            self._contexts.pop().close()
        # With no backward pass to come, the script would next edit, freeze or copy the temporary gathered parameters.
        if not self._is_in_loop and not any(tensor.requires_grad for tensor in self._tensors_in(output)):
            self.reshard()

    def reshard(self) -> None:
        for unit in self._sharded_modules():
            unit.reshard()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context in which the training loop runs the model. The loop then reshards the model itself."""
        self._is_in_loop = True
        try:
            yield
        except Exception:
            self._forget_calls()
            self._orders.clear()
            if self.watched:
                fsdp_reset.forget_pass(self._root)
            self.reshard()
            raise
        finally:
            self._is_in_loop = False

    @property
    def is_running(self) -> bool:
        return self._is_in_loop

    def _forget_calls(self) -> None:
        self._called = set()
        self._checksum = 0

    def compare_once_a_step(self, replicas: dist.ProcessGroup | None) -> None:
        """Prepare for ``begin_step``. Under hybrid sharding, the ``replicas`` are the ranks that hold one shard."""
        if self._is_pipeline or self._strategy.plan.layout.size("data") == 1:
            return
        if fsdp_collectives.report_collectives(self._sharded_modules(), replicas, self._checks.report_collective):
            self._tape = StepTape(self._strategy, self._strategy.device)

    def begin_step(self, passes: int) -> None:
        """Every rank runs that many passes in ``checking_step``, and then calls ``sum_step``."""
        if self._tape is not None:
            self._tape.begin(passes)

    @contextmanager
    def checking_step(self) -> Iterator[None]:
        """The context for some of a step's forward and backward passes."""
        self._checks.tape = self._tape
        try:
            yield
        finally:
            self._checks.tape = None

    def sum_step(self, values: Sequence[float], reached: Collection[int]) -> Sequence[float]:
        """Add up ``values`` over the ranks, and in the same exchange, check that all have called the same units."""
        numbers = [*NO_DEPARTURE, *self.checksums()]
        sums = self._strategy.sum_over_ranks([*numbers, *values])
        differing = self._tape.end(sums) if self._tape else None
        if differing:
            self._forget_calls()
            self._orders.clear()  # as the rank that left the tape has done
            call_order.refuse_different_calls(differing)
        self.require_same_path(sums[len(NO_DEPARTURE) : len(numbers)], reached)
        return sums[len(numbers) :]

    def checking_calls(self, kind: Hashable = None) -> AbstractContextManager[None]:
        """The context for one forward pass, with no backward pass inside. It is a collective.

        Args:
            kind: Tells apart passes that call different units, such as a GAN's two, so that each has its usual order.
        """
        if self._is_pipeline or self._strategy.plan.layout.size("data") == 1:
            return nullcontext()
        return self._orders[kind, torch.is_grad_enabled()].checking()

    def refresh_gradient_types(self) -> None:
        internals.refresh_gradient_types(unit.module for unit in self._units)

    def before_micro_batch(self, is_last: bool) -> None:
        plan = self._strategy.plan
        root = cast("FSDPModule", self._root)
        if plan.parallel.zero_stage == 2:
            root.set_reshard_after_backward(is_last)
        if plan.layout.size("replicate") > 1:
            root.set_requires_all_reduce(is_last)

    def after_backward(self, reached: Collection[int]) -> None:
        if not self._fills_in_unused:
            self._add_to_checksum(checksum_of(sorted(reached)))

    def _add_to_checksum(self, number: int) -> None:
        self._checksum = (self._checksum * 31 + number) % CHECKSUM_MODULUS

    def checksums(self) -> list[float]:
        """Numbers to add up over all ranks, and to pass to ``require_same_path``: two for each pipeline stage."""
        numbers = [0.0] * 2 * self._strategy.plan.parallel.pipeline_stage
        numbers[2 * self._stage_number] = self._checksum
        numbers[2 * self._stage_number + 1] = self._checksum**2
        return numbers

    def require_same_path(self, sums: Sequence[float], reached: Collection[int] = ()) -> None:
        """Raise on every rank if the ranks of any one stage have different checksums."""
        called = self._called
        self._forget_calls()
        ranks = self._strategy.plan.world_size // self._strategy.plan.parallel.pipeline_stage
        if all(are_all_equal(sums[index], sums[index + 1], ranks) for index in range(0, len(sums), 2)):
            return
        units = self._not_on_all_ranks({self._units[index].name for index in called})
        parameters = self._not_on_all_ranks({self._names[index] for index in reached})
        if units or self._fills_in_unused:
            call_order.refuse_different_calls(min(units, default="the order of the units"))
        raise distcore.DistcoreError(
            f"the ranks differ in their use of {min(parameters, default='some parameters')}, which FSDP2 "
            "cannot average here, so the step was not applied; use every parameter on every rank, set "
            "parallel.zero_stage to 0 or 1, or use torch 2.13 or newer "
            "(in a pipeline, with torch.cast_parameters: false)"
        )

    def _not_on_all_ranks(self, names: set[str]) -> set[str]:
        """The names that some ranks of a stage have, and others of that stage lack. It is a collective."""
        by_stage = defaultdict(list)
        for stage, theirs in self._strategy.all_gather((self._stage_number, names)):
            by_stage[stage].append(theirs)
        return {name for sets in by_stage.values() for name in set.union(*sets) - set.intersection(*sets)}


def _stand_in(gathered: torch.Tensor, sharded: torch.Tensor) -> None:
    """Give a gathered copy the attributes and the gradient hooks that the script has put on the parameter."""
    vars(gathered).update({name: value for name, value in vars(sharded).items() if not hasattr(gathered, name)})
    if gathered.is_floating_point():
        with thawed([gathered]):
            gathered.register_hook(partial(pass_through_hooks, sharded))


def _is_unit(module: object) -> bool:
    return isinstance(module, FSDPModule)


def _named_as_in(model: nn.Module, part: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules of ``part``, with their names in the model. They are looked up by identity, as a hash may change."""
    names = {id(module): name for name, module in model.named_modules()}
    return [(names.get(id(module), ""), module) for module in part.modules()]


def _own_slots(module: nn.Module, indices: dict[int, int]) -> Iterator[_Slot]:
    """The slots of a unit's own parameters, without those of the units inside it."""
    for attribute, parameter in module.named_parameters(recurse=False):
        if is_dtensor(parameter):
            yield _Slot(module, attribute, indices[id(parameter)])
    for child in module.children():
        if not _is_unit(child):
            yield from _own_slots(child, indices)
