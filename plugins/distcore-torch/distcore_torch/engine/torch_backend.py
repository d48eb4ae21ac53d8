"""The Backend on torch's own DDP, FSDP2, DTensor and pipeline schedules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch

import distcore
from distcore import MicroBatch
from distcore_torch.checkpoint import collecting, optimizers
from distcore_torch.checkpoint.state import TrainingState
from distcore_torch.checkpoint.writing import BackgroundRanks
from distcore_torch.dtensors import local
from distcore_torch.engine import generation
from distcore_torch.engine.base import Backend
from distcore_torch.engine.update import PendingNorm, Updater
from distcore_torch.engine.values import rate_of, shard_of
from distcore_torch.guards import gradients, roots
from distcore_torch.guards.ddp import Replicated
from distcore_torch.guards.fillers import zero_loss
from distcore_torch.guards.recomputing import refuse_second_gradient
from distcore_torch.guards.unsplit import UnsplitParameters
from distcore_torch.guards.usage import GradientLog
from distcore_torch.layout.parts import ModelSource
from distcore_torch.layout.placement import Placement

if TYPE_CHECKING:
    from distcore_torch.guards.fsdp import FullySharded
    from distcore_torch.layout.pipeline import Pipeline


class TorchBackend(Backend):
    """Every layout of the ``torch`` backend."""

    steps_several_optimizers = True
    checks_itself = True
    checkpoint_format = "torch"
    _ddp: Replicated | None = None
    _fsdp: FullySharded | None = None
    _pipeline: Pipeline | None = None
    _unsplit: UnsplitParameters | None = None
    _pending_norm: PendingNorm | None = None

    def lay_out(self, model: ModelSource) -> None:
        plan = self.strategy.plan
        placement = self._placement = Placement(self.strategy, model, self.parts, self.has_values)
        self.model = placement.model
        self._generates = plan.parallel.pipeline_stage == 1 and callable(getattr(self.model, "generate", None))
        self._log = GradientLog()
        self._updater = Updater(placement, self._reshard, self.has_values)
        self.losses.scale = distcore.LossScale(is_dynamic=plan.precision == "fp16")
        #: The parameters to which any rank has given a gradient in this step.
        self._used: set[int] = set()
        self.create_optimizer(self.model)
        self._updater.follow(self.optimizers)
        self._trainable = [parameter.requires_grad for parameter in placement.parameters]
        self._averaged_by_ddp: set[int] = set()
        if placement.is_fsdp:
            from distcore_torch.guards.fsdp import FullySharded

            self._fsdp = FullySharded(
                self.model,
                self.strategy,
                self._log,
                stage=placement.root,
                autocast=self.autocast if placement.casts_parameters else None,
                tensors_in=self.tensors_in,
            )
            is_hybrid = plan.layout.size("replicate") > 1
            self._fsdp.compare_once_a_step(placement.mesh.get_group("replicate") if is_hybrid else None)
            if self._generates:
                generation.surround_generate(self.model, self._generating)
        self.communicates_in_forward = placement.passes_join_data_ranks
        if plan.parallel.model_parallel > 1:
            self._unsplit = UnsplitParameters(self.model, self.strategy, placement.mesh["model"], placement.root)
        if plan.parallel.pipeline_stage > 1:
            from distcore_torch.layout.pipeline import Pipeline

            self._pipeline = Pipeline(self, placement)
        if not placement.is_split and plan.world_size > 1 and any(self._trainable):
            self._ddp = Replicated(self.model, self._log)
            if self.has_values and self.strategy.computes_on_gloo:
                self._ddp.leave_few_gradients()

    @property
    def ranks_per_loss(self) -> int:
        return super().ranks_per_loss * self.strategy.plan.parallel.context_parallel

    @property
    def needs_fillers(self) -> bool:
        return self._pipeline is not None or self.forward_needs_all_ranks

    def loss_of_empty_share(self) -> torch.Tensor:
        return zero_loss([], self.strategy.device)

    def run_micro_batches(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> None:
        with self._fsdp.running() if self._fsdp else nullcontext():
            if self._pipeline is not None:
                self._pipeline.run(micro_batches, is_training)
            elif is_training:
                self._train(self.arrange_fillers(micro_batches))
            else:
                super().run_micro_batches(micro_batches, is_training)

    def call_function(self, function: Callable[..., object], model: object, micro: MicroBatch) -> object:
        if not self._fsdp:
            return super().call_function(function, model, micro)
        if self._generates and (self.losses.are_predictions or self._fillers.are_present):
            roots.gather(self.model)  # a rank that has no data does not call generate()
        with self._fsdp.checking_calls():
            return super().call_function(function, model, micro)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """Under FSDP2, the context for the model's ``generate``, which may never call the model itself."""
        assert self._fsdp is not None
        if self._fsdp.is_running:
            roots.gather(self.model)
            yield
            return
        with self._fsdp.running(), self.autocast() if self._placement.casts_parameters else nullcontext():
            roots.gather(self.model)
            yield
        self._fsdp.reshard()

    def begin_step(self) -> None:
        self._clear_gradients()
        self._log.take()
        if self._ddp:
            self._ddp.left.clear()
        trainable = [parameter.requires_grad for parameter in self._placement.parameters]
        if trainable != self._trainable:
            self._trainable = trainable
            if self._fsdp:
                self._follow_optimizer()
                self._fsdp.refresh_gradient_types()
            if self._pipeline:
                self._pipeline.forget_schedules()

    def _clear_gradients(self) -> None:
        for parameter in self._placement.parameters:
            parameter.grad = None

    def _train(self, micro_batches: Sequence[MicroBatch]) -> None:
        if self._fsdp:
            self._fsdp.begin_step(len(micro_batches))
        with self._fsdp.checking_step() if self._fsdp else nullcontext():
            for number, micro in enumerate(micro_batches, 1):
                self._train_on(micro, is_last=number == len(micro_batches))

    def _train_on(self, micro: MicroBatch, is_last: bool) -> None:
        if self._fsdp:
            self._fsdp.before_micro_batch(is_last)
        forward = partial(self.losses.of, self.model, micro)
        with self._ddp.averaging(is_last) if self._ddp else nullcontext():
            with self.autocast():
                loss = self._ddp.forward(forward) if self._ddp else forward()
            if is_last:  # the copy is queued before the backward pass, so the wait for it ends with the forward pass
                self.losses.start_reading()
            reached = self._run_backward(loss)
        if is_last and self._ddp:
            self._ddp.finish_averaging(reached)
            self._averaged_by_ddp = self._ddp.averaged

    def add_gradients(self, loss: torch.Tensor) -> None:
        self._run_backward(loss)

    def _run_backward(self, loss: torch.Tensor) -> set[int]:
        try:
            loss.backward()
        except RuntimeError as error:
            if self._ddp:
                refuse_second_gradient(error, [self._placement.names[index] for index in sorted(self._ddp.averaged)])
            raise
        reached = self._log.end_pass()
        if self._fsdp:
            self._fsdp.after_backward(reached)
        return reached

    def sum_step(self, values: Sequence[float]) -> Sequence[float]:
        """Also find the parameters that any rank has used. The device runs the backward pass meanwhile."""
        placement = self._placement
        if self._fsdp and self._pipeline:
            self._fsdp.after_backward(self._log.end_pass())
        used = self._log.take()
        if not self._ddp:
            used.update(index for index in placement.unsharded if placement.parameters[index].grad is not None)
        self._used = used
        if self.strategy.plan.world_size == 1:
            return values
        add_up: Callable[[Sequence[float]], Sequence[float]] = self.sum_over_ranks
        if self._fsdp:
            add_up = partial(self._fsdp.sum_step, reached=used)
        elif self._ddp and self._ddp.left:
            add_up = partial(self._ddp.sum_with_gradients, self.strategy.exchange())
        flags = [index in used for index in range(len(placement.names))]
        sums, counts = distcore.sum_groups(add_up, values, flags)
        self._used = {index for index, count in enumerate(counts) if count}
        return sums

    @torch.no_grad()
    def apply_gradients(self, scale: float) -> SupportsFloat:
        self._follow_script()
        self._reduce(self._used)
        norm = self._updater.apply(scale, self.schedulers)
        self._pending_norm = norm if isinstance(norm, PendingNorm) else None
        if self.note_gradient:
            self._note_gradients(self.note_gradient)
        self._clear_gradients()
        return norm

    def _note_gradients(self, note: Callable[[str, torch.Tensor, torch.Tensor, float | None], None]) -> None:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        rates = {parameter: rate_of(group) for group in groups for parameter in group["params"]}
        for parameter, name in self._placement.name_of.items():
            # Under ZeRO-1, only its owner has it in an optimizer.
            if parameter.grad is not None and (parameter in rates or not self._updater.updates(parameter)):
                note(name, parameter, parameter.grad, rates.get(parameter))

    def weight_parts(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        placement = self._placement
        for index in placement.held:
            name = placement.names[index]
            parameter = placement.parameters[index]
            if parameter.requires_grad and local(parameter).numel():
                stages = f"tied {name}" if placement.stage_counts[index] > 1 else f"stage {placement.stage}"
                yield name, f"{stages} {shard_of(parameter)}", parameter

    def _follow_script(self) -> None:
        """Since the last step, the script may have called the model, thawed a parameter or added a group."""
        self._reshard()
        self._follow_optimizer()

    def _reshard(self) -> None:
        if self._fsdp:
            self._fsdp.reshard()

    def _follow_optimizer(self) -> None:
        self._updater.follow(self.optimizers)
        self._updater.widen_thawed()

    def _reduce(self, used: set[int]) -> None:
        """Reduce the gradients that torch has not reduced. A parameter that no rank has used gets no gradient."""
        placement = self._placement
        device = self.strategy.device
        parameters = placement.parameters
        for index in placement.held:
            if index not in used:
                parameters[index].grad = None
        if self._unsplit:
            gradients.finish_pending_sums(parameters)
        if placement.experts:
            experts = [parameters[index] for index in sorted(used & placement.of_experts)]
            placement.experts.finish_averaging(experts, placement.is_fsdp, device)
        left = (used & placement.unsharded) - self._averaged_by_ddp - placement.of_experts
        self._averaged_by_ddp = set()
        if left:
            group = placement.mesh.get_group("data")
            gradients.all_reduce([parameters[index] for index in sorted(left)], group, device, group.size())
        if self._unsplit:
            self._unsplit.complete_gradients(used)
        for stages, tied in placement.ties:
            gradients.all_reduce([parameters[index] for index in tied if index in used], stages, device)

    def step_scheduler(self) -> None:
        if self._pending_norm is None:
            super().step_scheduler()
        else:
            self._pending_norm.step_schedulers(self.stepped_schedulers(), super().step_scheduler)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._follow_script()
        self._placement.state()  # for its effect: every rank gets the buffers that would be exported
        try:
            with super().evaluating():
                yield
            if self._fsdp:
                self._fsdp.require_same_path(self.sum_over_ranks(self._fsdp.checksums()))
        finally:
            if self._fsdp:
                self._fsdp.reshard()

    def save_state(self, save: distcore.NewSave) -> None:
        self._follow_script()
        _, weights = self._placement.stored_state()
        states = [optimizers.capture(optimizer, self._placement.name_of) for optimizer in self.optimizers]
        self.checkpointer.write(save, TrainingState(weights, states, self.losses.scale.state()))

    def background_ranks(self) -> BackgroundRanks:
        return self.checkpointer.background_ranks

    def load_state(self, save: distcore.OpenSave) -> None:
        self._follow_script()
        whole, own = self._placement.stored_state()
        self.checkpointer.restore(save, whole, own, self._placement.name_of)

    def weights_for_export(self) -> Mapping[str, Any]:
        self._follow_script()
        _, own = self._placement.state()
        return own

    def full_state(self) -> dict[str, Any]:
        return collecting.full_state(self.strategy, self.model, self.weights_for_export())
