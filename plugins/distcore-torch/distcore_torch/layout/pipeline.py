"""One stage of a pipeline, run by torch's schedules."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from distcore import Backend, MicroBatch
from distcore_torch.guards.buffers import preserved_buffers
from distcore_torch.guards.fillers import zero_loss
from distcore_torch.guards.recomputing import without_reentry
from distcore_torch.huggingface.stages import ModelStage

if TYPE_CHECKING:
    from distcore_torch.layout.placement import Placement

#: A schedule holds buffers for activations. Four are enough for training, evaluation, and a short batch of each.
_KEPT_SCHEDULES = 4
Schedule = Schedule1F1B | ScheduleGPipe
#: A micro-batch and, on a stage that needs them, the arguments with which the loss function calls the model.
_Work = tuple[MicroBatch, tuple[Any, ...]]
#: The checksums of a micro-batch's input shapes, on each of the data ranks that run a schedule together.
_Shapes = tuple[float, ...]


class Pipeline:
    """A schedule sends tensors of fixed shapes, so there is one for each shape of input.

    The schedule gets placeholders. The first stage looks the real inputs up, and the last returns the loss, so
    that neither the model's arguments nor its result need be plain tensors.
    """

    def __init__(self, backend: Backend[Any, Any, torch.Tensor], placement: Placement) -> None:
        self._backend = backend
        self._placement = placement
        self._strategy = placement.strategy
        self._stage = placement.root
        self._group = placement.mesh.get_group("pipeline")
        self._is_first = placement.stage == 0
        self._is_last = placement.stage == self._group.size() - 1
        self._schedules: dict[tuple[bool, int, _Shapes], Schedule] = {}
        self._queue: list[_Work] = []
        self._is_probing = False
        self._after_probe = ExitStack()
        self._layers = self._stage.forward
        self._stage.forward = self._forward

    def forget_schedules(self) -> None:
        """A schedule also fixes which activations get a gradient, which depends on what is frozen."""
        self._schedules = {}

    def run(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> None:
        """Run the schedule for every ``micro_batch_num`` of the micro-batches, after one exchange for them all."""
        with self._backend.autocast():
            work = [(micro, self._inputs_for(micro)) for micro in micro_batches if not micro.is_filler]
        table = self._exchange_shapes(work)
        count = self._strategy.plan.parallel.micro_batch_num
        for start in range(0, len(micro_batches), count):
            group = slice(start, start + count)
            self._run_group(work[group], [row[group] for row in table], micro_batches[-1].filler(), is_training)

    def _run_group(self, work: list[_Work], table: list[list[float]], filler: MicroBatch, is_training: bool) -> None:
        """Micro-batches of different shapes go through one at a time."""
        if not self._placement.passes_join_data_ranks:
            table = [table[self._strategy.data_rank or 0]]
        elif any(table):  # each pass is a collective of the data ranks
            self._add_fillers(work, table, filler)
        # A new schedule runs one more pass, so data ranks that share their collectives must all make one together.
        shapes = list(zip(*table, strict=True))
        if len(set(shapes)) == 1:
            self._run_schedule(work, shapes[0], is_training)
        else:
            for one, shape in zip(work, shapes, strict=True):
                self._run_schedule([one], shape, is_training)

    def _inputs_for(self, micro: MicroBatch) -> tuple[object, ...]:
        backend = self._backend
        if isinstance(self._stage, ModelStage):
            return self._stage.call_in(partial(backend.losses.of, backend.model, micro))
        return backend.losses.inputs_for(backend.model, micro) if self._is_first else ()

    def _exchange_shapes(self, work: Sequence[_Work]) -> list[list[float]]:
        """For each data rank, a checksum of the input shapes of each of its real micro-batches."""
        plan = self._strategy.plan
        count = plan.micro_batches_per_step
        numbers = [0.0] * count * plan.layout.size("data")
        if self._is_first and self._placement.mesh.get_local_rank("model") == 0:
            for index, (_, inputs) in enumerate(work, count * (self._strategy.data_rank or 0)):
                shapes = [(tensor.shape, tensor.dtype) for tensor in self._backend.tensors_in(inputs)]
                numbers[index] = 1 + zlib.crc32(repr(shapes).encode())
        sums = self._backend.sum_over_ranks(numbers)
        return [list(filter(None, sums[start : start + count])) for start in range(0, len(sums), count)]

    def _add_fillers(self, work: list[_Work], table: list[list[float]], filler: MicroBatch) -> None:
        """Pad ``work`` and ``table``. A data rank repeats its first inputs, or another rank's if it has none."""
        backend = self._backend
        count = max(map(len, table))
        lender = next(rank for rank, row in enumerate(table) if row)
        inputs = work[0][1] if work else ()
        if not all(table):
            layout = self._strategy.plan.layout
            source = next(
                line[0] for line in layout.groups("pipeline") if layout.coordinates(line[0])["data"] == lender
            )
            is_source = self._strategy.environment.global_rank == source
            lent = self._strategy.broadcast(backend.map_tensors(backend.to_host, inputs) if is_source else (), source)
            if not work and (self._is_first or isinstance(self._stage, ModelStage)):
                inputs = backend.map_tensors(backend.to_device, lent)
        work += [(filler, inputs)] * (count - len(work))
        for row in table:
            row += [(row or table[lender])[0]] * (count - len(row))

    def _run_schedule(self, work: list[_Work], shape: _Shapes, is_training: bool) -> None:
        key = (is_training, len(work), shape)
        earlier_gradients = []
        schedule = self._schedules.pop(key, None)
        if schedule is None:
            schedule = self._make_schedule(len(work))
            self._is_probing = True
            for parameter in self._stage.parameters():  # the probe clears sharded gradients
                if parameter.grad is not None:
                    earlier_gradients.append((parameter, parameter.grad))
                parameter.grad = None
        self._schedules = dict([*self._schedules.items(), (key, schedule)][-_KEPT_SCHEDULES:])
        self._queue = list(work)
        placeholder = torch.zeros(len(work), device=self._strategy.device)
        run = schedule.step if is_training else schedule.eval
        inputs = [placeholder] if self._is_first else []
        run(*inputs, target=placeholder if self._is_last else None, return_outputs=False)
        for parameter, gradient in earlier_gradients:
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def _make_schedule(self, count: int) -> Schedule:
        stages = self._group.size()
        stage = PipelineStage(self._stage, self._placement.stage, stages, self._strategy.device, group=self._group)
        is_1f1b = self._placement.options.schedule == "1f1b" and count >= stages
        return (Schedule1F1B if is_1f1b else ScheduleGPipe)(stage, count, lambda loss, _: loss, scale_grads=False)

    def _forward(self, *received: torch.Tensor) -> object:
        backend = self._backend
        self._after_probe.close()
        recomputation = without_reentry() if self._is_probing else nullcontext()  # torch's probe calls grad()
        if self._is_probing:
            # A new schedule first learns its shapes from a pass over uninitialised memory, which must change nothing.
            self._is_probing = False
            (micro, inputs) = self._queue[0]
            self._after_probe.enter_context(preserved_buffers(self._stage.modules()))
            micro = micro.filler()
            received = tuple(tensor.clone().zero_() for tensor in received)
        else:
            micro, inputs = self._queue.pop(0)
        with recomputation, backend.autocast(), preserved_buffers(self._stage.modules() if micro.is_filler else ()):
            received = () if self._is_first else received
            own_numbers = backend.seeds.in_stage(micro.number, self._placement.stage)
            if not isinstance(self._stage, ModelStage):
                with own_numbers:
                    output = self._layers(*(received or inputs))
            elif self._is_last and not micro.is_filler:
                with _around_call(backend.model, own_numbers):
                    return self._layers(partial(backend.losses.of, backend.model, micro), *received).float()
            else:
                with own_numbers:
                    output = self._layers(partial(backend.model, *inputs[0], **inputs[1]), *received)
            if not self._is_last:
                return output
            if micro.is_filler:
                return zero_loss(backend.tensors_in(output), self._strategy.device)
            return backend.losses.of_output(backend.model, output, micro).float()


@contextmanager
def _around_call(model: torch.nn.Module, context: AbstractContextManager[None]) -> Iterator[None]:
    """Be in ``context`` only while the block's code is calling the model."""
    with (
        ExitStack() as entered,
        model.register_forward_pre_hook(lambda *_: entered.enter_context(context)),
        model.register_forward_hook(lambda *_: entered.close()),
    ):
        yield
