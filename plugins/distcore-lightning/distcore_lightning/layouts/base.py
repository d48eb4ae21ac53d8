"""An update under a Trainer or Fabric, whatever the layout."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

import distcore
import distcore_torch
from distcore_lightning.config import settings
from distcore_lightning.internals import overrides
from distcore_lightning.internals.strategies import takes_step_hooks
from distcore_lightning.layouts import clipping
from distcore_lightning.layouts.blocks import callable_modules, repeated_blocks
from distcore_lightning.layouts.devices import Configured
from distcore_torch.guards import is_half, widen_thawed, widen_weights

Closure = Callable[[], Any]
#: Lightning's precisions whose weights are fp32, and distcore's name for each.
_WITH_FP32_WEIGHTS = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}


class Layout(Configured):
    """Keeps trainable weights in fp32, and has the ranks agree on each update.

    An update goes through ``finish_backward`` after each backward pass, ``complete_gradients`` before clipping, and
    ``_agree_on_update`` after it. The mixins for DDP, FSDP2 and DeepSpeed override what depends on the layout.
    """

    #: Whether a checkpoint's optimizer state is matched to the parameters by name, rather than by position.
    restores_state_by_name = False
    #: Whether the last update was skipped, because a gradient was NaN or infinite.
    was_update_skipped = False

    def on_connected(self) -> None:
        #: The gradient norm that clipping has measured since the last backward pass, and the optimizer's groups.
        self._clipped: tuple[torch.Tensor, object] | None = None
        self._polls_at_last_update = 0
        #: Inside ``updating``, what the optimizer's hook must call.
        self._agree: Callable[[object], object] | None = None
        self._has_step_hook: dict[Optimizer, bool] = {}
        self._step_hooks: list[RemovableHandle] = []
        super().on_connected()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled optimizer loses its hooks."""
        state = getattr(super(), "__getstate__", self.__dict__.copy)()
        return dict(state, _agree=None, _has_step_hook={}, _step_hooks=[])

    def models(self) -> list[nn.Module]:
        """The script's models, without their wrappers."""
        raise NotImplementedError

    def name_of(self, parameter: torch.Tensor) -> str:
        return self._names().get(parameter, f"a parameter of shape {tuple(parameter.shape)}")

    def group_members(self, optimizer: Optimizer) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        names = self._names()
        return [[names.get(parameter, "") for parameter in group["params"]] for group in optimizer.param_groups]

    def _names(self) -> dict[torch.Tensor, str]:
        return {parameter: name for model in self.models() for name, parameter in model.named_parameters()}

    @property
    def data_ranks(self) -> int:
        return int(self.world_size) // self.plan.parallel.model_parallel

    @property
    def needs_fp32_weights(self) -> bool:
        """False where the script has asked Lightning for another type, as with ``bf16-true``."""
        return self.precision_name in _WITH_FP32_WEIGHTS

    def convert_weights_to_fp32(self, model: nn.Module) -> None:
        """Convert half-precision weights, if any of them is trained, since most updates would be rounded away."""
        half = [parameter for parameter in model.parameters() if is_half(parameter)]
        is_sharded = any(type(parameter) is not nn.Parameter or hasattr(parameter, "ds_id") for parameter in half)
        if is_sharded or not self.needs_fp32_weights or not any(parameter.requires_grad for parameter in half):
            return
        if self.precision_name == "32-true" and self.job.is_main:
            message = f"the model's {half[0].dtype} weights are converted to fp32, which is the precision of this job"
            hint = "to compute in half precision, set precision to bf16"
            warnings.warn(f"{message}; {hint}", distcore.DistcoreWarning, stacklevel=2)
        widen_weights(model, _WITH_FP32_WEIGHTS[self.precision_name])

    def apply_torch_options(self, model: nn.Module) -> None:
        """Compile the model's repeated blocks, or its children if it has none, when the config sets ``compile``."""
        options = settings.torch_options(self.plan)
        if self.job.is_main:
            for key in options.keys() - {"compile", "find_unused_parameters"}:
                message = f"torch.{key} is ignored, since only strategy.engine() applies it; remove it from the config"
                warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
        if options.get("compile") and not vars(model).get("distcore_is_compiled"):
            vars(model)["distcore_is_compiled"] = True
            # A LightningModule's steps need not call its forward(), but they do call its children.
            children = [child for child in model.children() if list(child.parameters())]
            whole = children if hasattr(model, "training_step") else [model]
            for unit in repeated_blocks(model, lambda block: bool(list(block.children()))) or callable_modules(whole):
                distcore_torch.compile_unit(unit, is_tensor_parallel=self.plan.parallel.model_parallel > 1)

    @overrides
    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        self._clipped = None
        return super().backward(*arguments, **keywords)

    def finish_backward(self, optimizers: Iterable[Optimizer]) -> None:
        """Average the gradients that the framework has not averaged."""

    def complete_gradients(self, optimizer: Optimizer) -> None:
        """Make the corrections that must wait for an update's last backward pass. It may be called twice."""

    def scale_gradients(self, optimizer: Optimizer, factor: float) -> None:
        for parameter in clipping.parameters_of([optimizer]):
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def clip_by_norm(
        self, optimizer: Optimizer, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor | None:
        """Clip as Lightning does, and keep the norm so that the check before the update need not measure it again."""
        self.complete_gradients(optimizer)
        norm = clipping.clip_by_norm(clipping.parameters_of([optimizer]), max_norm, norm_type, error_if_nonfinite)
        if norm_type == 2:  # a maximum over the ranks may lose a NaN
            self._clipped = (norm, optimizer.param_groups)
        return norm

    def take_unused(self, parameters: list[nn.Parameter]) -> list[int]:
        """The positions of those parameters whose gradient, as far as this rank knows, is only a filled-in zero."""
        return []

    def checksums(self) -> list[float]:
        """Numbers to add up over the ranks with each update, for ``require_agreement``."""
        return []

    def require_agreement(self, sums: list[float]) -> None:
        """Raise on every rank if the update would be wrong."""

    def before_optimizer_runs(self) -> None:
        """Called when the ranks have agreed on the update."""

    @functools.cached_property
    def updates(self) -> distcore.UpdateLog:
        return distcore.UpdateLog(self.job)

    @contextmanager
    def updating(self, optimizer: Optimizer, step: int, closure: Closure | None) -> Iterator[Closure | None]:
        """The context for ``optimizer.step()``, which gives the closure to pass to it.

        The ranks agree on the update as late as they can, in a hook of the optimizer, since a Trainer runs the
        script's hooks and clips between the closure and the update.
        """
        scaler = self._scaler
        has_hook = self._add_step_hook(optimizer)
        # fp16's scaler skips an update that is not finite itself, and LBFGS recovers from one in its line search.
        may_skip = has_hook and scaler is None and not isinstance(optimizer, torch.optim.LBFGS)
        agree = functools.partial(self._agree_on_update, optimizer, step, may_skip)

        def complete(loss: object) -> object:
            self.complete_gradients(optimizer)
            return loss if has_hook else agree(loss)

        self.was_update_skipped = False
        scale = None if scaler is None else scaler.get_scale()
        self._agree = agree
        try:
            if closure is None:
                complete(None)
                yield None
            else:
                yield lambda: complete(closure())
        finally:
            self._agree = None
        if scaler is not None:
            self.was_update_skipped = scaler.get_scale() < scale

    @functools.cached_property
    def _scaler(self) -> Any:
        return getattr(getattr(self, self.precision_attribute), "scaler", None)

    def _add_step_hook(self, optimizer: Optimizer) -> bool:
        """Return whether the optimizer has the hook. One that wraps another may take none."""
        has_hook = self._has_step_hook.get(optimizer)
        if has_hook is None:
            has_hook = takes_step_hooks(optimizer)
            self._has_step_hook[optimizer] = has_hook
            if has_hook:
                self._step_hooks.append(optimizer.register_step_pre_hook(self._before_step))
        return has_hook

    def remove_step_hooks(self) -> None:
        while self._step_hooks:
            self._step_hooks.pop().remove()
        self._has_step_hook.clear()

    def _before_step(
        self, _: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        agree = self._agree
        self._agree = None  # a subclass's step() may call its base's, which runs the hooks again
        closure = keywords.get("closure")
        if agree is None:
            return None
        if closure is None:
            agree(None)
            return None
        return arguments, keywords | {"closure": lambda: agree(closure())}

    def _agree_on_update(self, optimizer: Optimizer, step: int, may_skip: bool, loss: object) -> object:
        """Make the update's one exchange, and return the mean of the ranks' losses for an optimizer that reads it."""
        parameters = clipping.parameters_of([optimizer])
        self._widen_thawed(parameters)
        norm = self._gradient_norm(optimizer, parameters) if may_skip else 0.0
        unused = self.take_unused(parameters)
        world_size = self.world_size
        if world_size > 1:
            flags = [0.0] * len(parameters)
            for position in unused:
                flags[position] = 1.0
            (squared_norms, *losses), unused_on, checksums = distcore.sum_groups(
                self._exchange, [norm * norm, *_as_numbers(loss)], flags, self.checksums()
            )
            self.require_agreement(list(checksums))
            unused = [position for position in unused if unused_on[position] == world_size]
            if not math.isfinite(squared_norms):
                norm = squared_norms
            if losses:
                mean = losses[0] / world_size
                loss = loss.new_full(loss.shape, mean) if isinstance(loss, torch.Tensor) else mean
        self.was_update_skipped = not math.isfinite(norm)
        # Momentum and weight decay move a parameter whose gradient is zero, but not one that has no gradient.
        if self.was_update_skipped:
            unused = list(range(len(parameters)))
        for position in unused:
            parameters[position].grad = None
        if may_skip:
            self.updates.add(step, norm)
        self.before_optimizer_runs()
        return loss

    def _exchange(self, values: Sequence[float]) -> Sequence[float]:
        """The vote to stop rides along, unless the script polls: it then expects to hear of a signal at once."""
        is_script_polling = self.job.script_polls > self._polls_at_last_update
        self._polls_at_last_update = self.job.script_polls
        return self.job.sum_over_ranks(values) if is_script_polling else self.job.sum_with_stop_vote(values)

    def _gradient_norm(self, optimizer: Optimizer, parameters: list[nn.Parameter]) -> float:
        """The norm that clipping has measured, unless it is not finite: the script may have repaired the gradients."""
        clipped = self._clipped
        self._clipped = None
        if clipped is not None and clipped[1] is optimizer.param_groups and math.isfinite(clipped[0]):
            return float(clipped[0])
        return clipping.local_norm(parameters)

    def _widen_thawed(self, parameters: list[nn.Parameter]) -> None:
        for parameter in parameters:
            if is_half(parameter) and parameter.grad is not None and self.needs_fp32_weights:
                widen_thawed(parameter, self.name_of(parameter))

    @overrides
    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        with self.job.activity("saving"):
            super().save_checkpoint(*arguments, **keywords)

    @overrides
    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        with self.job.activity("loading"):
            checkpoint: dict[str, Any] = super().load_checkpoint(*arguments, **keywords)
        return checkpoint


def refuse_lbfgs(optimizer: Optimizer | None, layout: str) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise distcore.DistcoreError(
            f"LBFGS works on all the gradients as one vector, which no rank has under {layout}; use the preset ddp"
        )


def _as_numbers(loss: object) -> list[float]:
    """What a closure returned, if that is one number."""
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return [loss.item()]
    return [loss] if isinstance(loss, float) else []
