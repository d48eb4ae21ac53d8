"""A start for the geo mode that cannot deadlock. Written for Paddle 3.0.

Trainer 0 pushes each table's first values and the others pull them, with the servers' barrier in between. That
barrier does not count its rounds: a trainer that enters the next before another has woken from the last strands them
both. So the servers' barrier lets everybody through, and the trainers take turns at one of their own.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from distcore_paddle.workarounds import replace


def start_in_turns(is_first: bool, barrier: Callable[[], object]) -> None:
    """For servers and trainers alike, before the program is split."""
    from paddle.distributed.communicator import Communicator
    from paddle.distributed.ps.the_one_ps import BarrierTable

    describe, exchange = inspect.unwrap(BarrierTable._set), inspect.unwrap(Communicator.init_params)

    @functools.wraps(describe)
    def describe_as_open(table: Any, description: Any) -> None:
        describe(table, description)
        description.common.trainer_num = 1

    @functools.wraps(exchange)
    def exchange_in_turn(communicator: Any, context: Any) -> None:
        if is_first:
            exchange(communicator, context)
        barrier()
        if not is_first:
            exchange(communicator, context)

    replace(BarrierTable, "_set", describe_as_open)
    replace(Communicator, "init_params", exchange_in_turn)
