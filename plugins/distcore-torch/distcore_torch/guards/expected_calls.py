"""Stop ranks that call different modules, where each call holds collectives that cannot be replayed, as under ZeRO-3.

Comparing every call would cost a host exchange each time. Instead the ranks, which have all made the same calls so far,
all expect the same next one, and a rank that makes it goes on without a word. A rank that makes another call stops.
If every rank stops, they compare their calls, and go on where those are the same. If one has gone on, it soon waits for
the others in a collective, and a thread of its own then tells them so. That ends the job, whereas under FSDP2
``call_order`` joins the others' collectives, so that every rank raises and the script can go on.
"""

from __future__ import annotations

import atexit
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

import distcore
from distcore_torch.guards.agreement import differing_calls
from distcore_torch.strategy.group import ProcessGroupStrategy

#: A rank that has made no call for this many seconds says how far it has got.
_STALL = 2.0
_EXIT_TIMEOUT = 10.0
_LONGEST_POLL = 0.05
_DEFAULT_TIMEOUT = 1800.0
#: The latest call, and then ever more of what tells one occurrence of it from another.
_Context = tuple[str | int, ...]


class ExpectedCalls:
    """The order in which the ranks call one model's modules. Making it is a collective.

    Args:
        strategy: The job's strategy.
        explain: Makes the error's message from a clause that says how the ranks differ.
    """

    def __init__(self, strategy: ProcessGroupStrategy, explain: Callable[[str], str]) -> None:
        self._strategy = strategy
        self._explain = explain
        self._rank = dist.get_rank()
        self._ranks = dist.get_world_size()
        self._prefix = f"distcore/call-order/{strategy.broadcast(uuid.uuid4().hex)}"
        #: The call that last came unexpectedly in each context.
        self._successors: dict[_Context, str] = {}
        self._latest = ""
        self._calls_in_model: Counter[str] = Counter()
        self._model_calls_in_pass = 0
        self._passes_in_step = 0
        self._meetings = 0
        #: The number of calls so far.
        self.position = 0
        _start_reporting_stalls(self)

    def begin_model_call(self) -> None:
        self.add("another call of the model")
        self._calls_in_model.clear()
        self._model_calls_in_pass += 1

    def end_backward_pass(self) -> None:
        self.add("the end of the backward pass")
        self._calls_in_model.clear()
        self._model_calls_in_pass = 0
        self._passes_in_step += 1

    def end_step(self) -> None:
        self._passes_in_step = 0

    def add(self, call: str) -> None:
        """Return once this rank may make ``call``, which is worded for a message."""
        context = (self._latest, self._calls_in_model[self._latest], self._model_calls_in_pass, self._passes_in_step)
        expected = self._expected_in(context)
        if call != expected:
            if expected is not None:  # where nothing is expected, every rank is known to stop
                self._wait_for_all(call, expected)
            self._compare(call, expected)
            for length in range(1, len(context) + 1):
                self._successors[context[:length]] = call
        self._latest = call
        self._calls_in_model[call] += 1
        self.position += 1

    def _expected_in(self, context: _Context) -> str | None:
        while context and context not in self._successors:
            context = context[:-1]
        return self._successors.get(context)

    def _wait_for_all(self, call: str, expected: str) -> None:
        """Wait in the store, since a collective here could be paired with any of a rank that has gone on."""
        store = self._store()
        neighbour = (self._rank + 1) % self._ranks
        timeout = self._strategy.group_timeout
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else _DEFAULT_TIMEOUT)
        pause = 1e-4
        self._meetings += 1
        store.add("arrivals", 1)
        while store.add("arrivals", 0) < self._meetings * self._ranks:
            if store.add(f"position-{neighbour}", 0) > self.position:
                self._refuse({neighbour: expected, self._rank: call})
            if time.monotonic() > deadline:
                difference = f"rank {self._rank} reached {call} in place of {expected}"
                raise distcore.DistcoreError(self._explain(f"{difference}, and not all did within collective_timeout"))
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL)

    def _compare(self, call: str, expected: str | None) -> None:
        """Raise on every rank unless all have stopped at the same call."""
        calls = differing_calls(self._strategy, self.position, call, expected)
        for rank, reached in enumerate(calls):
            if reached != calls[0]:
                self._refuse({0: calls[0], rank: reached})

    def _refuse(self, calls: Mapping[int, str | None]) -> NoReturn:
        difference = " where ".join(f"rank {rank} reached {call}" for rank, call in sorted(calls.items()))
        raise distcore.DistcoreError(self._explain(difference))

    def report_position(self) -> None:
        self._store().set(f"position-{self._rank}", str(self.position))

    def _store(self) -> dist.Store:
        assert dist.group.WORLD
        return dist.PrefixStore(self._prefix, dist.group.WORLD.get_group_store())


def _start_reporting_stalls(order: ExpectedCalls) -> None:
    is_exiting = threading.Event()
    arguments = (weakref.ref(order), is_exiting)
    thread = threading.Thread(target=_report_stalls, args=arguments, name="call order", daemon=True)
    thread.start()

    @atexit.register
    def stop() -> None:
        """A thread that returns from the store while Python shuts down aborts the process."""
        is_exiting.set()
        thread.join(_EXIT_TIMEOUT)


def _report_stalls(reference: weakref.ref[ExpectedCalls], is_exiting: threading.Event) -> None:
    """Runs in a thread, until the script has ended or the model or the process group is gone."""
    previous = 0
    reported = 0
    while (order := reference()) and dist.is_initialized():
        if order.position == previous != reported:
            with suppress(dist.DistError):  # the rank that hosts the store has ended
                order.report_position()
            reported = previous
        previous = order.position
        del order
        if is_exiting.wait(_STALL):
            return
