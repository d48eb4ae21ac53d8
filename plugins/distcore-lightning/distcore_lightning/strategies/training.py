"""What training under a Trainer and under Fabric have in common, whatever the layout."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import distcore
import distcore_torch
from distcore_lightning import internals
from distcore_lightning.config import settings
from distcore_lightning.strategies import gradients
from distcore_lightning.strategies.placement import Configured

_HALF_TYPES = (torch.bfloat16, torch.float16)


def repeated_blocks(
    parent: nn.Module, is_suitable: Callable[[nn.Module], bool], excluding: Collection[object] = ()
) -> list[nn.Module]:
    """The outermost children of a ``ModuleList`` or ``Sequential`` that have parameters and can be called."""
    blocks = []
    for child in parent.children():
        is_block = isinstance(parent, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
        if is_block and list(child.parameters()) and is_suitable(child):
            blocks.append(child)
        elif child not in excluding:
            blocks += repeated_blocks(child, is_suitable, excluding)
    return blocks


class Training(Configured):
    """Keeps trainable weights in fp32, skips updates that are not finite, and reports slow work to the launcher.

    The mixins for DDP, FSDP2 and DeepSpeed override the methods that depend on the layout.
    """

    #: Whether a checkpoint's optimizer state is matched to the parameters by name, rather than by position.
    restores_state_by_name = False
    #: Whether the last update was skipped, because a gradient was NaN or infinite.
    was_update_skipped = False

    def on_connected(self) -> None:
        #: For each optimizer, the gradient norm that clipping has measured since the last backward pass.
        self._clipping_norms: dict[Optimizer, torch.Tensor] = {}
        super().on_connected()

    def models(self) -> list[nn.Module]:
        """The script's models, without their wrappers."""
        raise NotImplementedError

    def name_of(self, parameter: torch.Tensor) -> str:
        names = (name for model in self.models() for name, each in model.named_parameters() if each is parameter)
        return next(names, f"a parameter of shape {tuple(parameter.shape)}")

    def group_members(self, optimizer: Optimizer) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        names = {parameter: name for model in self.models() for name, parameter in model.named_parameters()}
        return [[names.get(parameter, "") for parameter in group["params"]] for group in optimizer.param_groups]

    @property
    def data_ranks(self) -> int:
        return int(self.world_size) // self.plan.parallel.model_parallel

    @property
    def needs_fp32_weights(self) -> bool:
        """False where the script has asked Lightning for another type, as with ``bf16-true``."""
        return self.precision_name in ("32-true", "bf16-mixed", "16-mixed")

    def convert_weights_to_fp32(self, model: nn.Module) -> None:
        """Convert half-precision weights, since most updates to them would be rounded away."""
        half = [parameter for parameter in model.parameters() if parameter.dtype in _HALF_TYPES]
        is_sharded = any(type(parameter) is not nn.Parameter or hasattr(parameter, "ds_id") for parameter in half)
        if is_sharded or not self.needs_fp32_weights or not any(parameter.requires_grad for parameter in half):
            return
        if self.precision_name == "32-true" and self.owner.is_main:
            message = f"the model's {half[0].dtype} weights are converted to fp32, which is the precision of this job"
            hint = "to compute in half precision, set precision to bf16"
            warnings.warn(f"{message}; {hint}", distcore.DistcoreWarning, stacklevel=2)
        # Frozen weights are converted too, since they may be thawed, and without autocast the types must match.
        for tensor in (*half, *(buffer for buffer in model.buffers() if buffer.dtype in _HALF_TYPES)):
            tensor.grad = None
            tensor.data = tensor.data.float()

    def apply_torch_options(self, model: nn.Module) -> None:
        """Compile the model's repeated blocks, or its children if it has none, when the config sets ``compile``."""
        options = settings.torch_options(self.plan)
        for key in options.keys() - {"compile", "find_unused_parameters"} if self.owner.is_main else ():
            message = f"torch.{key} is ignored, since only strategy.engine() applies it; remove it from the config"
            warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
        if options.get("compile") and not vars(model).get("distcore_is_compiled"):
            vars(model)["distcore_is_compiled"] = True
            # A LightningModule's steps need not call its forward(), but they do call its children.
            children = [child for child in model.children() if list(child.parameters())]
            whole = children if hasattr(model, "training_step") else [model]
            for unit in repeated_blocks(model, lambda block: bool(list(block.children()))) or callable_modules(whole):
                distcore_torch.compile_unit(unit, is_tensor_parallel=self.plan.parallel.model_parallel > 1)

    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        self._clipping_norms.clear()
        return super().backward(*arguments, **keywords)

    def finish_backward(self, optimizers: Iterable[Optimizer]) -> None:
        """Average the gradients that the framework has not averaged."""

    def clip_by_norm(
        self, optimizer: Optimizer, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor | None:
        """Clip as Lightning does, and keep the norm so that the check before the update need not measure it again."""
        norm = gradients.clip_by_norm(gradients.parameters_of([optimizer]), max_norm, norm_type, error_if_nonfinite)
        if norm_type == 2:  # a maximum over the ranks may lose a NaN
            self._clipping_norms[optimizer] = norm
        return norm

    def prepare_update(self, parameters: list[nn.Parameter]) -> None:
        """Make the last corrections to these parameters' gradients, or raise if the update would be wrong."""

    def gradient_norm(self, parameters: list[nn.Parameter]) -> float:
        """The norm of these parameters' gradients. Every rank gets the same number."""
        local = [gradients.local_part(parameter.grad) for parameter in parameters if parameter.grad is not None]
        dense = [each.coalesce().values() if each.is_sparse else each for each in local]
        return float(torch.nn.utils.get_total_norm(dense))

    @functools.cached_property
    def updates(self) -> distcore.UpdateLog:
        return distcore.UpdateLog(self.owner)

    @contextmanager
    def checking_update(self, optimizer: Optimizer, step: int) -> Iterator[None]:
        """Inside this block, ``optimizer.step()`` changes nothing if a gradient is NaN or infinite."""

        def check() -> None:
            parameters = gradients.parameters_of([optimizer])
            self._require_fp32_weights(parameters)
            self.prepare_update(parameters)
            norm = float(self._clipping_norms.pop(optimizer, math.nan))
            if not math.isfinite(norm):  # nothing was clipped, or the script may have repaired the gradients since
                norm = self.gradient_norm(parameters)
            self.was_update_skipped = not math.isfinite(norm)
            if self.was_update_skipped:
                for parameter in parameters:
                    parameter.grad = None  # the optimizer then changes neither the parameter nor its state
            self.updates.add(step, norm)

        def before_step(
            _: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
        ) -> tuple[tuple[Any, ...], dict[str, Any]]:
            if keywords.get("closure") is None:
                check()
                return arguments, keywords
            # The Trainer's closure runs the backward pass, the script's hooks and the clipping.
            return arguments, keywords | {"closure": functools.partial(_call_and_check, keywords["closure"], check)}

        self.was_update_skipped = False
        if (scaler := getattr(getattr(self, self.precision_attribute), "scaler", None)) is not None:
            scale = scaler.get_scale()
            yield  # fp16's scaler skips such an update itself, and then lowers its scale
            self.was_update_skipped = scaler.get_scale() < scale
        elif isinstance(optimizer, torch.optim.LBFGS) or not internals.takes_step_hooks(optimizer):
            yield  # LBFGS recovers from such gradients in its line search
        else:
            with optimizer.register_step_pre_hook(before_step):
                yield

    def _require_fp32_weights(self, parameters: list[nn.Parameter]) -> None:
        half = next((each for each in parameters if each.dtype in _HALF_TYPES and each.grad is not None), None)
        if half is not None and self.needs_fp32_weights:
            raise distcore.DistcoreError(
                f"{self.name_of(half)} is trained in {half.dtype}, which rounds most updates away, since it was frozen "
                "or already sharded when training began; call .float() on it before then, or pass Lightning "
                "precision='bf16-true' to train in that type"
            )

    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        with self.owner.activity("saving"):
            super().save_checkpoint(*arguments, **keywords)

    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        with self.owner.activity("loading"):
            checkpoint: dict[str, Any] = super().load_checkpoint(*arguments, **keywords)
        return checkpoint


def callable_modules(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """These modules, with each container that has no ``forward`` replaced by its contents."""
    return [
        each
        for module in modules
        for each in (callable_modules(module.children()) if type(module).forward is nn.Module.forward else [module])
    ]


def _call_and_check(closure: Callable[[], object], check: Callable[[], None]) -> object:
    loss = closure()
    check()
    return loss
