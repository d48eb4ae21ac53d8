"""The Backend for data parallelism, sharding of the optimizer's state, and pipelines."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

import paddle
from paddle import Tensor, nn
from paddle.optimizer import Optimizer

import distcore
from distcore_paddle.collective import (
    arrays,
    checkpoint,
    exporting,
    group,
    layout,
    optimizer_checks,
    script_checks,
    statistics,
)
from distcore_paddle.collective.data_parallel import DataParallelGroups
from distcore_paddle.collective.passes import BackendBase
from distcore_paddle.collective.update import Updater
from distcore_paddle.collective.workarounds import optimizers, pipeline, tensors, wrappers
from distcore_paddle.workarounds import sparse

#: The file for the optimizer's other state: the learning rate or its schedule, and the loss scale.
_SETTINGS = "optimizer.pdstate"
_CHUNK_ELEMENTS = 1 << 20


class PaddleBackend(BackendBase):
    """What ``strategy.engine()`` drives in a collective job. In a pipeline, ``model`` is this rank's stage."""

    unpickler = checkpoint.Unpickler
    export_suffixes = exporting.SUFFIXES
    checks_itself = True
    steps_several_optimizers = True
    #: Whether any rank has had a parameter's first gradient in this step.
    _has_news = True
    _steps_begun = 0
    _statistics: Mapping[statistics.Place, Tensor] | None = None
    #: For a Sequential that became a pipeline, the name that it had for the layer at each position.
    _layer_names: dict[str, str]

    def build(self, model: nn.Layer | Callable[[], nn.Layer], make_optimizer: Callable[[nn.Layer], Any] | None) -> None:
        plan = self.strategy.plan
        built = model if isinstance(model, nn.Layer) else model()
        if not isinstance(built, nn.Layer):
            raise distcore.ConfigError.of(
                "model", f"expected a paddle.nn.Layer, got {type(built).__name__}", "return the model"
            )
        self._set_model(wrappers.inner_model(built))
        for parameter in self.model.parameters():
            if parameter.dtype in tensors.HALF_PRECISION and plan.precision == "fp32":
                tensors.cast_to_fp32(parameter)
        group.wait_for_slow_ranks()
        if plan.parallel.pipeline_stage > 1:
            self.model, self._layer_names = layout.as_pipeline(self.model, plan)
            self._pipeline = pipeline.schedule_for(self.model)
        self._groups.broadcast(layout.tensors_of(self.model))
        self._broadcast_parameters = {id(parameter) for parameter in self.model.parameters()}
        if make_optimizer is not None:
            self._build_optimizer(make_optimizer(self.model))

    def _set_model(self, model: nn.Layer) -> None:
        self.model = model
        self._groups = DataParallelGroups(self.strategy.plan)
        self._runs_fillers = any(isinstance(layer, nn.SyncBatchNorm) for layer in model.sublayers())
        self._layer_names = {}

    def _build_optimizer(self, made: Any) -> None:
        plan = self.strategy.plan
        self.set_optimizers(made, lambda part: isinstance(part, Optimizer) or hasattr(part, "inner_optimizer"))
        optimizer_checks.require_steppable(self.optimizers, self.schedulers)
        names = tensors.use_dense_gradients(self.model) if self._groups.size > 1 else []
        if names and any(map(optimizers.is_lazy, self.optimizers)):
            message = f"lazy_mode needs the sparse gradient of {names[0] or 'the model'}, which Paddle cannot average"
            raise distcore.ConfigError.of("make_optimizer", message, "remove lazy_mode, or train on parameter servers")
        is_split = self._groups.shard_size > 1 or self._pipeline is not None
        max_norm = optimizers.take_over_clipping(self.optimizers, plan.gradient_clipping, is_split)
        for optimizer in self.optimizers:
            if is_split:
                optimizer_checks.require_divisible(optimizer, self.warn_once)
            if paddle.get_device() == "cpu":
                sparse.densify_gradients(optimizer)
        self._updater = Updater(
            self.optimizers,
            self._groups,
            max_norm=max_norm,
            counted_elsewhere=pipeline.copies_of_shared_weights(self.model),
            is_pipeline=self._pipeline is not None,
        )
        self._adopt_parameters()
        self.losses.scale = distcore.LossScale(is_dynamic=plan.precision == "fp16")

    def _adopt_parameters(self) -> None:
        """Prepare the optimizer's parameters, which the script may have thawed or added since the last step."""
        for parameter in self._updater.parameters():
            if not parameter.stop_gradient and parameter.dtype in tensors.HALF_PRECISION:
                tensors.cast_to_fp32(parameter)
            if id(parameter) not in self._broadcast_parameters:
                self._broadcast_parameters.add(id(parameter))
                self._groups.broadcast([parameter])

    def begin_step(self) -> None:
        self._adopt_parameters()
        self._updater.clear_gradients()
        if self._steps_begun == 0:
            script_checks.check_batch_norm(self)
        if self._steps_begun == script_checks.SCHEDULER_CHECK_STEP:
            script_checks.check_scheduler(self)
        self._steps_begun += 1

    def sum_step(self, values: Sequence[float]) -> Sequence[float]:
        vote = 1.0 if self._has_new_gradients() else 0.0
        sums, (votes,) = distcore.sum_groups(self.sum_over_ranks, values, [vote])
        self._has_news = votes > 0
        return sums

    def _has_new_gradients(self) -> bool:
        return self._updater.has_new_gradients()

    def apply_gradients(self, scale: float) -> float:
        return self._updater.apply(scale, self._has_news, self._note_gradients if self.note_gradient else None)

    def _note_gradients(self, own: Sequence[Tensor]) -> None:
        assert self.note_gradient is not None
        names = {id(tensor): name for name, tensor in self._weights().items()}
        optimizer_of = self._optimizers_by_parameter()
        for parameter in own:
            if parameter.grad is not None and not parameter.grad.is_selected_rows():
                rate = optimizers.rate_of(optimizer_of[id(parameter)], parameter)
                self.note_gradient(names[id(parameter)], parameter, parameter.grad, rate)

    def _optimizers_by_parameter(self) -> dict[int, Optimizer]:
        return {id(param): optimizer for optimizer in self.optimizers for param in optimizers.parameters_of(optimizer)}

    def weight_parts(self) -> Iterator[tuple[str, str, Tensor]]:
        own_rank = self.strategy.environment.global_rank
        replicas = next(ranks for ranks in self.strategy.plan.layout.groups("data") if own_rank in ranks)
        for name, tensor in self._weights().items():
            if not tensor.stop_gradient:
                yield name, f"stage of rank {replicas[0]}", tensor

    def value_chunks(self, tensor: Tensor) -> Iterator[Tensor]:
        if not tensor.is_dense() or not math.prod(tensor.shape):
            return
        flat = (paddle.as_real(tensor) if tensor.is_complex() else tensor).detach().reshape([-1])
        for start in range(0, flat.shape[0], _CHUNK_ELEMENTS):
            yield flat[start : start + _CHUNK_ELEMENTS].astype("float64")

    def keep_buffers(self) -> None:
        self._statistics = statistics.copy_statistics(self.model)

    def restore_buffers(self, norm: SupportsFloat) -> None:
        if self._statistics and not math.isfinite(norm):
            statistics.restore_statistics(self.model, self._statistics)
        self._statistics = None

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        precision = self.strategy.plan.precision
        if precision == "fp32":
            return contextlib.nullcontext()
        return paddle.amp.auto_cast(level="O1", dtype="bfloat16" if precision == "bf16" else "float16")

    # Checkpoints

    def _model_state(self) -> dict[str, Tensor]:
        """This rank's part of the model, under the names that it has in the whole model."""
        state = {}
        for name, tensor in self.model.state_dict().items():
            layer, dot, rest = name.partition(".")
            state[self._layer_names.get(layer, layer) + dot + rest] = tensor
        return state

    def _weights(self) -> dict[str, Tensor]:
        weights = self._model_state()
        known = {id(tensor) for tensor in weights.values()}
        outside = [param for param in self._updater.parameters() if id(param) not in known] if self.optimizer else []
        return weights | {f"{checkpoint.OUTSIDE}{number}": parameter for number, parameter in enumerate(outside)}

    def background_ranks(self) -> distcore.SideChannel | None:
        return distcore.SideChannel.of(self.strategy)

    def save_state(self, save: distcore.NewSave) -> None:
        weights = self._weights()
        optimizer_of = self._optimizers_by_parameter()
        state: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in weights.items():
            if self.strategy.data_rank == 0:
                state[name] = {checkpoint.WEIGHT: tensor} if tensors.has_values(tensor) else {}
            if id(tensor) in optimizer_of and self._groups.is_first_replica and self._updater.owns(tensor):
                state[name].update(optimizers.state_of(optimizer_of[id(tensor)], tensor))
        trained = [name for name, param in weights.items() if self.optimizers and self._updater.has_been_used(param)]
        checkpoint.write(self, save, state, trained)
        if self.optimizers and self.strategy.is_main:
            save.add_file(_SETTINGS, [save.pickle(self._settings())])

    def _settings(self) -> dict[str, Any]:
        def settings_of(optimizer: Optimizer) -> dict[str, Any]:
            scheduler = optimizers.scheduler_of(optimizer)
            rate = scheduler.state_dict() if scheduler else optimizer.get_lr()
            return {"learning_rate": rate, "own_state": optimizers.own_state(optimizer)}

        first, *others = map(settings_of, self.optimizers)
        scale = self.losses.scale
        loss_scale = {"value": scale.value, "good_steps": scale.good_steps} if scale.is_dynamic else None
        return first | {"other_optimizers": others, "loss_scale": loss_scale}

    def load_state(self, save: distcore.OpenSave) -> None:
        resumes = bool(self.optimizers) and not save.only_model
        weights = self._weights() if resumes else self._model_state()
        action = f"load {save}"
        names = {name for part in self.strategy.all_gather(list(weights)) for name in part}
        with self.together(action):  # before any rank changes anything
            saved = checkpoint.SavedState(save)
            saved.require_shapes(weights)
            settings = checkpoint.read_pickle(save, _SETTINGS) if resumes else {}
            for name in sorted(saved.tensors.keys() - names):
                if resumes or not name.startswith(checkpoint.OUTSIDE):
                    raise distcore.DistcoreError(
                        f"it has {name}, and this job does not; build the model that was saved"
                    )
        with self.together(action), contextlib.closing(saved), paddle.no_grad():
            for name, tensor in weights.items():
                if saved.tensors[name]:
                    tensors.overwrite(tensor, arrays.read_array(saved.get(name, checkpoint.WEIGHT)))
            if resumes:
                self._restore_settings(settings)
                self._restore_accumulators(saved, weights)

    def _restore_accumulators(self, saved: checkpoint.SavedState, weights: Mapping[str, Tensor]) -> None:
        trained = {id(tensor): tensor for name, tensor in weights.items() if name in saved.trained}
        self._updater.restart(list(trained.values()))
        optimizer_of = self._optimizers_by_parameter()
        for name, tensor in weights.items():
            if id(tensor) not in optimizer_of:
                continue
            is_own = id(tensor) in trained and self._updater.owns(tensor)
            slots = saved.tensors[name].keys() - {checkpoint.WEIGHT} if is_own else set()
            state = {slot: paddle.to_tensor(arrays.read_array(saved.get(name, slot))) for slot in slots}
            optimizers.set_state(optimizer_of[id(tensor)], tensor, state)

    def _restore_settings(self, settings: Mapping[str, Any]) -> None:
        for optimizer, own in zip(self.optimizers, [settings, *settings.get("other_optimizers", ())], strict=True):
            optimizers.set_own_state(optimizer, own.get("own_state", {}))
            rate = own["learning_rate"]
            scheduler = optimizers.scheduler_of(optimizer)
            if isinstance(rate, dict) != (scheduler is not None):
                self.warn_once(
                    "only one of the checkpoint and this job has a learning rate schedule; this job's rate is used"
                )
            elif scheduler is not None:
                scheduler.set_state_dict(rate)
            else:
                optimizer.set_lr(rate)
        scale = settings["loss_scale"]
        if scale:
            self.losses.scale.restore((scale["value"], scale["good_steps"]))

    def optimizer_settings(self) -> Mapping[str, object]:
        settings = optimizers.settings_of(self.optimizers[0])
        for number, optimizer in enumerate(self.optimizers[1:], 2):
            settings |= {f"{key} of optimizer {number}": own for key, own in optimizers.settings_of(optimizer).items()}
        return settings

    def non_finite_weights(self) -> list[str]:
        parameters = {name: value for name, value in self._weights().items() if not value.stop_gradient}
        return [name for name, value in parameters.items() if not paddle.isfinite(value.detach()).all()]

    def scheduler_state(self) -> None:
        """Paddle's scheduler is part of the optimizer, so ``save_state`` saves it, whoever steps it."""

    def restore_scheduler(self, state: None) -> None:
        pass

    def _whole_model(self) -> contextlib.AbstractContextManager[exporting.Weights]:
        filled = {name: tensor for name, tensor in self._model_state().items() if tensors.has_values(tensor)}
        return exporting.whole_model(self.strategy, filled)

    def full_state(self) -> dict[str, Tensor]:
        with self._whole_model() as weights:
            cpu = paddle.CPUPlace()
            return {name: paddle.to_tensor(arrays.read_array(stored), place=cpu) for name, stored in weights.items()}

    def export_weights(self, export: distcore.Export) -> Path:
        with self.together(f"export {export.destination}"), self._whole_model() as weights:
            return exporting.write(weights, export) if self.strategy.is_main else export.path
