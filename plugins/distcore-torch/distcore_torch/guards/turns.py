"""Let the ranks of ``predict`` call a sharded model as often as each likes, as generating text does.

Each call of such a model holds collectives. So before each outermost call the ranks say what they are about to do. If
they differ, the lowest rank that has a call goes first, and the others make that call too and drop its result.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn

from distcore_torch.guards import calls, roots
from distcore_torch.guards.agreement import all_have
from distcore_torch.guards.buffers import preserved_buffers
from distcore_torch.guards.calls import Call, Models

if TYPE_CHECKING:
    from distcore_torch.strategy.group import ProcessGroupStrategy

#: What a rank may be about to do, from what goes first to what goes last. A pause waits for every call to end.
_Kind = Literal["call", "pause", "sum", "end"]
_ORDER: tuple[_Kind, ...] = ("call", "pause", "sum", "end")


class _Wish(NamedTuple):
    kind: _Kind
    address: calls.Address | None = None
    #: Whether the call brings a filled cache. A model then skips some modules, and ZeRO-3 gathers module by module.
    is_continued: bool = False


class _Vote(NamedTuple):
    wish: _Wish
    #: The outline of this rank's call, and those of the calls that it has been sent.
    outline: Hashable
    known: set[Hashable]


class Turns:
    """One call of the script's function on every rank.

    Args:
        strategy: The job's strategy.
        models: The models that the function may call.
    """

    def __init__(self, strategy: ProcessGroupStrategy, models: Models) -> None:
        self._strategy = strategy
        self._models = models
        self._modules = calls.modules_of(models)
        own_rank = strategy.environment.global_rank or 0
        self._data_group = next(ranks for ranks in strategy.plan.layout.groups("data") if own_rank in ranks)
        self._place = self._data_group.index(own_rank)
        #: A call may carry a cache of gigabytes, so one of each outline is sent, and repeated for all that follow.
        self._received: dict[Hashable, Call] = {}
        self._gathered: dict[int, nn.Module] = {}
        self._watcher = calls.CallWatcher(self._modules, self._before_call)

    def run(self, function: Callable[[], object] | None, has_fillers: bool) -> object:
        """Return ``function()`` once every rank's has ended. A rank that has no data passes None."""
        watcher = self._watcher
        result = None
        try:
            if function is not None:
                with watcher.watching(), calls.SumWatcher(watcher, self._before_sum) if has_fillers else nullcontext():
                    result = function()
            self._await_turn(_Wish("end"))
        finally:
            for model in self._gathered.values():
                roots.release(model)
        return result

    def pause(self) -> None:
        """Wait until no rank has a call to make, so that the script can go on to a collective of its own."""
        if self._watcher.is_watching:  # it is not where the model's own forward pass generates
            with self._watcher.paused():
                self._await_turn(_Wish("pause"))

    def _before_call(self, call: Call) -> None:
        self._await_turn(_Wish("call", call.address, _is_continued(call)), call)
        self._gather_root(call.address)

    def _before_sum(self, zeros: torch.Tensor) -> None:
        self._await_turn(_Wish("sum"), zeros)

    def _await_turn(self, wish: _Wish, payload: Call | torch.Tensor | None = None) -> None:
        """Repeat what other ranks do until it is this wish's turn. Tensor-parallel ranks always wish alike."""
        while not all_have(self._strategy, wish):
            outline = self._outline(payload) if isinstance(payload, Call) else None
            everyone = self._strategy.all_gather(_Vote(wish, outline, set(self._received)))
            votes = [everyone[rank] for rank in self._data_group]
            leader = min(range(len(votes)), key=lambda place: _ORDER.index(votes[place].wish.kind))
            chosen = votes[leader]
            if chosen.wish.kind == "pause" and wish != chosen.wish:
                continue
            if chosen.wish.kind != "pause" and leader == self._place:
                lacking = [vote.wish != wish and outline not in vote.known for vote in votes]
                followers = [rank for rank, lacks in zip(self._data_group, lacking, strict=True) if lacks]
                calls.send(self._strategy, followers, payload)
            if wish == chosen.wish:
                return
            self._follow(self._data_group[leader], chosen)

    def _outline(self, call: Call) -> Hashable:
        """It tells apart the calls that may run different modules, or cost much more: a prompt's from a token's."""

        def of_value(value: object) -> Hashable:
            if isinstance(value, torch.Tensor):
                return tuple(size == 1 for size in value.shape)
            return value if isinstance(value, bool | str) else type(value).__name__

        keywords = tuple((name, of_value(value)) for name, value in call.keywords.items())
        return call.address, _is_continued(call), tuple(map(of_value, call.arguments)), keywords

    def _follow(self, leader: int, vote: _Vote) -> None:
        if vote.wish.kind == "sum":
            dist.all_reduce(calls.receive(self._strategy, leader))
            return
        if vote.outline not in self._received:
            self._received[vote.outline] = calls.receive(self._strategy, leader)
        call = copy.deepcopy(self._received[vote.outline])  # the model extends a cache in place
        module = self._modules[call.address]
        self._gather_root(call.address)
        with preserved_buffers(module.modules() if call.is_training else ()):
            call.repeat(module)

    def _gather_root(self, address: calls.Address) -> None:
        number, name = address
        if name and number not in self._gathered and roots.gather(self._models[number]):
            self._gathered[number] = self._models[number]


def _is_continued(call: Call) -> bool:
    caches = [value for value in (*call.arguments, *call.keywords.values()) if hasattr(value, "get_seq_length")]
    return any(cast("Any", cache).get_seq_length() > 0 for cache in caches)
