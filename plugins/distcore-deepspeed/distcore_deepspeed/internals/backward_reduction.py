"""Make the ranks reduce their gradients in one order at stages 2 and 3, where ZeRO does so during the backward pass.

ZeRO takes gradients in the order in which they arrive, which may differ between ranks. Here they are held back, and
handed to it in an order that the ranks agree on in the first pass. Later passes follow that order with no exchange: a
rank sends zeros for a gradient that it lacks, and one that arrives after its turn waits for the step's one exchange.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress

import deepspeed
import torch
from torch import nn

from distcore_deepspeed.internals.module_calls import coordinator_of
from distcore_deepspeed.internals.patching import overriding, replace, require
from distcore_deepspeed.internals.reduction import Reduction
from distcore_deepspeed.internals.slices import shape_of
from distcore_torch import ProcessGroupStrategy

#: At stage 2, gradients are held back until they fill this share of one of DeepSpeed's buckets.
_SHARE_OF_A_BUCKET = 0.25


class BackwardReduction(Reduction):
    """What stages 2 and 3 share. They differ in when a gradient's turn comes."""

    def __init__(
        self, engine: deepspeed.DeepSpeedEngine, strategy: ProcessGroupStrategy, parameters: Sequence[nn.Parameter]
    ) -> None:
        super().__init__(engine, strategy, parameters)
        #: The gradients that ZeRO has not been given yet.
        self._held: dict[nn.Parameter, torch.Tensor] = {}
        #: The parameters that have had a gradient on this rank in this step.
        self._arrived: set[nn.Parameter] = set()
        self._sent_in_pass: set[nn.Parameter] = set()
        #: Those whose ``grad`` is ZeRO's until its buckets are flushed.
        self._in_buckets: set[nn.Parameter] = set()
        self._set_aside: dict[nn.Parameter, torch.Tensor] = {}
        #: Whether each parameter is trainable on some rank.
        self._trainable = [True] * len(self._parameters)
        self._has_begun_step = False
        self._is_finalized = False
        require(engine, "_running_engine_backward")
        require(self._wrapper, "_backward_active_depth")
        self._flush = replace(self._wrapper, "overlapping_partition_gradients_reduce_epilogue", self._end_pass)
        self._finalize = replace(self._wrapper, "finalize_gradient_accumulation_boundary", self._complete_and_finalize)
        self._hooks = [
            parameter.register_hook(functools.partial(self._make_room, parameter))
            for parameter in self._parameters
            if parameter.requires_grad
        ]

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _is_own_backward(self) -> bool:
        """False in the backward pass of another model's loss, which merely runs through this model."""
        return bool(self._engine._running_engine_backward or self._wrapper._backward_active_depth)

    def _begin_step(self) -> None:
        """Learn of thawed parameters now, or their whole gradients would be held until the step ends."""
        if not self._has_begun_step and not all(self._trainable):
            self._note_trainable(self._strategy.sum_over_ranks(self._trainable_flags()))
        self._has_begun_step = True

    def _trainable_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _note_trainable(self, counts: Sequence[float]) -> None:
        trainable = [count > 0 for count in counts]
        if trainable != self._trainable:
            self._trainable = trainable
            self._forget_order()

    def _make_room(self, parameter: nn.Parameter, arriving: torch.Tensor) -> None:
        """Keep autograd from adding a late gradient to one that ZeRO is reducing."""
        if parameter in self._in_buckets and parameter.grad is not None:
            self._set_aside[parameter] = parameter.grad
            parameter.grad = None

    def _hold(self, parameter: nn.Parameter) -> None:
        gradient = parameter.grad
        parameter.grad = None
        if parameter in self._set_aside:
            _set_gradient(parameter, self._set_aside.pop(parameter))
        if gradient is None or not self._is_own_backward():
            return
        self._arrived.add(parameter)
        if parameter in self._held:
            self._held[parameter] += gradient
        else:
            self._held[parameter] = gradient

    def _send(self, parameters: Iterable[nn.Parameter]) -> None:
        """Give ZeRO these gradients. Every rank must pass the same parameters."""
        for parameter in parameters:
            if parameter in self._in_buckets:  # ZeRO takes each gradient only once between flushes
                is_boundary = self._wrapper.is_gradient_accumulation_boundary()
                self._wrapper.set_gradient_accumulation_boundary(False)
                self._flush_buckets()
                self._wrapper.set_gradient_accumulation_boundary(is_boundary)
            gradient = self._held.pop(parameter, None)
            if gradient is None:
                gradient = torch.zeros(shape_of(parameter), dtype=parameter.dtype, device=self._strategy.device)
            _set_gradient(parameter, gradient)
            self._reduce(parameter)
            self._in_buckets.add(parameter)
            self._sent_in_pass.add(parameter)

    def _flush_buckets(self) -> None:
        self._flush()
        self._in_buckets.clear()

    def _held_flags(self) -> list[bool]:
        return [parameter in self._held for parameter in self._parameters]

    def _flagged(self, counts: Sequence[float]) -> list[nn.Parameter]:
        """The parameters with a count above zero, last first, as their gradients tend to arrive."""
        return list(compress(self._parameters, counts))[::-1]

    def _end_pass(self) -> None:
        self._begin_step()
        self._send_due_at_end()
        # Any rank may have used a parameter that none had used when the order was agreed.
        self._send([parameter for parameter in self._flagged(self._trainable) if parameter not in self._sent_in_pass])
        self._flush_buckets()
        self._sent_in_pass.clear()

    def _own_flags(self) -> list[bool]:
        arrived = [parameter in self._arrived for parameter in self._parameters]
        return [*arrived, *self._held_flags(), *self._trainable_flags()]

    def _complete(self, counts: Sequence[float]) -> None:
        count = len(self._parameters)
        self.used = set(self._flagged(counts[:count]))
        late = self._flagged(counts[count : 2 * count])
        if late:
            self._send(late)
            self._flush_buckets()
            self._sent_in_pass.clear()
        self._note_trainable(counts[2 * count :])

    def _complete_and_finalize(self) -> None:
        self.ensure_complete()
        if not self._is_finalized:
            self._finalize()

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        """Tell ZeRO that the update comes next, so that it need not fetch offloaded gradients back to the device."""
        if not self._wrapper.cpu_offload:
            yield
            return
        with overriding(self._engine, "_is_gradient_accumulation_boundary", True):
            yield
        self._is_finalized = True

    def end_step(self) -> None:
        super().end_step()
        self._arrived.clear()
        self._has_begun_step = False
        self._is_finalized = False

    @abstractmethod
    def _forget_order(self) -> None:
        """Agree on the order afresh in the next pass."""

    @abstractmethod
    def _reduce(self, parameter: nn.Parameter) -> None:
        """Put the parameter's ``grad`` into ZeRO's bucket."""

    @abstractmethod
    def _send_due_at_end(self) -> None:
        """Send what the agreed order has left when the backward pass ends."""


class Stage2Reduction(BackwardReduction):
    """The backward pass has no other collective, so only the order is agreed, and each rank keeps its own pace."""

    def __init__(
        self, engine: deepspeed.DeepSpeedEngine, strategy: ProcessGroupStrategy, parameters: Sequence[nn.Parameter]
    ) -> None:
        super().__init__(engine, strategy, parameters)
        groups = enumerate(self._wrapper.bit16_groups)
        self._group_index = {parameter: index for index, group in groups for parameter in group}
        self._limit = self._wrapper.reduce_bucket_size * _SHARE_OF_A_BUCKET
        #: Every parameter that has been used since the engine was made.
        self._known: set[nn.Parameter] = set()
        self._forget_order()
        replace(self._wrapper, "process_gradients", self._on_gradient)

    def _forget_order(self) -> None:
        self._is_agreeing = True
        self._order: list[nn.Parameter] = []
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._upcoming = deque(self._order)
        self._turns_left = Counter(self._order)
        #: The parameters whose gradients have arrived in this pass and wait for their turn, and their total size.
        self._waiting: set[nn.Parameter] = set()
        self._waiting_size = 0

    def _on_gradient(self, parameter: nn.Parameter, group_index: int) -> None:
        self._hold(parameter)
        if not self._is_own_backward():
            return
        self._begin_step()
        has_turn = self._is_agreeing or self._turns_left[parameter] > 0
        if not has_turn or parameter in self._waiting:
            return
        self._waiting.add(parameter)
        self._waiting_size += parameter.numel()
        while self._waiting_size >= self._limit:
            if self._is_agreeing:
                self._agree_on_next(has_more=True)
            else:
                self._take_turn()

    def _take_turn(self) -> None:
        parameter = self._upcoming.popleft()
        self._turns_left[parameter] -= 1
        if parameter in self._waiting:
            self._waiting.remove(parameter)
            self._waiting_size -= parameter.numel()
        self._send([parameter])

    def _agree_on_next(self, has_more: bool) -> bool:
        """Send every gradient that some rank holds, and tell whether any rank is still in its backward pass."""
        *counts, unfinished = self._strategy.sum_over_ranks([*self._held_flags(), has_more])
        parameters = self._flagged(counts)
        self._order += parameters
        self._waiting.clear()
        self._waiting_size = 0
        self._send(parameters)
        return unfinished > 0

    def _send_due_at_end(self) -> None:
        if self._is_agreeing:
            while self._agree_on_next(has_more=False):
                pass
            self._is_agreeing = False
        else:
            self._send(self._upcoming)
        self._begin_pass()

    def _complete(self, counts: Sequence[float]) -> None:
        super()._complete(counts)
        # Gradients that have no turn are held until the pass ends, which a large part of the model must not be.
        unordered = self.used.difference(self._order, self._known)
        self._known |= self.used
        if sum(parameter.numel() for parameter in unordered) >= self._limit:
            self._forget_order()

    def _reduce(self, parameter: nn.Parameter) -> None:
        self._wrapper.setup_buckets()
        self._wrapper.reduce_ready_partitions_and_remove_grads(parameter, self._group_index[parameter])

    def _flush_buckets(self) -> None:
        self._wrapper.setup_buckets()
        super()._flush_buckets()


class Stage3Reduction(BackwardReduction):
    """Gathering a module's parameters is a collective too, so the ranks also agree before which module they send.

    ``ExpectedCalls`` sees to it that they reach the same modules.
    """

    def __init__(
        self, engine: deepspeed.DeepSpeedEngine, strategy: ProcessGroupStrategy, parameters: Sequence[nn.Parameter]
    ) -> None:
        super().__init__(engine, strategy, parameters)
        #: The gradients to send before a module's backward pass, by the module's id and the number of its visit.
        self._due: dict[tuple[int, int], list[nn.Parameter]] = {}
        self._visits: Counter[int] = Counter()
        self._put_in_bucket = replace(self._wrapper, "reduce_ready_partitions_and_remove_grads", self._hold)
        self._fetch = replace(coordinator_of(engine), "fetch_sub_module", torch.compiler.disable(self._before_module))
        # DeepSpeed's hook for a leaf module invents gradients, and runs too early if no input of it needs one.
        for hook in require(self._wrapper, "_leaf_module_hooks"):
            hook.remove()
        in_leaves = chain(*require(self._wrapper, "leaf_parameters").values())
        self._hooks += [parameter.register_post_accumulate_grad_hook(self._hold) for parameter in in_leaves]

    def _before_module(self, module: nn.Module, forward: bool) -> None:
        if not forward and self._is_own_backward():
            self._begin_step()
            self._visits[id(module)] += 1
            visit = (id(module), self._visits[id(module)])
            if visit not in self._due:
                self._due[visit] = self._flagged(self._strategy.sum_over_ranks(self._held_flags()))
            self._send(self._due[visit])
        self._fetch(module, forward=forward)

    def _send_due_at_end(self) -> None:
        self._visits.clear()

    def _forget_order(self) -> None:
        self._due.clear()

    def _reduce(self, parameter: nn.Parameter) -> None:
        self._put_in_bucket(parameter)


def _set_gradient(parameter: nn.Parameter, gradient: torch.Tensor) -> None:
    """torch insists that a gradient has its parameter's shape, which at stage 3 may be only a shard's."""
    data = parameter.data
    parameter.data = gradient
    parameter.grad = gradient
    parameter.data = data
