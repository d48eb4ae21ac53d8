"""The private parts of fleet's parameter-server runtime that every mode needs. Written for Paddle 3.0.

fleet has no public way to flush gradients, to refresh dense weights or to end the servers. Only builds that pass
the probe for servers ever make a ``Client``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

import numpy as np
import paddle
from paddle.base import core
from paddle.base.framework import Operator
from paddle.distributed import fleet
from paddle.static import Executor, Program, Variable

from distcore_paddle.parameter_server.model import Model
from distcore_paddle.workarounds import replace

PUSHES = ("send", "send_barrier", "distributed_push_sparse")


def static_programs() -> contextlib.AbstractContextManager[Any]:
    """What FLAGS_enable_pir_api=0 and enable_static() do, where Paddle was imported without the flag."""
    guard: contextlib.AbstractContextManager[Any] = paddle.pir_utils.OldIrGuard()
    return guard


def has_model() -> bool:
    """Whether a fleet optimizer has split a program in this process, whether distcore's or the script's own."""
    return fleet.fleet._runtime_handle is not None


def with_operators(program: Program, is_kept: Callable[[int, Operator], bool]) -> Program:
    """A copy of the program with some of its operators."""
    copy: Program = program.clone()
    block = copy.global_block()
    for index in reversed(range(len(block.ops))):
        if not is_kept(index, block.ops[index]):
            block._remove_op(index)
    return copy


def forward_only(program: Program) -> Program:
    forward: Program = with_operators(program, lambda _, op: op.type not in PUSHES).clone(for_test=True)
    replace(forward, "_heter_pipeline_opt", None)
    for op in forward.global_block().ops:
        op._set_attr("op_device", "")
    return forward


@contextlib.contextmanager
def fresh_statistics(program: Program, parameter_names: Collection[str], place: object) -> Iterator[None]:
    """Run with the totals of metrics such as AUC at zero, and then put back the totals that training has gathered."""
    block = program.global_block()
    scope = paddle.static.global_scope()
    totals = []
    for name in {name for op in block.ops for name in op.output_arg_names}.difference(parameter_names):
        variable = scope.find_var(name)
        if variable is not None and block.has_var(name) and block.var(name).persistable:
            tensor = variable.get_tensor()
            if tensor._is_initialized():
                totals.append((tensor, np.array(tensor)))
    for tensor, values in totals:
        tensor.set(np.zeros_like(values), place)
    try:
        yield
    finally:
        for tensor, values in totals:
            tensor.set(values, place)


def keep_tables_local(model: Model) -> None:
    """Make each sparse_embedding an ordinary one of its stated size, since no server will hold it."""
    for op in model.lookups:
        op._set_attr("is_distributed", False)
        op._set_attr("remote_prefetch", False)
    for name in model.tables:
        for program in (model.program, model.startup):
            make_dense(program.global_block().var(name))


def make_dense(variable: Variable) -> None:
    # each variable type stores these in a different field
    shape = variable.shape
    dtype = variable.dtype
    variable.desc.set_type(core.VarDesc.VarType.DENSE_TENSOR)
    variable.desc.set_shape(shape)
    variable.desc.set_dtype(dtype)


def forget_programs(executor: Executor) -> None:
    """Clear the executor's cache.

    Training on a Dataset frees the scopes that the executor's cached programs point to.
    """
    executor._executor_cache.clear()


class Client:
    """A trainer's connection to the servers, once ``fleet.init_worker()`` has made it."""

    def __init__(self) -> None:
        from paddle.distributed.ps.utils.public import get_the_one_recv_context

        self.runtime = cast(Any, fleet.fleet._runtime_handle)
        self.dense = get_the_one_recv_context(self.runtime.context, split_dense_table=self.runtime.is_heter_ps_mode)

    def flush(self) -> None:
        """Wait until the servers have every gradient that was pushed."""
        self.runtime._worker.client_flush()

    def pull_dense(self) -> None:
        self.runtime._pull_all_dense(self.runtime.scopes, self.runtime._send_ctx, self.dense)

    def files_by_table(self) -> dict[int, int | None]:
        """The tables that servers save, each sparse one with its number of shards."""
        tables = self.runtime.ps_desc_builder.ps_desc.server_param.downpour_server_param.downpour_table_param
        return {
            table.table_id: table.shard_num if table.table_class == "MemorySparseTable" else None
            for table in tables
            if table.table_class not in ("BarrierTable", "MemorySparseGeoTable")
        }

    def stop(self, stops_servers: bool) -> None:
        """Disconnect, and end the servers if asked to.

        ``fleet.stop_worker()`` leaves the servers running, and Paddle's launcher waiting for them.
        """
        if self.runtime._communicator is not None:
            self.runtime._communicator.stop()
        self.flush()
        fleet.barrier_worker()
        if stops_servers:
            self.runtime._worker.stop_server()
        self.runtime._worker.stop_worker()
