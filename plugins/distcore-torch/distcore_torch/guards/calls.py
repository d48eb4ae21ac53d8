"""Watch a function's outermost calls of a model's modules, and repeat them on another rank."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from distcore_torch.intercepting import Function, Interceptor

if TYPE_CHECKING:
    from distcore_torch.strategy.group import ProcessGroupStrategy

#: The models that the function may call, under numbers that are the same on every rank.
Models = Mapping[int, nn.Module]
#: A model's number, and a name in that model.
Address = tuple[int, str]


class Call(NamedTuple):
    """A call of a module, with the modes in which it is made."""

    address: Address
    arguments: tuple[object, ...]
    keywords: dict[str, object]
    is_grad_enabled: bool
    is_training: bool

    def repeat(self, module: nn.Module) -> object:
        was_training = module.training
        if self.is_training != was_training:
            module.train(self.is_training)
        with torch.set_grad_enabled(self.is_grad_enabled):
            # What was received is a leaf, which a layer may not change in place.
            arguments = [value.clone() if isinstance(value, torch.Tensor) else value for value in self.arguments]
            output = module(*arguments, **self.keywords)
        if self.is_training != was_training:
            module.train(was_training)
        return output


def modules_of(models: Models) -> dict[Address, nn.Module]:
    return {(number, name): module for number, model in models.items() for name, module in model.named_modules()}


def send(strategy: ProcessGroupStrategy, ranks: Sequence[int], message: object) -> None:
    if not ranks:
        return
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward hook")  # FSDP2's, on another model's output, are not wanted
        torch.save(message, file)
    for rank in ranks:
        dist.send_object_list([file.getvalue()], rank, strategy.host_group(), torch.device("cpu"))


def receive(strategy: ProcessGroupStrategy, rank: int) -> Any:
    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=strategy.device)

    received = [b""]
    dist.recv_object_list(received, rank, strategy.host_group(), torch.device("cpu"))
    return torch.load(io.BytesIO(received[0]), place, weights_only=False)


class CallWatcher:
    """Reports each outermost call of a module. The hooks are removed during a call, so none is compiled.

    Args:
        modules: The modules to watch.
        before: Gets each call before it is made. It may call modules itself, which are not reported.
        after: Gets each call's output.
    """

    def __init__(
        self,
        modules: Mapping[Address, nn.Module],
        before: Callable[[Call], None],
        after: Callable[[object], None] = lambda output: None,
    ) -> None:
        self._addresses = {id(module): address for address, module in modules.items()}  # a module's hash may change
        self._modules = [modules[address] for address in self._addresses.values()]
        self._before = before
        self._after = after
        self._hooks: list[RemovableHandle] = []
        self.is_watching = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._await_call()
        try:
            yield
        finally:
            self._remove_hooks()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For calls that are not the function's own. It is only for use between calls."""
        self._remove_hooks()
        yield
        self._await_call()

    def _await_call(self) -> None:
        self._remove_hooks()
        begin = torch.compiler.disable(self._begin)
        self._hooks = [
            module.register_forward_pre_hook(begin, prepend=True, with_kwargs=True) for module in self._modules
        ]
        self.is_watching = True

    def _begin(self, module: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
        self._remove_hooks()
        self._before(Call(self._addresses[id(module)], arguments, keywords, torch.is_grad_enabled(), module.training))
        self._hooks = [module.register_forward_hook(torch.compiler.disable(self._end))]

    def _end(self, module: nn.Module, arguments: object, output: object) -> None:
        self._after(output)
        self._await_call()

    def _remove_hooks(self) -> None:
        self.is_watching = False
        while self._hooks:
            self._hooks.pop().remove()


class SumWatcher(Interceptor):
    """Reports the function's own sums over all ranks, with the zeros that a rank without data is to add."""

    def __init__(self, calls: CallWatcher, before: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._calls = calls
        self._before = before

    def intercept(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if func is dist.all_reduce and self._calls.is_watching:
            is_sum = kwargs.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
            if is_sum and kwargs.get("group") in (None, dist.group.WORLD):
                with self._calls.paused():
                    self._before(torch.zeros_like(args[0]))
        return func(*args, **kwargs)
