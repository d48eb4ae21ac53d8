"""Let a rank that has no data take part in a pass's collectives without calling the user's function.

Another data rank, which has a real micro-batch, leads: it sends each call that the function makes of a model, and the
follower makes the same call. The function therefore counts no filler, and a pass that has no filler sends nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import Node

from distcore import MicroBatch
from distcore_torch.guards import calls
from distcore_torch.guards.agreement import all_have
from distcore_torch.guards.buffers import preserved_buffers
from distcore_torch.guards.calls import Models

if TYPE_CHECKING:
    from distcore_torch.strategy.group import ProcessGroupStrategy

TensorsIn = Callable[[object], list[torch.Tensor]]
#: Where a tensor's gradient enters the autograd graph: a node, and the number of that node's output.
_Edge = tuple[Node | None, int]


class _End(NamedTuple):
    """The leader's last message: which of its calls' outputs, and which parameters, its loss depends on."""

    outputs: list[int]
    parameters: list[calls.Address]


def zero_loss(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Return a loss whose gradient is zero for each of ``tensors``."""
    loss = torch.zeros((), device=device, requires_grad=torch.is_grad_enabled())
    for tensor in tensors:
        if tensor.requires_grad:
            total = tensor.sum(dtype=torch.float32) * 0
            loss = loss + (total.full_tensor() if hasattr(total, "full_tensor") else total)
    return loss


class Fillers:
    """Pairs each rank that has a filler with a rank that has a real micro-batch, and runs both sides."""

    def __init__(self, strategy: ProcessGroupStrategy, tensors_in: TensorsIn) -> None:
        self._strategy = strategy
        self._tensors_in = tensors_in
        own_rank = strategy.environment.global_rank or 0
        self.data_group = next(ranks for ranks in strategy.plan.layout.groups("data") if own_rank in ranks)
        #: By micro-batch key: a filler's leader, or a real micro-batch's followers.
        self._partners: dict[object, list[int]] = {}
        #: Whether any rank has a filler among the micro-batches that were last arranged.
        self.are_present = False

    def arrange(self, micro_batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """Return the micro-batches, without those that are fillers on every rank. It is a collective."""
        own_count = sum(not micro.is_filler for micro in micro_batches)
        self._partners = {}
        ranks = self._strategy.plan.world_size
        self.are_present = not (micro_batches[0].is_matched or all_have(self._strategy, own_count))
        if not self.are_present:
            return list(micro_batches[:own_count])
        counts = [0.0] * len(self.data_group)
        counts[self._strategy.data_rank or 0] = own_count
        counts = [count / (ranks // len(counts)) for count in self._strategy.sum_over_ranks(counts)]
        leader = self.data_group[counts.index(max(counts))]
        arranged = list(micro_batches[: int(max(counts))])
        for index in range(int(min(counts)), len(arranged)):  # fillers come after the real micro-batches
            if arranged[index].is_filler:
                arranged[index] = dataclasses.replace(arranged[index], key=object())
                self._partners[arranged[index].key] = [leader]
            elif leader == self._strategy.environment.global_rank:
                followers = [rank for rank, count in zip(self.data_group, counts, strict=True) if count <= index]
                self._partners[arranged[index].key] = followers
        return arranged

    def has_partner(self, micro: MicroBatch) -> bool:
        return micro.key in self._partners

    def lead(self, micro: MicroBatch, models: Models, call: Callable[[], object]) -> object:
        """Return ``call()``, while the followers repeat its calls of any module in ``models``."""
        send = partial(calls.send, self._strategy, self._partners.pop(micro.key))
        made: list[_Edge] = []

        def note_output(output: object) -> None:
            made.extend((tensor.grad_fn, tensor.output_nr) for tensor in self._tensors_in(output))

        watcher = calls.CallWatcher(calls.modules_of(models), send, note_output)
        with watcher.watching(), nullcontext() if torch.is_grad_enabled() else calls.SumWatcher(watcher, send):
            result = call()
        edges, leaves = _reachable_from(self._tensors_in(result)[:1])
        outputs = [index for index, edge in enumerate(made) if edge in edges]
        parameters = [address for address, parameter in _parameters_of(models).items() if id(parameter) in leaves]
        send(_End(outputs, parameters))
        return result

    def follow(self, micro: MicroBatch, models: Models) -> torch.Tensor:
        """Repeat the leader's calls, and return a zero loss whose backward pass reaches what the leader's does."""
        (leader,) = self._partners.pop(micro.key)
        modules = calls.modules_of(models)
        outputs: list[torch.Tensor] = []
        with preserved_buffers({id(module): module for module in modules.values()}.values()):
            while not isinstance(message := calls.receive(self._strategy, leader), _End):
                if isinstance(message, calls.Call):
                    outputs += self._tensors_in(message.repeat(modules[message.address]))
                else:
                    dist.all_reduce(message)
        used = [outputs[index] for index in message.outputs]
        _, leaves = _reachable_from(used)
        # The function may also use a parameter directly, as a learned temperature or a penalty does.
        parameters = _parameters_of(models)
        direct = [parameters[address] for address in message.parameters if id(parameters[address]) not in leaves]
        return zero_loss(used + direct, self._strategy.device)


def _parameters_of(models: Models) -> dict[calls.Address, nn.Parameter]:
    return {
        (number, name): parameter for number, model in models.items() for name, parameter in model.named_parameters()
    }


def _reachable_from(tensors: Sequence[torch.Tensor]) -> tuple[set[_Edge], set[int]]:
    """What a backward pass from ``tensors`` would reach: the graph's edges, and the ids of its leaves."""
    edges: set[_Edge] = set()
    nodes: set[Node] = set()
    waiting: list[_Edge] = [(tensor.grad_fn, tensor.output_nr) for tensor in tensors]
    while waiting:
        node, number = waiting.pop()
        if node is not None:
            edges.add((node, number))
            waiting += () if node in nodes else node.next_functions
            nodes.add(node)
    return edges, {id(node.variable) for node in nodes if hasattr(node, "variable")}
