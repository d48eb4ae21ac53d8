"""Repairs to ``fleet.init_worker()`` on Paddle 3.0, which also serve a script that drives fleet by itself.

- fleet's wait for the servers is an empty function, and its first call to a server that is not listening fails.
- In geo, trainer 0 pushes each table's first values and the others pull them, with the servers' barrier in between.
  That barrier does not count its rounds, so a trainer that enters the next round before another has left the last one
  deadlocks both. The barrier is therefore made to let everyone through, and the trainers use their own.
- In async, only Paddle's Dataset trainer pulls dense weights. A loop over ``Executor.run`` keeps the initial ones.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.communicator import Communicator
from paddle.distributed.ps.the_one_ps import BarrierTable, TheOnePSRuntime

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.environment import Endpoint
from distcore_paddle.parameter_server import runtime
from distcore_paddle.workarounds import replace


def repair(strategy: distcore.Strategy, servers: Sequence[Endpoint], has_trainer: Callable[[], bool]) -> None:
    """Call it in every role, before the program is split. ``has_trainer`` tells whether ``minimize`` is in use."""
    mode = strategy.plan.strategy
    init_worker = inspect.unwrap(TheOnePSRuntime._init_worker)

    @functools.wraps(init_worker)
    def wait_and_init_worker(self: TheOnePSRuntime, *arguments: object, **keywords: object) -> None:
        if mode in ("sync", "heter") and not has_trainer():
            raise distcore.LaunchError(f"fleet's own trainer crashes in {mode}; use strategy.minimize(), async or geo")
        if mode != "gpubox":  # gpubox's server is inside this process
            rendezvous.wait_for(servers, "server", strategy.join_timeout)
        init_worker(self, *arguments, **keywords)
        if mode == "async" and not has_trainer():
            _pull_after_each_run(self.context["loss"])

    replace(TheOnePSRuntime, "_init_worker", wait_and_init_worker)
    if mode == "geo":
        _start_geo_in_turns(strategy.is_main)


def _pull_after_each_run(loss: Any) -> None:
    programs = [each.block.program for each in (loss if isinstance(loss, list) else [loss])]
    run = paddle.static.Executor.run
    client = runtime.Client()

    @functools.wraps(run)
    def run_and_pull(self: paddle.static.Executor, program: Any = None, *arguments: Any, **keywords: Any) -> object:
        results = run(self, program, *arguments, **keywords)
        ran = paddle.static.default_main_program() if program is None else getattr(program, "_program", program)
        if any(ran is each for each in programs):
            client.pull_dense()
        return results

    replace(paddle.static.Executor, "run", run_and_pull)


def _start_geo_in_turns(is_first: bool) -> None:
    describe = inspect.unwrap(BarrierTable._set)
    exchange = inspect.unwrap(Communicator.init_params)

    @functools.wraps(describe)
    def describe_for_one_trainer(table: BarrierTable, description: Any) -> None:
        describe(table, description)
        description.common.trainer_num = 1

    @functools.wraps(exchange)
    def exchange_in_turn(communicator: Communicator, context: object) -> None:
        if is_first:
            exchange(communicator, context)
        fleet.barrier_worker()
        if not is_first:
            exchange(communicator, context)

    replace(BarrierTable, "_set", describe_for_one_trainer)
    replace(Communicator, "init_params", exchange_in_turn)
