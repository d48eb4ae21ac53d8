"""Check the ranks' calls of FSDP2's units once in a step, within the exchange that the step makes anyway.

A tape lists a step's calls of units and FSDP2's collectives. After two steps with the same tape, a rank that keeps to
it compares nothing. A rank that leaves it first plays the tape's remaining collectives on zeros, since the others may
be making them, and then joins the step's exchange to say where it left. If all left at one call, they go on from there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from distcore_torch.guards.agreement import are_all_equal, checksum_of

if TYPE_CHECKING:
    import distcore

#: What a rank that has kept to the tape puts at the start of the step's exchange.
NO_DEPARTURE = (0.0, 0.0)


@dataclass(frozen=True)
class Collective:
    """A collective that can be made again without its tensors."""

    name: str
    sizes: tuple[int, ...]
    dtype: torch.dtype
    #: Makes the collective on tensors of those sizes.
    run: Callable[..., object] = field(compare=False)


#: A unit's name, None for the end of a forward pass, a collective, or the length of the step's exchange.
_Event = str | None | Collective | int


class StepTape:
    """The tape of one Engine's steps."""

    def __init__(self, workers: distcore.Workers, device: torch.device) -> None:
        self._workers = workers
        self._device = device
        self._usual: list[_Event] = []
        self._events: list[_Event] = []
        self._is_settled = False
        #: Whether this step has kept to the usual tape, so that its calls need no comparison.
        self.is_kept = False

    def begin(self, passes: int) -> None:
        """Every rank runs that many passes."""
        self._events = [passes]
        self.is_kept = self._is_settled and self._usual[0] == passes
        self._is_settled = False  # until this step has ended well

    def add_collective(self, collective: Collective) -> None:
        """Collectives are the same on all ranks, so if one is new, as after thawing a parameter, all leave the tape."""
        self.is_kept = self.is_kept and self._expected() == collective
        self._events.append(collective)

    def add_call(self, name: str | None) -> str | None:
        """Record a call of a unit, or the end of a forward pass. Return the name of a unit on which ranks differ."""
        leaves = self.is_kept and self._expected() != name
        self._events.append(name)
        if not leaves:
            return None
        self.is_kept = False
        *rest, length = self._usual[len(self._events) - 1 :]
        assert isinstance(length, int)
        for event in rest:
            if isinstance(event, Collective):
                event.run(*(torch.zeros(size, dtype=event.dtype, device=self._device) for size in event.sizes))
        checksum = 1 + checksum_of((len(self._events), name))
        departure = [checksum, checksum**2]
        total, squares, *_ = self._workers.sum_over_ranks(departure + [0] * (length - len(departure)))
        return None if are_all_equal(total, squares, self._workers.plan.world_size) else self._first_difference()

    def end(self, sums: Sequence[float]) -> str | None:
        """Take the sums of the step's exchange. Return the name of a unit at which another rank has left the tape."""
        self.is_kept = False
        if sums[0]:
            return self._first_difference()
        self._events.append(len(sums))
        self._is_settled = len(self._events) > 2 and self._events == self._usual
        self._usual = self._events
        self._events = []
        return None

    def _expected(self) -> _Event:
        return self._usual[len(self._events)]

    def _first_difference(self) -> str:
        own = [event for event in self._events if event is None or isinstance(event, str)]
        for calls in zip(*self._workers.all_gather(own), strict=False):
            if len(set(calls)) > 1:
                return min(str(name) for name in calls if name)
        return "the order of the units"
