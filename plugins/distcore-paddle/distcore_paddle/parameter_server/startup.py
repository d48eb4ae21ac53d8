"""Repairs to the start and end of a job on Paddle 3.0, which also serve a script that drives fleet by itself.

- fleet's wait for the servers is an empty function, and its first call to a server that is not listening fails.
- In geo, trainer 0 pushes each table's first values and the others pull them, with the servers' barrier in between.
  That barrier does not count its rounds, so a trainer that enters the next round before another has left the last one
  deadlocks both. The barrier is therefore made to let everyone through, and the trainers use their own.
- In async, only Paddle's Dataset trainer pulls dense weights. A loop over ``Executor.run`` keeps the initial ones.
- A server is told a dense table's initializer in a form that it cannot always read, and then crashes.
- ``fleet.stop_worker()`` leaves the servers for the launcher to end, and Paddle reports that signal as a fatal error.
"""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.communicator import Communicator
from paddle.distributed.ps.the_one_ps import BarrierTable, CommonAccessor, TheOnePSRuntime

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.environment import Endpoint
from distcore_paddle.parameter_server import runtime
from distcore_paddle.parameter_server.sgd_tables import SgdTables
from distcore_paddle.workarounds import original, replace


def repair(strategy: distcore.Strategy, servers: Sequence[Endpoint], has_trainer: Callable[[], bool]) -> None:
    """Patch fleet, in every role, before the program is split. ``has_trainer`` tells if ``minimize`` is in use."""
    mode = strategy.plan.strategy
    init_worker = original(TheOnePSRuntime, "_init_worker")
    sgd_tables = SgdTables()

    @functools.wraps(init_worker)
    def wait_and_init_worker(self: TheOnePSRuntime, *arguments: object, **keywords: object) -> None:
        if mode in ("sync", "heter") and not has_trainer():
            raise distcore.LaunchError(f"fleet's own trainer crashes in {mode}; use strategy.minimize(), async or geo")
        if mode != "gpubox":  # gpubox's server is inside this process
            rendezvous.wait_for(servers, "server", strategy.join_timeout)
        init_worker(self, *arguments, **keywords)
        programs = _programs_of(self.context["loss"])
        for program in programs:
            pipeline = program._heter_pipeline_opt if mode == "heter" else None
            sgd_tables.unscale_pushes(pipeline["section_program"] if pipeline else program)
        if mode == "async" and not has_trainer():
            _pull_after_each_run(programs)

    replace(TheOnePSRuntime, "_init_worker", wait_and_init_worker)
    if mode == "geo":
        _start_geo_in_turns(strategy.is_main)
    if mode in ("async", "heter"):
        sgd_tables.install()
    _describe_initializers_for_servers(is_overwritten=mode != "gpubox")
    if not strategy.is_worker:
        _end_quietly_on_term()


def _programs_of(loss: Any) -> list[paddle.static.Program]:
    losses = loss if isinstance(loss, list) else [loss]
    return [variable.block.program for variable in losses]


def _end_quietly_on_term() -> None:
    """Take away Paddle's C++ handler, which Python does not know of. One that the script has set stays."""
    if threading.current_thread() is threading.main_thread() and not callable(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _describe_initializers_for_servers(is_overwritten: bool) -> None:
    """Give the servers only initializers that they can read.

    ``is_overwritten`` says that trainer 0 pushes the first dense weights, over whatever the servers have drawn.
    """
    parse = original(CommonAccessor, "parse_by_optimizer")

    @functools.wraps(parse)
    def parse_for_servers(accessor: CommonAccessor, table: Any, context: object) -> None:
        if table.is_sparse():  # fleet takes a sparse table's initial range from the last field, which must stay std
            parse(accessor, table, context)
            return
        accessor.opt_init_map["truncated_gaussian_random"] = ["seed", "mean", "std", "a", "b"]
        parse(accessor, table, context)
        if is_overwritten:  # fleet has no description of others, such as Assign and Orthogonal
            accessor.initializers = [initializer or "fill_constant&0" for initializer in accessor.initializers]

    replace(CommonAccessor, "parse_by_optimizer", parse_for_servers)


def _pull_after_each_run(programs: Sequence[paddle.static.Program]) -> None:
    run = paddle.static.Executor.run
    client = runtime.Client()

    @functools.wraps(run)
    def run_and_pull(self: paddle.static.Executor, program: Any = None, *arguments: Any, **keywords: Any) -> object:
        results = run(self, program, *arguments, **keywords)
        ran = paddle.static.default_main_program() if program is None else getattr(program, "_program", program)
        if any(ran is trained for trained in programs):
            client.pull_dense()
        return results

    replace(paddle.static.Executor, "run", run_and_pull)


def _start_geo_in_turns(is_first: bool) -> None:
    describe = original(BarrierTable, "_set")
    exchange = original(Communicator, "init_params")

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
