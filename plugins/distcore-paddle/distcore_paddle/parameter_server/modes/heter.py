"""The heter mode on Paddle 3.0: trainers look up the embeddings, and heter workers run the dense layers.

The wheel has the trainer for it, but the Python passes that split the program crash, throw their result away and
lose the push of sparse gradients. Nothing refreshes a heter worker's weights, flushes its gradients or ends it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn
from unittest import mock

import paddle
from numpy.typing import NDArray
from paddle.distributed import fleet
from paddle.distributed.fleet.dataset import DatasetBase
from paddle.static import Program, Variable

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.environment import HETER_WORKERS, endpoints
from distcore_paddle.parameter_server import datasets, flushing, runtime, saved
from distcore_paddle.parameter_server.datasets import Batch
from distcore_paddle.parameter_server.modes.base import AsyncMode
from distcore_paddle.workarounds import require

_REFRESH_SECONDS = 0.01
_REPORTED_BATCHES = 10
#: A heter worker opens its port just before it can take work, and does not signal when it is ready.
_SETTLE_SECONDS = 0.5


@contextlib.contextmanager
def _repaired_passes() -> Iterator[dict[str, Any]]:
    """Yield the programs that the passes make: the ``whole`` one, and this role's ``section`` of it."""
    from paddle.distributed.passes import ps_trainer_pass as passes

    programs: dict[str, Any] = {}
    for_trainer = passes.SplitTrainerOpsPass
    for_worker = passes.SplitHeterWorkerOpsPass
    make_trainer = for_trainer._create_trainer_program
    make_worker = for_worker._create_heter_program
    find_lookups = passes.DistributedOpsPass._get_pull_sparse_ops
    add_pushes = passes.DistributedOpsPass._push_sparse_fuse
    pair_stages = passes.union_forward_gradient_op

    def keep_trainer(self: Any, section: Any, whole: Any, *rest: Any) -> None:
        programs.update(section=section, whole=whole.clone())
        make_trainer(self, section, whole, *rest)

    def keep_worker(self: Any, whole: Any, attributes: Any, section: Any, *rest: Any) -> None:
        programs.update(section=section, whole=whole)
        make_worker(self, whole, attributes, section, *rest)

    def find_with_pushes(self: Any, program: Any, attributes: Any) -> Any:
        return find_lookups(self, program, {**attributes, "is_heter_ps_mode": False})

    def push_and_remove_sums(self: Any, program: Any, pushes: Any, *rest: Any) -> None:
        add_pushes(self, program, pushes, *rest)
        # The sum of a shared table's gradients is left behind, and the split would ask the next stage for its terms.
        block = program.global_block()
        gradients = [[f"{table}@GRAD"] for table in pushes]
        for index in reversed(range(len(block.ops))):
            if block.ops[index].type == "sum" and block.ops[index].output_arg_names in gradients:
                block._remove_op(index)

    def pair_by_role(stages: list[list[Any]]) -> Any:
        """Pair each stage's forward and backward operators.

        Paddle tells the last stage's passes apart by the operators' names, but scale and sum serve in both.
        """
        paired = pair_stages(stages)
        last = stages[len(stages) // 2]
        paired[-1] = {
            "forward": [op for op in last if not op._is_backward_op()],
            "backward": [op for op in last if op._is_backward_op()],
        }
        return paired

    with (
        mock.patch.object(passes, "union_forward_gradient_op", pair_by_role),
        mock.patch.object(passes.DistributedOpsPass, "_push_sparse_fuse", push_and_remove_sums),
        mock.patch.object(for_trainer, "_remove_var_pair_by_grad", return_value=None),
        mock.patch.object(for_trainer, "_create_trainer_program", keep_trainer),
        mock.patch.object(for_worker, "_create_heter_program", keep_worker),
        mock.patch.object(passes.DistributedOpsPass, "_get_pull_sparse_ops", find_with_pushes),
    ):
        yield programs


def _push_before_answering(section: Program) -> None:
    """Paddle ends a batch for its trainer first, and only then queues the batch's dense gradients."""
    for block in section.blocks:
        types = [op.type for op in block.ops]
        if "send" in types and "send_and_recv" in types:
            answer = max(index for index, kind in enumerate(types) if kind == "send_and_recv")
            block.desc.append_op().copy_from(block.ops[answer].desc)
            block._sync_with_cpp()
            block._remove_op(answer)


class HeterMode(AsyncMode):
    """A pipeline from the trainers, which look up the embeddings, to the heter workers."""

    _are_workers_ready = False

    def _minimize(self) -> Program:
        roles: Any = fleet.fleet._role_maker
        self._place_operators(roles._get_num_stage() if self.context.environment.role != "server" else None)
        with _repaired_passes() as programs:
            program = super()._minimize()
        if self.context.environment.role == "server":
            return program
        for op in (op for block in programs["section"].blocks for op in block.ops):
            if op.type == "distributed_push_sparse":  # copying an operator loses this attribute
                op._set_attr("slots", [0] * len(op.input("Ids")))
        if self.context.environment.role == "heter_worker":
            _push_before_answering(programs["section"])
        self._whole = programs["whole"]
        require(program, "_heter_pipeline_opt")
        program._heter_pipeline_opt = {
            "trainer": "HeterPipelineTrainer",
            "device_worker": "HeterSection",
            "trainers": roles._get_stage_trainers(),
            "trainer_id": roles._role_id(),
            "pipeline_stage": roles._get_stage_id() - 1,
            "num_pipeline_stages": roles._get_num_stage(),
            "section_program": programs["section"],
            "num_microbatches": 1,
            "heter_place": roles._heter_device(),
        }
        return program

    def _place_operators(self, stages: int | None) -> None:
        """Assign each operator to a stage.

        Without device_guard in the model, the trainers' stage ends at the last embedding.
        """
        block = self.model.program.global_block()
        ops = block.ops
        for lookup in self.model.lookups:  # the split fails where a stage's backward pass has only the sparse push
            result = block.var(lookup.output("Out")[0])
            rows = block.create_var(
                name=f"{result.name}.rows", shape=result.shape, dtype=result.dtype, lod_level=result.lod_level
            )
            lookup._rename_output(result.name, rows.name)
            attributes = {"scale": 1.0, "op_device": lookup.attr("op_device")}
            block._insert_op(
                ops.index(lookup) + 1, type="scale", inputs={"X": rows}, outputs={"Out": result}, attrs=attributes
            )
        if not any(op.attr("op_device") for op in ops):
            last = max((ops.index(lookup) + 1 for lookup in self.model.lookups), default=-1)
            for index, op in enumerate(ops):
                op._set_attr("op_device", "cpu" if index <= last else "gpu")
        devices = [op.attr("op_device") or "cpu" for op in ops]
        found = [device for index, device in enumerate(devices) if not index or device != devices[index - 1]]
        if stages is not None and (len(found) != stages or found[0] != "cpu"):
            message = f"the job has {stages} stages, the first on the CPU, but the model has {', '.join(found)}"
            hint = 'put the embeddings first, under device_guard("cpu"), and the rest under device_guard("gpu")'
            raise distcore.ConfigError.of("strategy", message, hint, code="unsupported-model")

    def start(self, resume_from: str | None) -> None:
        self._initialise(resume_from)
        self._connect()
        if self.context.environment.role == "worker":
            self._workers = flushing.HeterWorkers(endpoints(os.environ, HETER_WORKERS), self.context.join_timeout)
        if resume_from is not None:
            tables = {
                table: files for table, files in self.client.files_by_table().items() if table not in self.client.dense
            }
            saved.require_tables(resume_from, tables)
            for table in tables:
                fleet.load_one_table(table, resume_from, 0)

    def _flush(self) -> None:
        self._workers.flush()
        super()._flush()

    def save(self, folder: str) -> None:
        """Save the tables, and the dense weights in a file of trainer 0's.

        Each dense parameter has a table of its own here, and a server crashes on loading a table of one number.
        """
        saved.require_local(folder)
        self._flush()
        self.context.all_gather(None)
        super().save(folder)
        if self.context.environment.global_rank == 0:
            self._pull_dense()
            saved.write_arrays(folder, self._arrays())
        self.context.all_gather(None)

    def evaluate(self, batch: Batch, variable: Variable | str) -> NDArray[Any]:
        self._forward = self._forward or runtime.forward_only(self._whole)
        return super().evaluate(batch, variable)

    def train_on_batches(self, batches: Iterable[Batch]) -> None:
        """Train on the batches as Datasets.

        The loss is computed on the heter workers. This reports the loss of each Dataset's last few batches.
        """
        pending: list[Batch] = []

        def noted() -> Iterator[Batch]:
            for batch in batches:
                pending.append(batch)
                yield batch

        for dataset, count in datasets.as_datasets(noted(), self.model.inputs, paddle.distributed.QueueDataset):
            self.train_on_dataset(dataset)
            trained = [batch for batch in pending if datasets.size_of(batch)]
            pending[:] = trained[count:]
            trained = trained[:count]
            losses = [self.evaluate(batch, self.model.loss).mean() for batch in trained[-_REPORTED_BATCHES:]]
            self.context.progress.add(float(sum(losses)) / len(losses) * count, count)

    def train_on_dataset(self, dataset: DatasetBase) -> None:
        if not self._are_workers_ready:
            rendezvous.wait_for(endpoints(os.environ, HETER_WORKERS), "heter worker", self.context.join_timeout)
            time.sleep(_SETTLE_SECONDS)
            self._are_workers_ready = True
        self._pull_dense()
        self._train_uncounted(dataset)

    def stop(self) -> None:
        self._flush()
        self.context.all_gather(None)
        self.executor.close()  # which ends the thread that listens for gradients
        super().stop()

    def serve(self) -> NoReturn:
        """Run this heter worker.

        Paddle's loop never returns, so the process exits here, once server 0 has ended.
        """
        self.start(None)
        environment = self.context.environment
        own = endpoints(os.environ, HETER_WORKERS)[environment.role_rank or 0]
        trainers = flushing.accept_trainers(own, environment.world_size, self.context.join_timeout)
        answer = functools.partial(flushing.answer_trainers, trainers, self.client.flush)
        errors: list[BaseException] = []
        ended = threading.Event()

        def run(work: Callable[[], None]) -> None:
            try:
                work()
            except BaseException as error:
                errors.append(error)
            ended.set()

        for work in (self._work, self._keep_refreshing, answer, self._wait_for_server_exit):
            threading.Thread(target=run, args=(work,), daemon=True).start()
        ended.wait()
        if errors:
            sys.excepthook(type(errors[0]), errors[0], errors[0].__traceback__)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1 if errors else 0)

    def _work(self) -> None:
        self.executor.train_from_dataset(program=self.program)

    def _keep_refreshing(self) -> None:
        while True:
            self._pull_dense()
            time.sleep(_REFRESH_SECONDS)

    def _wait_for_server_exit(self) -> None:
        with rendezvous.connect(self.context.servers[0], "server 0", self.context.join_timeout) as connection:
            connection.settimeout(None)
            with contextlib.suppress(ConnectionError):
                connection.recv(1)
