"""``strategy.prepare``, which returns fleet's own wrappers, and ``strategy.train_step``, which is an Engine's step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, PipelineParallel

import distcore
from distcore_paddle.collective import layout
from distcore_paddle.collective.data_parallel import DataParallelGroups
from distcore_paddle.collective.engine import PaddleBackend
from distcore_paddle.collective.settings import keys_beyond_the_engine
from distcore_paddle.collective.update import Updater
from distcore_paddle.collective.workarounds import optimizers, pipeline, tensors, wrappers
from distcore_paddle.options import PaddlePlan
from distcore_paddle.workarounds import sparse

Tensors = Tensor | tuple[Tensor, ...]


def make_scaler() -> paddle.amp.GradScaler:
    scaler = paddle.amp.GradScaler()
    return fleet.distributed_scaler(scaler) if paddle.distributed.get_world_size() > 1 else scaler


def prepare(plan: PaddlePlan, model: nn.Layer, optimizer: Any, scaler: paddle.amp.GradScaler | None) -> tuple[Any, Any]:
    if plan.parallel.pipeline_stage > 1:
        layout.require_pipeline_layer(model, plan)
    model.clear_gradients(set_to_zero=False)  # the gradients of a trial pass would go into the first step
    if paddle.get_device() == "cpu":
        sparse.densify_gradients(optimizer)
    if any(parameter.dtype in tensors.HALF_PRECISION for parameter in model.parameters()):
        optimizers.keep_master_weights(optimizer)
    if plan.gradient_clipping is not None:
        optimizers.set_clipping(optimizer, plan.gradient_clipping)
    if plan.precision == "bf16":
        model, optimizer = paddle.amp.decorate(model, optimizer, level="O2", dtype="bfloat16", master_weight=True)
    if plan.precision != "fp32":
        setattr(model, "forward", _with_autocast(model.forward, is_bf16=plan.precision == "bf16"))  # noqa: B010
    if plan.world_size == 1:  # on one rank, fleet 3.3 accepts only a PipelineLayer, and older versions wrap nothing
        return model, optimizer
    groups = fleet.get_hybrid_communicate_group()
    if plan.parallel.zero_stage > 1 and plan.layout.size("shard") > 1:
        model, optimizer, _ = paddle.distributed.sharding.group_sharded_parallel(
            model,
            optimizer,
            level="os_g" if plan.parallel.zero_stage == 2 else "p_g_os",
            scaler=scaler,
            group=groups.get_sharding_parallel_group(),
            dp_group=groups.get_data_parallel_group() if plan.layout.size("replicate") > 1 else None,
            offload=plan.parallel.offload == "cpu",
        )
        return model, optimizer
    if plan.parallel.pipeline_stage == 1 and isinstance(model, PipelineLayer):
        model = nn.Sequential(model)  # or fleet would not average its gradients
    model = fleet.distributed_model(model)
    optimizer = fleet.distributed_optimizer(optimizer)
    if plan.layout.size("shard") > 1:
        wrappers.guard_sharded_state(optimizer, groups.get_sharding_parallel_rank())
    if plan.parallel.pipeline_stage > 1:
        wrappers.guard_stage_state(model)
    return model, optimizer


def _with_autocast(forward: Callable[..., object], is_bf16: bool) -> Callable[..., object]:
    def cast(*arguments: object, **keywords: object) -> object:
        with paddle.amp.auto_cast(level="O2" if is_bf16 else "O1", dtype="bfloat16" if is_bf16 else "float16"):
            return forward(*arguments, **keywords)

    return cast


def steps_for(
    strategy: distcore.Strategy, model: nn.Layer, optimizer: Any, scaler: paddle.amp.GradScaler | None
) -> PreparedSteps:
    if scaler or keys_beyond_the_engine(strategy.plan):
        return PreparedSteps(FleetSteppedBackend(strategy, model, optimizer, scaler), model)
    return PreparedSteps(PreparedBackend(strategy, model, optimizer, scaler), model)


class PreparedSteps:
    """``train_step`` for one model and optimizer."""

    def __init__(self, backend: PreparedBackend, model: nn.Layer) -> None:
        self._backend = backend
        self._engine = distcore.Engine(backend, model)

    def train_step(self, inputs: Tensors, labels: Tensors, loss_fn: Callable[[Any, Any], Tensor] | None) -> float:
        labels = self._backend.set_loss_function(labels, loss_fn)
        self._engine.step(inputs if isinstance(inputs, tuple) else (inputs,), labels)
        return self._backend.share_loss


class PreparedBackend(PaddleBackend):
    """A Backend for a model and an optimizer that ``prepare`` has already laid out."""

    limits_share = False
    #: fleet's wrappers split the model and share its inputs in ways that the check is not told of.
    checks_itself = False

    def __init__(
        self, strategy: distcore.Strategy, model: nn.Layer, optimizer: Any, scaler: paddle.amp.GradScaler | None
    ) -> None:
        super().__init__(strategy, None)
        self._wrapped_model = model
        self._wrapped_optimizer = optimizer
        self._scaler = scaler
        #: This data rank's own mean loss in the last step.
        self.share_loss = 0.0

    def build(self, model: object, make_optimizer: object) -> None:
        self._set_model(wrappers.inner_model(self._wrapped_model))
        self._pipeline = self._wrapped_model if isinstance(self._wrapped_model, PipelineParallel) else None
        self.optimizer = wrappers.inner_optimizer(self._wrapped_optimizer)
        self._updater = Updater(
            self.optimizers,
            self._groups,
            max_norm=self.strategy.plan.gradient_clipping,
            shards=wrappers.shards_of(self._wrapped_optimizer),
            counted_elsewhere=pipeline.copies_of_shared_weights(self.model),
            is_pipeline=self._pipeline is not None,
        )

    def apply_gradients(self, scale: float) -> float:
        if self.optimizer is None or self.strategy.plan.gradient_clipping is None:
            return super().apply_gradients(scale)
        with optimizers.clipping_suspended(self.optimizer):  # or it would measure the norm a second time
            return super().apply_gradients(scale)

    def _adopt_parameters(self) -> None:
        pass

    def inspect_mean(self, loss: Tensor, micro: distcore.MicroBatch) -> distcore.Mean:
        """As under fleet's own wrappers, the loss of ``train_step`` is always a mean."""
        return super().inspect_mean(loss, micro)._replace(is_sum=False, has_sum=False)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # prepare() has put it into the model's forward

    def set_loss_function(self, labels: Tensors, loss_fn: Callable[[Any, Any], Tensor] | None) -> Tensors:
        """Prepare the next step, and return the labels as its loss function takes them."""
        if self._pipeline is not None:
            self.model.train()  # as fleet's train_batch() does, after its eval_batch() has left eval mode on
            loss_fn = pipeline.loss_function_of(self._pipeline) or loss_fn
            labels = labels[0] if isinstance(labels, tuple) and len(labels) == 1 else labels
        if loss_fn is None:
            raise TypeError("train_step() needs loss_fn, unless the model is a PipelineLayer that has one")
        self.losses.function = lambda model, inputs, labels: loss_fn(model(*inputs), labels)
        return labels

    def sum_step(self, values: Sequence[float]) -> Sequence[float]:
        """Also find this data rank's own mean loss, which in a pipeline only the last stage has."""
        own = 2 * (self.strategy.data_rank or 0)
        shares = [0.0] * 2 * self._groups.size
        shares[own : own + 2] = values[:2]
        sums, share_sums = distcore.sum_groups(super().sum_step, values, shares)
        self.share_loss = share_sums[own] / share_sums[own + 1]
        return sums


class FleetSteppedBackend(PreparedBackend):
    """For the layouts and the loss scaler that only fleet's wrappers implement, all of which need an accelerator."""

    def build(self, model: object, make_optimizer: object) -> None:
        self._pipeline = self._wrapped_model if isinstance(self._wrapped_model, PipelineParallel) else None
        self.model = wrappers.inner_model(self._pipeline) if self._pipeline else self._wrapped_model
        self.optimizer = self._wrapped_optimizer
        self._groups = DataParallelGroups(self.strategy.plan)
        self._runs_fillers = True

    def begin_step(self) -> None:
        pass

    def _has_new_gradients(self) -> bool:
        return False

    def run_micro_batches(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        # The wrappers' gradients cannot be rescaled afterwards, so the global batch's size is found first.
        (rows,) = self.sum_over_ranks([sum(micro.rows for micro in micro_batches if not micro.is_filler)])
        self.losses.expected = rows * self._groups.size / self.strategy.plan.world_size
        if isinstance(self.model, paddle.DataParallel):
            with self.model.no_sync():
                super().run_micro_batches(micro_batches[:-1], is_training)
            micro_batches = micro_batches[-1:]
        super().run_micro_batches(micro_batches, is_training)

    def inspect_mean(self, loss: Tensor, micro: distcore.MicroBatch) -> distcore.Mean:
        """fleet's wrappers cannot weigh gradients afterwards, so each mean counts by its samples."""
        return distcore.Mean()

    def add_gradients(self, loss: Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def apply_gradients(self, scale: float) -> float:
        if self._scaler:
            self._scaler.step(self._wrapped_optimizer)
            self._scaler.update()
        else:
            self._wrapped_optimizer.step()
        self._wrapped_optimizer.clear_grad()
        return 0.0  # fleet does not expose the norm, and train_step() does not report it
