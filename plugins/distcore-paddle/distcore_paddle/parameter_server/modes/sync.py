"""Exact synchronous training on Paddle 3.0's servers.

As shipped, the sync mode's ``send_barrier`` calls a Communicator that was never created, and the trainer segfaults. So
the trainer's program is run in pieces: compute; wait for the others; push; have the servers average and apply the
dense gradients at their barrier; pull. The Communicator is made for that barrier, and never started.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base.framework import Operator
from paddle.distributed import fleet
from paddle.static import Executor, Program

import distcore
from distcore_paddle.parameter_server.datasets import Batch, size_of
from distcore_paddle.parameter_server.modes.base import AsyncMode
from distcore_paddle.parameter_server.runtime import PUSHES, make_dense, with_operators
from distcore_paddle.parameter_server.tables import NO_BOUNDS

Array = NDArray[Any]
#: An embedding with unbounded ids takes its first values from this many rows, by id modulo that number.
_INITIAL_ROWS = 65_521


class _Table:
    """One embedding on the servers, and a program that pushes any rows' gradients to it."""

    def __init__(self, push: Operator, lookups: list[Operator]) -> None:
        self.name = lookups[0].input("W")[0]
        self.width = push.attr("size")
        self._padding = push.attr("padding_idx")
        self.gradients = list(zip(push.input("Ids"), push.output("Outputs"), strict=True))
        self.values = [pair for op in lookups for pair in zip(op.input("Ids"), op.output("Outputs"), strict=True)]
        self.program = paddle.static.Program()
        with paddle.static.program_guard(self.program, paddle.static.Program()):
            ids = paddle.static.data("distcore_ids", [-1, 1], "int64")
            rows = paddle.static.data("distcore_rows", [-1, self.width], "float32")
            inputs = {"Ids": [ids], "Outputs": [rows], "Shows": paddle.ones([1]), "Clicks": paddle.zeros([1])}
            attributes = {name: push.attr(name) for name in ("is_distributed", "padding_idx", "table_id", "size")}
            self.program.global_block().append_op(
                type=push.type, inputs=inputs, outputs={"Outputs": [rows]}, attrs={**attributes, "slots": [0]}
            )

    def rows(self, pairs: list[tuple[str, str]], fetched: dict[str, Array]) -> tuple[Array, Array]:
        """The ids of every slot, except padding, each with its row."""
        ids = np.concatenate([fetched[name].reshape(-1) for name, _ in pairs])
        rows = np.concatenate([fetched[name].reshape(-1, self.width) for _, name in pairs])
        return ids[ids != self._padding], rows[ids != self._padding]

    def push(self, executor: Executor, ids: Array, rows: Array) -> None:
        if len(ids):  # the operator multiplies by the number of ids
            feed = {"distcore_ids": ids.reshape(-1, 1), "distcore_rows": (rows / len(ids)).astype("float32")}
            executor.run(self.program, feed=feed)


class SyncMode(AsyncMode):
    """Trainers take each step together, and the servers apply the mean of their gradients."""

    def _minimize(self) -> Program:
        findings = list(self._refusals())
        if findings:
            raise distcore.ConfigError(findings)
        optimizer = self.context.optimizer
        tables = self.context.tables
        self._initial_values: dict[str, Array] = {}
        #: The tables that are given plain SGD. Paddle would give them Adam, and first values that no seed fixes.
        self._sgd_tables = [
            name
            for name in self.model.tables
            if type(optimizer) is paddle.optimizer.SGD
            and not any("_sgd_param" in key or "embedx_threshold" in key for key in tables.get(name, ()))
        ]
        if self._sgd_tables:
            self._rate = optimizer.get_lr()
            self._configure_tables({name: tables.get(name, {}) | _plain_sgd(self._rate) for name in self._sgd_tables})
            if self.context.environment.role == "worker":
                self._initial_values = self._draw_initial_values()
        return super()._minimize()

    def _refusals(self) -> Iterator[distcore.Finding]:
        ops = self.model.program.global_block().ops
        problems = {
            "a learning-rate schedule": isinstance(
                self.context.optimizer._learning_rate, paddle.optimizer.lr.LRScheduler
            ),
            "ShowClickEntry": any(op.has_attr("entry") and "show_click" in op.attr("entry") for op in ops),
            "continuous_value_model": any(op.type == "cvm" for op in ops),
        }
        for what, is_present in problems.items():
            if is_present:
                message = f"sync cannot train with {what}"
                yield distcore.Finding.error("unsupported-model", "strategy", message, "use async")

    def _draw_initial_values(self) -> dict[str, Array]:
        """The values that the model's own initializers produce in one process of plain Paddle."""
        startup = self.model.startup.clone()
        scope = paddle.static.Scope()
        for op in startup.global_block().ops:
            name = op.output_arg_names[0]
            if self.model.tables.get(name):
                make_dense(startup.global_block().var(name))
                if op.type != "assign_value":
                    op._set_attr("shape", [min(op.attr("shape")[0], _INITIAL_ROWS), *op.attr("shape")[1:]])
        paddle.static.Executor("cpu").run(startup, scope=scope)
        names = [parameter.name for parameter in self.model.program.all_parameters()]
        return {name: np.array(scope.find_var(name).get_tensor()) for name in names}

    def start(self, resume_from: str | None) -> None:
        self._initialise(None)
        for name, tensor in self._local_tensors().items():
            if name in self._initial_values:
                tensor.set(self._initial_values[name], self.executor.place)
        self._connect()
        self._make_communicator()
        self._split_program()
        if resume_from is not None:
            self._load_tables(resume_from)
        elif self.context.environment.global_rank == 0:
            bounded = [table for table in self._tables if table.name in self._sgd_tables and table not in self._growing]
            self._create_rows({table: np.arange(len(self._initial_values[table.name])) for table in bounded})
        self.context.all_gather(None)

    def _make_communicator(self) -> None:
        from paddle.distributed.communicator import Communicator

        runtime = self.client.runtime
        environment = self.context.environment
        trainer = runtime.context["trainer"]
        builder = runtime.ps_desc_builder
        arguments = {
            "need_global_step": "0",
            "trainer_id": environment.global_rank,
            "trainers": environment.world_size,
            "barrier_table_id": builder.barrier_table_id,
            "pserver_endpoints": fleet.server_endpoints(),
        }
        self._communicator = Communicator(trainer.mode, arguments, trainer.get_communicator_flags())
        description = str(builder.ps_desc)
        self._communicator.init_with_ctx(runtime._send_ctx, self.client.dense, description, runtime.string_hosts)

    def _split_program(self) -> None:
        block = self.program.global_block()
        lookups = {index: op for index, op in enumerate(block.ops) if op.type == "distributed_lookup_table"}
        self._tables = [
            _Table(push, [op for op in lookups.values() if op.attr("table_id") == push.attr("table_id")])
            for push in block.ops
            if push.type == "distributed_push_sparse"
        ]
        self._growing = [
            table for table in self._tables if table.name in self._sgd_tables and self.model.tables[table.name]
        ]
        self._dense = {name: block.var(name).shape for op in block.ops if op.type == "send" for name in op.input("X")}
        self._look_up = with_operators(self.program, lambda index, _: index <= max(lookups, default=-1))
        self._compute = with_operators(self.program, lambda _, op: op.type not in PUSHES)
        self._send = with_operators(self.program, lambda _, op: op.type == "send")

    def _create_rows(self, new: dict[_Table, Array]) -> None:
        """Create rows with their initial values.

        A row's first push only creates it. With plain SGD, a second one can then set it to any value.
        """
        if not new or self._rate == 0:
            return
        for factor in (0.0, -1 / self._rate):
            for table, ids in new.items():
                values = self._initial_values[table.name]
                table.push(self.executor, ids, factor * values[ids % len(values)].astype("float64"))
            self.client.flush()

    def train_on_dataset(self, dataset: object) -> None:
        raise TypeError("Paddle's Dataset trainer crashes in the sync mode; pass an iterable of batches, or use async")

    def train_on_batches(self, batches: Iterable[Batch]) -> None:
        self._warn_of_dumps()
        # A trainer that has run out of batches goes on taking part, with none.
        for batch in itertools.chain(filter(size_of, batches), itertools.repeat({})):
            size = size_of(batch) if batch else 0
            sizes, unseen = zip(*self.context.all_gather((size, self._unseen_ids(batch))), strict=True)
            if not any(sizes):
                return
            new = {table: np.unique(np.concatenate([ids[table.name] for ids in unseen])) for table in self._growing}
            if any(map(len, new.values())):
                if self.context.environment.global_rank == 0:
                    self._create_rows(new)
                self.context.all_gather(None)
            self._step(batch, size, sum(sizes))

    def _fetch(self, program: Program, batch: Batch, names: Iterable[str]) -> dict[str, Array]:
        wanted = list(dict.fromkeys(names))
        values = self.executor.run(program, feed=dict(batch), fetch_list=wanted, return_numpy=False)
        return {name: np.array(value) for name, value in zip(wanted, values, strict=True)}

    def _unseen_ids(self, batch: Batch) -> dict[str, Array]:
        """The batch's ids that have no row yet, by table.

        The servers answer with zeros for a row that is new.
        """
        if not (batch and self._growing):
            return {table.name: np.empty(0, "int64") for table in self._growing}
        fetched = self._fetch(self._look_up, batch, (name for t in self._growing for pair in t.values for name in pair))
        found = {table.name: table.rows(table.values, fetched) for table in self._growing}
        return {name: ids[~rows.any(axis=1)] for name, (ids, rows) in found.items()}

    def _step(self, batch: Batch, size: int, total: int) -> None:
        rank = self.context.environment.global_rank
        trainers = self.context.environment.world_size
        if batch:
            names = [self.model.loss.name, *self._dense]
            names += [name for table in self._tables for pair in table.gradients for name in pair]
            fetched = self._fetch(self._compute, batch, names)
            sparse = [table.rows(table.gradients, fetched) for table in self._tables]
        else:
            fetched = {name: np.zeros(shape, "float32") for name, shape in self._dense.items()}
            sparse = []
        # The exchange is also the barrier that keeps a quick trainer's push from a slow trainer's pull.
        everyone = self.context.all_gather([(ids, rows * (size / total)) for ids, rows in sparse])
        for table, shares in zip(self._tables, zip(*filter(None, everyone), strict=True), strict=True):
            ids, rows = (np.concatenate(part) for part in zip(*shares, strict=True))
            is_own = ids % trainers == rank  # one push for each row, or Adam would step once for each trainer
            scale = 1 if table.name in self._sgd_tables else total  # Paddle's other rules take sums over the batch
            table.push(self.executor, ids[is_own], rows[is_own] * scale)
        if self._dense:
            self.executor.run(
                self._send, feed={name: fetched[name] * (size * trainers / total) for name in self._dense}
            )
        self.client.flush()
        self.client.runtime._worker.barrier(0)
        self.client.pull_dense()
        if batch:
            self.context.progress.add(float(np.mean(fetched[self.model.loss.name])))
        else:
            self.context.progress.add(0.0, steps=0)


def _plain_sgd(rate: float) -> dict[str, Any]:
    rule = {
        "name": "SparseNaiveSGDRule",
        "naive.learning_rate": rate,
        "naive.initial_range": 0.0,
        "naive.weight_bounds": NO_BOUNDS,
    }
    return {f"accessor.{part}_sgd_param.{key}": value for part in ("embed", "embedx") for key, value in rule.items()}
