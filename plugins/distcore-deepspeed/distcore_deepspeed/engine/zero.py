"""The training loop on DeepSpeed's engine, for every ZeRO stage and offload."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
from torch import nn

import distcore
import distcore_torch
from distcore_deepspeed.checkpoint.checkpointer import ZeroCheckpointer
from distcore_deepspeed.checkpoint.weights import LocalWeights
from distcore_deepspeed.config.build import build_config
from distcore_deepspeed.engine import self_check, weights
from distcore_deepspeed.engine.config import engine_config, inference_config, refuse
from distcore_deepspeed.guard.groups import Groups
from distcore_deepspeed.guard.guard import ZeroGuard
from distcore_deepspeed.internals import lifecycle, passes, updates
from distcore_deepspeed.internals.module_calls import check_module_calls
from distcore_deepspeed.internals.patching import require_tested_release
from distcore_deepspeed.internals.shards import (
    Shards,
    explaining_shape_errors,
    own_shard,
    refusing_edits,
    showing_shapes,
)
from distcore_deepspeed.internals.slices import Master
from distcore_torch.checkpoint import BackgroundRanks, full_state, non_finite


class DeepSpeedBackend(distcore_torch.Backend):
    """A Backend on DeepSpeed's engine. It needs a strategy that has called ``prepare_runtime``."""

    #: What ``deepspeed.initialize`` returned. It is replaced when parameters are thawed or added to the optimizer.
    native: deepspeed.DeepSpeedEngine
    checks_itself = True
    checkpoint_format = "torch"
    steps_several_optimizers = True
    _guard: ZeroGuard | None = None
    _groups: Groups | None = None
    _shards: Shards | None = None
    _is_in_step = False
    _has_run_backward = False
    #: Whether ZeRO holds gradients of a step that failed.
    _has_stale_gradients = False
    _has_run_without_gradients = False

    def deepspeed_config(self) -> dict[str, Any]:
        """The dict that the Engine starts from."""
        return distcore.expand(build_config(self.strategy.plan))

    def lay_out(self, model: distcore_torch.ModelSource) -> None:
        require_tested_release()
        self._config = engine_config(self.strategy.plan, self.deepspeed_config())
        self._dtype = weights.weights_dtype(self._config)
        self.model, unread = weights.make_model(self, model, self._config)
        self.parts.apply_recompute(self.model)
        self._names = {parameter: name for name, parameter in self.model.named_parameters()}
        unrounded = weights.unrounded_weights(self.strategy, self.model, self._dtype, unread)
        self._module = self._place()
        weights.read_shards(unread)
        with showing_shapes(self.model.parameters()) as shown, refusing_edits(shown, self._names):
            self.create_optimizer(self.model)
        if not self.optimizers:
            self.native = lifecycle.initialize(self._module, None, inference_config(self._config))
            self._shards = Shards(self.native) if self.strategy.plan.parallel.zero_stage == 3 else None
            check_module_calls(self.native, self.strategy)
        else:
            self._check_optimizers()
            self._groups = Groups(self.optimizers, self._names)
            trainable = self._groups.find_new()
            if not trainable:
                message = "its optimizer has nothing to train"
                refuse("make_optimizer", message, "give it the parameters of the model that make_optimizer is passed")
            guard = self._start(trainable)
            guard.set_master_weights(unrounded)
            if self._dtype != torch.float32:
                weights.read_master_weights(guard.masters, unread)
        self.communicates_in_forward = self._shards is not None or self.native.has_moe_layers
        if self._shards:
            self._shards.show()
            # A lambda, since copy.deepcopy(model) would copy the Engine along with a bound method.
            self.model.register_forward_pre_hook(
                torch.compiler.disable(lambda *_: self._before_forward()), prepend=True
            )

    def _check_optimizers(self) -> None:
        parallel = self.strategy.plan.parallel
        if self.schedulers and "scheduler" in self._config:
            refuse("deepspeed.config.scheduler", "make_optimizer returns a scheduler as well", "remove one of them")
        if len(self.optimizers) > 1 and parallel.offload == "nvme":
            message = "it returns several optimizers, and offload to NVMe swaps the state of one"
            refuse("make_optimizer", message, "return one optimizer with several groups, or offload to cpu")
        is_pipeline = parallel.pipeline_stage > 1
        for optimizer in self.optimizers:
            groups = getattr(type(optimizer), "param_groups", None)
            if isinstance(groups, property) and groups.fset is None:
                message = (
                    f"DeepSpeed replaces an optimizer's param_groups, which {type(optimizer).__name__} does not allow"
                )
                refuse("make_optimizer", message, "return the optimizer that it wraps, or use the backend torch")
            if parallel.zero_stage > 0 or (is_pipeline and self._dtype == torch.bfloat16):
                ZeroGuard.require_elementwise(optimizer, self.strategy)
            elif is_pipeline:
                distcore_torch.require_same_update(optimizer, self.strategy, "parameters")

    def _before_forward(self) -> None:
        """Keep the script's edits where it calls the model itself. A pass without gradients leaves whole copies."""
        if self._shards and not self._is_in_step:
            self._shards.keep_assignments()
            if self._has_run_without_gradients and torch.is_grad_enabled():
                self._shards.release_large()
        self._has_run_without_gradients = not torch.is_grad_enabled()

    def _place(self) -> nn.Module:
        """Place ``self.model``'s weights, and return the module for ``deepspeed.initialize``."""
        weights.place(self.strategy, self.model, self._config, self._dtype)
        return self.model

    def _start(self, new: Collection[nn.Parameter]) -> ZeroGuard:
        """Initialise DeepSpeed for the parameters that it has trained so far, and ``new``."""
        assert self._groups
        self._groups.fill(new, local=set(self._module.parameters()))
        self._fill_empty_groups()
        # Only ZeRO can be told to rescale its gradients. For the rest, one pass of ours both scales and clips.
        self._zero_rescales = updates.has_loss_scale(self._config)
        config = self._config if self._zero_rescales else self._config | {"gradient_clipping": 0.0}
        with self._groups.handing_over():
            self.native = lifecycle.initialize(self._module, self._groups.optimizer, config)
            self._guard = ZeroGuard(
                self.native, self.strategy, names=self._groups.trained, given_groups=self._groups.given
            )
        for name in ("destroy", "save_checkpoint"):  # a script may call these itself
            setattr(self.native, name, self._groups.as_given()(getattr(self.native, name)))
        self._shards = self._guard.shards
        self._scale_loss = passes.loss_scaling(self.native)
        if not self._zero_rescales:
            self._guard.state.before_update = self._scale_and_clip
        return self._guard

    def _fill_empty_groups(self) -> None:
        """Where ranks hold different parameters, see that DeepSpeed finds the same groups on each."""

    def _restart(self, new: Sequence[nn.Parameter]) -> None:
        """Start DeepSpeed again with the same state, since it lays out its master weights only once."""
        assert self._groups
        assert self._guard
        if self._guard.is_on_nvme:
            raise distcore.DistcoreError(
                f"{self._reason_to_restart(new)}, which offload to NVMe does not allow; offload to cpu instead"
            )
        self._guard.keep_edits()
        progress = lifecycle.read_progress(self.native)
        states = self._guard.state.own_states()
        group_settings = self._groups.settings()
        self._guard.detach()
        if self._shards:
            self._shards.hide()
        lifecycle.destroy(self.native)
        self._start(new).take_over(states)
        if self._shards:
            self._shards.show()
        lifecycle.restore_progress(self.native, progress)
        self._groups.restore_settings(group_settings)  # a new scheduler from the config has reset the rates

    def _reason_to_restart(self, new: Sequence[nn.Parameter]) -> str:
        if new:
            return f"{self._names[new[0]]} was thawed or added to the optimizer"
        return "the script goes on after a step that failed part-way"

    def begin_step(self) -> None:
        if self._is_in_step:  # the last step failed. From stage 2 on, ZeRO cannot drop what it has reduced.
            self._has_stale_gradients |= self._has_run_backward and self.strategy.plan.parallel.zero_stage >= 2
            self._is_in_step = False
            self._has_run_backward = False

    def _catch_up(self, is_after_forward: bool = False) -> None:
        """Follow what the script has done since the last update. It may be called more than once."""
        if self._is_in_step or self._groups is None:
            return
        new = self._groups.find_new()
        if new or self._has_stale_gradients:
            if is_after_forward and self._shards:
                raise distcore.DistcoreError(
                    f"{self._reason_to_restart(new)}, which ZeRO stage 3 must learn of before the forward pass; "
                    "run that pass inside `with engine.autocast():`, or use step()"
                )
            self._restart(new)
            self._has_stale_gradients = False
        passes.discard_gradients(self.native, self._names)
        if self._shards and not is_after_forward:
            self._shards.release_large()

    @property
    def needs_fillers(self) -> bool:
        return self.strategy.plan.parallel.pipeline_stage > 1 or self.forward_needs_all_ranks

    def loss_of_empty_share(self) -> torch.Tensor:
        return torch.zeros((), device=self.strategy.device, requires_grad=torch.is_grad_enabled())

    def run_micro_batches(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        if is_training:
            self._catch_up()
            self._is_in_step = True
        self._run_passes(micro_batches, is_training)

    def _run_passes(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        plan = self.strategy.plan
        if not is_training or plan.parallel.zero_stage != 2 or self.needs_fillers:
            super().run_micro_batches(micro_batches, is_training)
            return
        # Each backward pass ends in a collective, which a rank that is short of data joins with no forward pass.
        fillers = [micro_batches[-1].filler()] * ((plan.batch.accumulation or 1) - len(micro_batches))
        padded = [*micro_batches, *fillers]
        super().run_micro_batches(padded[:-1], is_training)
        assert self._guard
        with self._guard.reduction.last_pass():
            super().run_micro_batches(padded[-1:], is_training)

    def autocast(self) -> AbstractContextManager[object]:
        if torch.is_grad_enabled():  # in the script's own loop, this is the last call before a forward pass
            self._catch_up()
        return super().autocast()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        assert self.native.data_parallel_group is not None
        # Each data rank has gathered statistics of its own, and the first one's are those that are saved and exported.
        weights.share_buffers(self._module, self.strategy.device, self.native.data_parallel_group)
        with super().evaluating():
            yield
        if self._shards:
            self._shards.release_large()

    def add_gradients(self, loss: torch.Tensor) -> None:
        self._catch_up(is_after_forward=True)
        self._is_in_step = True
        self._has_run_backward = True
        with explaining_shape_errors() if self._shards else nullcontext():
            passes.backward(self.native, self._scale_loss(loss))

    def sum_step(self, values: Sequence[float]) -> Sequence[float]:
        assert self._guard
        return self._guard.reduction.complete(values)

    def apply_gradients(self, scale: float) -> float:
        assert self._groups
        assert self._guard
        self._is_in_step = False
        self._has_run_backward = False
        self._scale = scale
        self._norm = math.inf  # it stays so where DeepSpeed skips the step
        self._show_gradients(self._guard, self._groups)
        if self._zero_rescales:
            self._guard.scale_next_update(scale)
        with self._groups.as_given():
            self._step()
        if self.note_gradient and not self._guard.is_on_nvme:
            self_check.require_copied_back(self._guard, self._names)
        return updates.measured_norm(self.native) if self._zero_rescales else self._norm

    def _step(self) -> None:
        self.native.step()

    def _scale_and_clip(self, masters: Sequence[Master]) -> None:
        unscaled = updates.measured_norm(self.native) if masters[0].is_flat else self._norm_of(masters)
        self._norm = self._scale * unscaled
        limit = self.strategy.plan.gradient_clipping
        is_finite = math.isfinite(self._norm)
        factor = self._scale * (min(limit / (self._norm + 1e-6), 1.0) if limit else 1.0)
        updates.mark_skipped(self.native, not is_finite)
        for master in masters:
            if not is_finite:
                master.tensor.grad = None
            elif factor != 1.0 and master.tensor.grad is not None:
                master.tensor.grad.mul_(factor)

    def _norm_of(self, masters: Sequence[Master]) -> float:
        gradients = [master.tensor.grad for master in masters if master.tensor.grad is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        return float(nn.utils.get_total_norm(dense))

    def _show_gradients(self, guard: ZeroGuard, groups: Groups) -> None:
        """Have this update's gradients reported, if the Engine's check watches it."""
        guard.state.observer = None
        if self.note_gradient is None or guard.is_on_nvme:
            return
        guard.state.observer = functools.partial(self_check.note_gradients, self.note_gradient, self._names)
        for parameter, name in self._names.items():
            if parameter.grad is not None and not groups.is_member(parameter):
                self.note_gradient(name, parameter, parameter.grad, None)

    def has_optimizer_state(self) -> bool:
        assert self._guard
        return any(state.scalars is not None for state in self._guard.state.own_states().values())

    def weight_parts(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        assert self._guard
        held = set(self._module.parameters())  # in a pipeline, this stage's
        for parameter, name in self._names.items():
            if parameter.requires_grad and parameter in held:
                for label, part in self_check.parts_of(parameter, self._guard, self._label_of_copies(parameter)):
                    yield name, label, part

    def _label_of_copies(self, parameter: nn.Parameter) -> str:
        """It is the same on the ranks that hold the whole parameter."""
        return "every rank"

    def _local_weights(self) -> LocalWeights:
        return LocalWeights(self.model, self._guard, self._shards, self._is_saved_here)

    def _is_saved_here(self, name: str, value: object) -> bool:
        # Each data rank has gathered statistics of its own.
        return isinstance(value, nn.Parameter) or self.strategy.data_rank == 0

    def _zero_checkpointer(self) -> ZeroCheckpointer:
        return ZeroCheckpointer(self, self.native, self._local_weights(), self._groups)

    def _aliases(self) -> dict[str, str]:
        """The model's name for each entry that DeepSpeed's own files have under another."""
        return {}

    def save_state(self, save: distcore.NewSave) -> None:
        self._zero_checkpointer().save(save)

    def background_ranks(self) -> BackgroundRanks:
        return self.checkpointer.background_ranks

    def load_state(self, save: distcore.OpenSave) -> None:
        opened = self._zero_checkpointer().open(save, self._aliases())
        if self._groups:
            new = self._groups.find_new(also=opened.trained)
            if new:
                self._restart(new)
        self._zero_checkpointer().restore(save, opened)

    def non_finite_weights(self) -> Collection[str]:
        shown = dict(self.model.named_parameters())
        # A parameter that is offloaded is empty between steps.
        hidden = {name: shard[1] for name, parameter in shown.items() if (shard := own_shard(parameter))}
        return non_finite([*shown.items(), *hidden.items()])

    def weights_for_export(self) -> Mapping[str, Any]:
        return self._local_weights().to_save()

    def full_state(self) -> dict[str, Any]:
        return full_state(self.strategy, self.model, self.weights_for_export())
