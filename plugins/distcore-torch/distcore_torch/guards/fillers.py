"""Let a rank that has no data take part in a pass's collectives without calling the user's function.

Another data rank, which has a real micro-batch, leads: it sends each call that the function makes of a model, and the
follower makes the same call. The function therefore counts no filler, and a pass that has no filler sends nothing.
"""

from __future__ import annotations

import dataclasses
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from distcore import MicroBatch
from distcore_torch.guards.buffers import preserved_buffers
from distcore_torch.guards.step_tape import are_all_equal

if TYPE_CHECKING:
    from distcore_torch.strategy.group import ProcessGroupStrategy

#: The models that the function may call, under numbers that are the same on every rank.
Models = Mapping[int, nn.Module]
#: A model's number, and a name in that model.
_Address = tuple[int, str]
TensorsIn = Callable[[object], list[torch.Tensor]]
#: Where a tensor's gradient enters the autograd graph: a node, and the number of that node's output.
_Edge = tuple[Node | None, int]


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
        self._data_group = next(ranks for ranks in strategy.plan.layout.groups("data") if own_rank in ranks)
        #: By micro-batch key: a filler's leader, or a real micro-batch's followers.
        self._partners: dict[object, list[int]] = {}

    def arrange(self, micro_batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """Return the micro-batches, without those that are fillers on every rank. It is a collective."""
        own_count = sum(not micro.is_filler for micro in micro_batches)
        self._partners = {}
        ranks = self._strategy.plan.world_size
        total, squares = self._strategy.sum_over_ranks([own_count, own_count**2])
        if are_all_equal(total, squares, ranks):
            return list(micro_batches[:own_count])
        counts = [0.0] * len(self._data_group)
        counts[self._strategy.data_rank or 0] = own_count
        counts = [count / (ranks // len(counts)) for count in self._strategy.sum_over_ranks(counts)]
        leader = self._data_group[counts.index(max(counts))]
        arranged = list(micro_batches[: int(max(counts))])
        for index in range(int(min(counts)), len(arranged)):  # fillers come after the real micro-batches
            if arranged[index].is_filler:
                arranged[index] = dataclasses.replace(arranged[index], key=object())
                self._partners[arranged[index].key] = [leader]
            elif leader == self._strategy.environment.global_rank:
                followers = [rank for rank, count in zip(self._data_group, counts, strict=True) if count <= index]
                self._partners[arranged[index].key] = followers
        return arranged

    def has_partner(self, micro: MicroBatch) -> bool:
        return micro.key in self._partners

    def lead(self, micro: MicroBatch, models: Models, call: Callable[[], object]) -> object:
        """Return ``call()``, while the followers repeat its calls of any module in ``models``."""
        followers = self._partners.pop(micro.key)
        watcher = _CallWatcher(_modules_of(models), lambda *message: self._send(followers, message), self._tensors_in)
        with watcher.watching(), nullcontext() if torch.is_grad_enabled() else _SumWatcher(watcher):
            result = call()
        edges, leaves = _reachable_from(self._tensors_in(result)[:1])
        outputs = [index for index, edge in enumerate(watcher.outputs) if edge in edges]
        parameters = [address for address, each in _parameters_of(models).items() if id(each) in leaves]
        self._send(followers, ("end", outputs, parameters))
        return result

    def follow(self, micro: MicroBatch, models: Models) -> torch.Tensor:
        """Repeat the leader's calls, and return a zero loss whose backward pass reaches what the leader's does."""
        (leader,) = self._partners.pop(micro.key)
        modules = _modules_of(models)
        device = self._strategy.device
        outputs: list[torch.Tensor] = []
        with preserved_buffers({id(module): module for module in modules.values()}.values()):
            while (message := self._receive(leader))[0] != "end":
                if message[0] == "sum":
                    dist.all_reduce(message[1])
                    continue
                _, address, arguments, keywords, is_grad_enabled, is_training = message
                module = modules[address]
                was_training = modules[address].training
                with torch.set_grad_enabled(is_grad_enabled):
                    # What was received is a leaf, which a layer may not change in place.
                    arguments = [each.clone() if torch.is_tensor(each) else each for each in arguments]
                    if is_training != was_training:
                        module.train(is_training)
                    outputs += self._tensors_in(module(*arguments, **keywords))
                    if is_training != was_training:
                        module.train(was_training)
        used = [outputs[index] for index in message[1]]
        parameters = _parameters_of(models)
        _, leaves = _reachable_from(used)
        # The function may also use a parameter directly, as a learned temperature or a penalty does.
        return zero_loss(used + [parameters[each] for each in message[2] if id(parameters[each]) not in leaves], device)

    def _send(self, ranks: Sequence[int], message: tuple[object, ...]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "backward hook")  # FSDP2's, on another model's output, are not wanted
            torch.save(message, file := io.BytesIO())
        for rank in ranks:
            dist.send_object_list([file.getvalue()], rank, self._strategy.host_group(), torch.device("cpu"))

    def _receive(self, rank: int) -> tuple[Any, ...]:
        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._strategy.device)

        received = [b""]
        dist.recv_object_list(received, rank, self._strategy.host_group(), torch.device("cpu"))
        return tuple(torch.load(io.BytesIO(received[0]), place, weights_only=False))


class _CallWatcher:
    """Reports each outermost call of a module. The hooks are removed during a call, so none is compiled."""

    def __init__(self, modules: Mapping[_Address, nn.Module], send: Callable[..., None], tensors_in: TensorsIn) -> None:
        self._addresses = {id(module): address for address, module in modules.items()}  # a module's hash may change
        self._modules = [modules[address] for address in self._addresses.values()]
        self.send = send
        self._tensors_in = tensors_in
        self._hooks: list[RemovableHandle] = []
        self.is_inside_call = False
        self.outputs: list[_Edge] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._await_call()
        try:
            yield
        finally:
            self._remove_hooks()

    def _await_call(self) -> None:
        self._remove_hooks()
        begin = torch.compiler.disable(self._begin)
        self.is_inside_call = False
        self._hooks = [
            module.register_forward_pre_hook(begin, prepend=True, with_kwargs=True) for module in self._modules
        ]

    def _begin(self, module: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
        self._remove_hooks()
        self._hooks = [module.register_forward_hook(torch.compiler.disable(self._end))]
        self.is_inside_call = True
        self.send("call", self._addresses[id(module)], arguments, keywords, torch.is_grad_enabled(), module.training)

    def _end(self, module: nn.Module, arguments: object, output: object) -> None:
        self.outputs += [(tensor.grad_fn, tensor.output_nr) for tensor in self._tensors_in(output)]
        self._await_call()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class _SumWatcher(TorchFunctionMode):
    """Has the followers add zeros to the function's own sums over all ranks, as Transformers' ``generate`` makes."""

    def __init__(self, calls: _CallWatcher) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is dist.all_reduce and not self._calls.is_inside_call:
            is_sum = kwargs.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
            if is_sum and kwargs.get("group") in (None, dist.group.WORLD):
                self._calls.send("sum", torch.zeros_like(args[0]))
        return func(*args, **kwargs)


def _modules_of(models: Models) -> dict[_Address, nn.Module]:
    return {(number, name): each for number, model in models.items() for name, each in model.named_modules()}


def _parameters_of(models: Models) -> dict[_Address, nn.Parameter]:
    return {(number, name): each for number, model in models.items() for name, each in model.named_parameters()}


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
