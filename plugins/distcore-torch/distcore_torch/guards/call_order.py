"""Check that all ranks call FSDP2's units in the same order, before their all-gathers can be mismatched.

Comparing each call costs a collective, so the ranks do that only until two forward passes in a row have made the same
calls. From then on they compare once, at the end of the pass. A rank that leaves the usual order first joins the
all-gathers that the other ranks may still be making, so that they all reach that comparison. Where a step
has a ``StepTape``, even that comparison is left to the step's own exchange.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, cast

import distcore
from distcore_torch.guards.agreement import differing_calls
from distcore_torch.guards.step_tape import Collective, StepTape

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed.fsdp import FSDPModule

    from distcore_torch.strategy.group import ProcessGroupStrategy


@dataclass(eq=False)
class Unit:
    """A module whose parameters FSDP2 gathers together."""

    module: nn.Module
    name: str
    #: Whether it frees the gathered parameters until the backward pass. It is noted at the first call.
    reshards_after_forward: bool = False


class Checks:
    """The job's checks that are under way. Its models share them, since a loss function may call another's model."""

    def __init__(self) -> None:
        self.orders: list[CallOrder] = []
        self.tape: StepTape | None = None

    def report_call(self, unit: Unit) -> None:
        """Call it before the unit's all-gather."""
        if self.orders:
            self.orders[-1].add(unit)

    def report_collective(self, collective: Collective) -> None:
        if self.tape is not None:
            self.tape.add_collective(collective)


class CallOrder:
    """The order in which one kind of forward pass, such as training's, calls the units."""

    def __init__(self, strategy: ProcessGroupStrategy, checks: Checks) -> None:
        self._strategy = strategy
        self._checks = checks
        self._usual: list[Unit] = []
        self._calls: list[Unit] = []
        self._compares_each_call = True

    @contextmanager
    def checking(self) -> Iterator[None]:
        """The context for one forward pass. It is a collective."""
        self._calls = []
        self._checks.orders.append(self)
        try:
            yield
            if not self._is_checked_by_tape(None):
                self._compare(None)
        except BaseException:
            self._usual = []
            self._compares_each_call = True
            raise
        finally:
            self._checks.orders.pop()
        self._compares_each_call = self._calls != self._usual
        self._usual = self._calls

    def add(self, unit: Unit) -> None:
        position = len(self._calls)
        is_usual = not self._compares_each_call and self._usual[position : position + 1] == [unit]
        if not self._is_checked_by_tape(unit.name) and not is_usual:
            self._compare(unit)
        self._calls.append(unit)

    def _is_checked_by_tape(self, name: str | None) -> bool:
        tape = self._checks.tape
        if tape is None:
            return False
        was_kept = tape.is_kept
        differing = tape.add_call(name)
        if differing:
            refuse_different_calls(differing)
        if was_kept and not tape.is_kept:  # all ranks have left it together
            self._compares_each_call = True
        return was_kept

    def _compare(self, upcoming: Unit | None) -> None:
        """Raise on every rank unless all are about to call the same unit, or with None, to end the pass."""
        if not self._compares_each_call:
            _gather_in_turn(self._usual[len(self._calls) :])
            self._compares_each_call = True
        position = len(self._calls)
        expected = self._usual[position].name if position < len(self._usual) else None
        calls = differing_calls(self._strategy, position, upcoming.name if upcoming else None, expected)
        if calls:
            refuse_different_calls(min(name for name in calls if name))


def _gather_in_turn(units: Sequence[Unit]) -> None:
    """Make the all-gathers that calling ``units`` would make, and leave each unit as it was."""
    kept = []
    for unit in units:
        sharded = cast("FSDPModule", unit.module)
        before = set(unit.module.parameters())
        sharded.unshard()
        if set(unit.module.parameters()) == before:  # it was gathered already
            continue
        if unit.reshards_after_forward:
            sharded.reshard()
        else:
            kept.append(sharded)
    for sharded in kept:
        sharded.reshard()


def refuse_different_calls(name: str) -> NoReturn:
    raise distcore.DistcoreError(
        f"the ranks differ in their calls of {name}, but FSDP2 gathers each unit on all ranks at once, so the step was "
        "not applied; pass units= that every rank calls in the same order (under Lightning, call fully_shard() on a "
        "module that holds the alternatives), or set parallel.zero_stage to 0 or 1"
    )
