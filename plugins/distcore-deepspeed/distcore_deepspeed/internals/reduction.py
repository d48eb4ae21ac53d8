"""Make the ranks reduce the same parameters' gradients, in the same order.

ZeRO reduces whichever gradients a rank has, in the order in which they arrive. Where ranks use different parameters, as
in a mixture of experts, it adds one parameter's gradient to another's. So gradients are held back here until the ranks
have compared their lists, and a rank that lacks one sends zeros. The lists travel between the hosts, on gloo, so the
device is never waited for.
"""

# DeepSpeed attaches its state to other objects at run time, where mypy cannot see it.
# mypy: disable-error-code="union-attr"

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Sequence
from itertools import chain, compress, zip_longest

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.utils import z3_leaf_module
from torch import nn

import distcore
from distcore_deepspeed.internals.slices import shape_of
from distcore_torch import ProcessGroupStrategy

#: Gradients are held back until they fill this share of one of DeepSpeed's buckets.
_SHARE_OF_A_BUCKET = 0.25
#: Waits for a sum over the ranks, and returns it.
PendingSums = Callable[[], Sequence[float]]
_host_groups: weakref.WeakKeyDictionary[object, dist.ProcessGroup] = weakref.WeakKeyDictionary()


class Reduction:
    """At stages 0 and 1, where the gradients are reduced once, before the update."""

    def __init__(
        self, engine: deepspeed.DeepSpeedEngine, strategy: ProcessGroupStrategy, parameters: Sequence[nn.Parameter]
    ) -> None:
        self._engine = engine
        self._strategy = strategy
        self._parameters = list(parameters)
        self._group = _host_group(strategy)
        self._ranks = dist.get_world_size()
        self._local = set(engine.module.parameters())
        #: The parameters for which some rank has had a gradient in this step.
        self.used: set[nn.Parameter] = set()
        self._is_complete = False
        self._attach()

    def _attach(self) -> None:
        engine = self._engine
        reduce = self._engine.allreduce_gradients
        if engine.zero_optimization():
            engine.optimizer.overlap_comm = False  # at stage 1, it would reduce each gradient as it arrives

        def complete_and_reduce(**keywords: object) -> None:
            if engine.is_gradient_accumulation_boundary() and not self._is_complete:
                self.complete()
            reduce(**keywords)

        if not engine.pipeline_parallelism:  # there, `complete` must come before the tied weights are reduced
            engine.allreduce_gradients = complete_and_reduce

    def complete(self, numbers: Sequence[float] = ()) -> Sequence[float]:
        """Find out which parameters were used, and give each of those a gradient on this rank.

        It returns the sums of ``numbers`` over all ranks, which travel in the same collective.
        """
        wrapper = self._engine.optimizer
        self._is_complete = True
        if isinstance(wrapper, BF16_Optimizer):
            return self._complete_accumulators(wrapper, numbers)
        name = "grad_accum" if getattr(wrapper, "use_grad_accum_attribute", False) else "grad"
        own = {each for each in self._parameters if getattr(each, name, None) is not None}
        sums = self._find_used(own, numbers)
        if not own and not self._engine.pipeline_parallelism and hasattr(wrapper, "setup_buckets"):
            wrapper.setup_buckets()  # ZeRO does that when a rank's first gradient arrives
        for parameter in (self.used - own) & self._local:
            dtype = parameter.dtype if name == "grad" else wrapper.gradient_accumulation_dtype
            setattr(parameter, name, torch.zeros_like(parameter, dtype=dtype))
        return sums

    def end_step(self) -> None:
        self.used = set()
        self._is_complete = False

    def _complete_accumulators(self, wrapper: BF16_Optimizer, numbers: Sequence[float]) -> Sequence[float]:
        """This wrapper has a buffer for every gradient, and a flag that says whether the norm includes it."""
        flags = zip(chain(*wrapper.bf16_groups), chain(*wrapper.fp32_groups_has_gradients), strict=True)
        sums = self._find_used({parameter for parameter, has_gradient in flags if has_gradient}, numbers)
        for index, group in enumerate(wrapper.bf16_groups):
            wrapper.fp32_groups_has_gradients[index] = [parameter in self.used for parameter in group]
            for parameter, gradient in zip(group, wrapper.fp32_groups_gradients[index], strict=True):
                parameter._hp_grad = gradient
        return sums

    def _find_used(self, own: set[nn.Parameter], numbers: Sequence[float]) -> Sequence[float]:
        """Set ``used``, and return the sums of ``numbers``."""
        sums = self._sum([*(parameter in own for parameter in self._parameters), *numbers])
        self.used = set(compress(self._parameters, sums))
        return sums[len(self._parameters) :]

    def _sum(self, numbers: Sequence[float]) -> Sequence[float]:
        return self._start_sum(numbers)()

    def _start_sum(self, numbers: Sequence[float]) -> PendingSums:
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        request = dist.all_reduce(tensor, group=self._group, async_op=True) if self._ranks > 1 else None

        def wait() -> Sequence[float]:
            if request is not None:
                request.wait()
            return tensor.tolist()

        return wait


class BackwardReduction(Reduction):
    """At stage 2, where the gradients are reduced during each backward pass."""

    def _attach(self) -> None:
        wrapper = self._engine.optimizer
        self._held: set[nn.Parameter] = set()
        #: The gradients of this backward pass. Under reentrant checkpointing, a shared layer's arrives twice.
        self._arrived: set[nn.Parameter] = set()
        self._has_repeats = False
        self._is_first_step = True
        self._elements = 0
        self._limit = wrapper.reduce_bucket_size * _SHARE_OF_A_BUCKET
        self._flush = wrapper.overlapping_partition_gradients_reduce_epilogue
        wrapper.overlapping_partition_gradients_reduce_epilogue = self._end_backward
        self._intercept_gradients()

    def _intercept_gradients(self) -> None:
        wrapper = self._engine.optimizer
        self._group_index = {each: index for index, group in enumerate(wrapper.bit16_groups) for each in group}
        wrapper.process_gradients = self._on_gradient

    def _is_own_backward(self) -> bool:
        """False in the backward pass of another model's loss, which merely runs through this model."""
        return bool(self._engine._running_engine_backward or self._engine.optimizer._backward_active_depth)

    def _hold(self, parameter: nn.Parameter) -> None:
        if self._is_own_backward():
            self._has_repeats |= parameter in self._arrived
            self._arrived.add(parameter)
            self._held.add(parameter)
        else:
            parameter.grad = None

    def _on_gradient(self, parameter: nn.Parameter, group_index: int) -> None:
        self._hold(parameter)
        self._elements += parameter.numel() if self._held else 0
        if self._elements >= self._limit:
            self._exchange(has_more=True)

    def _end_backward(self) -> None:
        while self._exchange(has_more=False):
            pass
        self._flush_buckets()
        self._arrived = set()

    def complete(self, numbers: Sequence[float] = ()) -> Sequence[float]:
        return self._sum(numbers)  # each backward pass has completed its own gradients

    def end_step(self) -> None:
        super().end_step()
        self._is_first_step = False

    def _exchange(self, has_more: bool) -> bool:
        """Reduce every gradient that some rank holds, and tell whether any rank is still in its backward pass."""
        held = self._held
        self._held = set()
        self._elements = 0
        flags = [parameter in held for parameter in self._parameters]
        sums = self._compare([*flags, has_more, self._has_repeats or self._is_first_step])
        # A rank that holds every gradient need not wait to learn which ones to reduce.
        for parameter in reversed(list(compress(self._parameters, flags if all(flags) else sums()))):
            if parameter.grad is None:
                _set_zero_gradient(parameter, self._strategy.device)
            self._reduce(parameter)
            self.used.add(parameter)
        *counts, unfinished, may_repeat = sums()
        # DeepSpeed takes each gradient only once between flushes, and one that was sent as zeros may yet arrive.
        if unfinished and any(counts) and (may_repeat or any(0 < count < self._ranks for count in counts)):
            wrapper = self._engine.optimizer
            is_boundary = wrapper.is_gradient_accumulation_boundary()
            wrapper.set_gradient_accumulation_boundary(False)
            self._flush_buckets()
            wrapper.set_gradient_accumulation_boundary(is_boundary)
        return bool(unfinished)

    def _compare(self, flags: Sequence[int]) -> PendingSums:
        return self._start_sum(flags)

    def _reduce(self, parameter: nn.Parameter) -> None:
        self._engine.optimizer.setup_buckets()
        self._engine.optimizer.reduce_ready_partitions_and_remove_grads(parameter, self._group_index[parameter])

    def _flush_buckets(self) -> None:
        self._engine.optimizer.setup_buckets()
        self._flush()


class ShardedReduction(BackwardReduction):
    """At stage 3, where calling a module is a collective as well.

    The ranks exchange their lists only between modules, so that the two kinds of collective keep one order. Ranks that
    call different modules cannot be helped, and are stopped: in the first step before each call, and later, when that
    would cost too much, in the backward pass.
    """

    def _intercept_gradients(self) -> None:
        wrapper = self._engine.optimizer
        self._send = wrapper.reduce_ready_partitions_and_remove_grads
        wrapper.reduce_ready_partitions_and_remove_grads = self._hold
        # DeepSpeed's hook for a leaf module invents gradients, and runs too early if no input of it needs one.
        for handle in wrapper._leaf_module_hooks:
            handle.remove()
        in_leaves = chain(*wrapper.leaf_parameters.values())
        wrapper._leaf_module_hooks = [each.register_post_accumulate_grad_hook(self._hold) for each in in_leaves]
        coordinator = wrapper._get_param_coordinator()
        self._fetch = coordinator.fetch_sub_module
        coordinator.fetch_sub_module = torch.compiler.disable(self._on_module)
        self._modules = {module: (name, _own_size(module)) for name, module in self._engine.module.named_modules()}
        self._calls: list[str] = []

    def _on_module(self, module: nn.Module, forward: bool) -> None:
        name, size = self._modules[module]
        checks_every_call = self._is_first_step and self._ranks > 1
        if not forward and self._is_own_backward():
            self._calls.append(name)
            if checks_every_call or self._elements >= self._limit:
                self._exchange(has_more=True)
            self._elements += size
        elif forward and checks_every_call and torch.is_grad_enabled():
            self._calls.append(name)
            self._compare([0] * (len(self._parameters) + 2))
        self._fetch(module, forward=forward)

    def _compare(self, flags: Sequence[int]) -> PendingSums:
        calls = self._calls
        self._calls = []
        checksum = zlib.crc32(repr(calls).encode())
        *counts, total = self._sum([*flags, checksum])
        if total != checksum * self._ranks:
            raise distcore.DistcoreError(_describe_difference(self._strategy.all_gather(calls)))
        return lambda: counts

    def _reduce(self, parameter: nn.Parameter) -> None:
        self._send(parameter)

    def _flush_buckets(self) -> None:
        self._flush()


def reduction_for(
    engine: deepspeed.DeepSpeedEngine, strategy: ProcessGroupStrategy, parameters: Sequence[nn.Parameter]
) -> Reduction:
    kind = (Reduction, Reduction, BackwardReduction, ShardedReduction)[engine.zero_optimization_stage()]
    return kind(engine, strategy, parameters)


def _own_size(module: nn.Module) -> int:
    """The elements that calling the module gathers."""
    return sum(shape_of(each).numel() for each in module.parameters(recurse=z3_leaf_module(module)))


def _describe_difference(calls: Sequence[Sequence[str]]) -> str:
    row = next(row for row in zip_longest(*calls) if len(set(row)) > 1)
    rank = next(rank for rank, name in enumerate(row) if name != row[0])
    first, other = ("no further module" if name is None else name or "the model" for name in (row[0], row[rank]))
    return (
        f"at ZeRO stage 3 every rank must call the same modules, but rank 0 reached {first} where rank {rank} reached "
        f"{other}, so the ranks would mix up their parameters; the weights are unharmed. Use zero_stage 2, or list the "
        "class of the module that chooses between them in deepspeed.config.zero_optimization.leaf_module.classes"
    )


def _set_zero_gradient(parameter: nn.Parameter, device: torch.device) -> None:
    """torch insists that a gradient has its parameter's shape, which at stage 3 is only a shard's."""
    data = parameter.data
    zeros = torch.zeros(shape_of(parameter), dtype=parameter.dtype, device=device)
    parameter.data = zeros
    parameter.grad = zeros.detach()
    parameter.data = data


def _host_group(strategy: ProcessGroupStrategy) -> dist.ProcessGroup | None:
    """A gloo group of all ranks, or None where the default group is one."""
    if "gloo" in dist.get_backend():
        return None
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=strategy.group_timeout)
    return _host_groups[dist.group.WORLD]
