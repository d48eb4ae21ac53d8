"""An optimizer's parameters, clipping, schedule and state, all of which Paddle keeps private. Paddle 3.0 to 3.3.

``state_dict()`` is public, but its keys are generated names such as ``linear_3.w_0_moment1_0``, which depend on how
many layers the process has made before. They differ between pipeline stages, and after any change to the script.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

import distcore
from distcore_paddle.workarounds import replace


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Every parameter, including those of groups that were added later."""
    entries: list[Any] = optimizer._param_groups or []
    parameters: list[Tensor] = []
    for entry in entries:
        parameters += entry["params"] if isinstance(entry, dict) else [entry]
    return parameters


def scheduler_of(optimizer: Optimizer) -> LRScheduler | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, LRScheduler) else None


def settings_of(optimizer: Optimizer) -> dict[str, object]:
    """The settings that loading would overwrite. Weight decay is not stored, so the script's own applies."""
    scheduler = scheduler_of(optimizer)
    if scheduler is None:
        return {"learning rate": optimizer.get_lr(), "schedule": None}
    return {"learning rate": scheduler.base_lr, "schedule": type(scheduler).__name__}


def rate_of(optimizer: Optimizer, parameter: Tensor) -> float:
    """The learning rate for one parameter, with the factors of its group or its ParamAttr, and AdamW's ``lr_ratio``."""
    rate = optimizer.get_lr() * (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)
    ratio = getattr(optimizer, "_lr_ratio", None)
    return float(rate * ratio(parameter) if ratio else rate)


def step(optimizer: Optimizer) -> None:
    """``step()`` fails on a rank that has no parameters, which must still take part in fleet's clipping."""
    if parameters_of(optimizer):
        optimizer.step()
    elif optimizer._grad_clip is not None:
        optimizer._grad_clip([])


def is_lazy(optimizer: Optimizer) -> bool:
    """Whether it updates only the rows that a sparse gradient has."""
    return any(group.get("lazy_mode") for group in _groups(optimizer)) or getattr(optimizer, "_lazy_mode", False)


def keep_master_weights(optimizer: Optimizer) -> None:
    """Update half-precision parameters through fp32 copies, where the optimizer can."""
    if hasattr(optimizer, "_multi_precision"):
        replace(optimizer, "_multi_precision", True)


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    entries: list[Any] = optimizer._param_groups or []
    return [entry for entry in entries if isinstance(entry, dict)]


def _own_clips(optimizer: Optimizer) -> list[object]:
    clips = [group.get("grad_clip") for group in _groups(optimizer)] or [optimizer._grad_clip]
    return [clip for clip in clips if clip is not None]


def _set_clip(optimizer: Optimizer, clip: paddle.nn.ClipGradByGlobalNorm | None) -> None:
    replace(optimizer, "_grad_clip", clip)
    optimizer._default_dict["grad_clip"] = clip
    for group in _groups(optimizer):
        group["grad_clip"] = clip


def _refuse_another_clip(optimizer: Optimizer, norm: float) -> None:
    for clip in _own_clips(optimizer):
        if not (isinstance(clip, paddle.nn.ClipGradByGlobalNorm) and clip.clip_norm == norm):
            message = f"gradient_clipping is {norm}, but the optimizer has a grad_clip of its own"
            finding = distcore.Finding.error("conflicting-keys", "gradient_clipping", message, "remove one of them")
            raise distcore.ConfigError(finding)


def set_clipping(optimizer: Optimizer, norm: float) -> None:
    """Make the optimizer clip by itself. Paddle accepts clipping only when an optimizer is made."""
    _refuse_another_clip(optimizer, norm)
    if len(_groups(optimizer)) > 1:
        message = "Paddle clips each group of parameters by itself, so there is no global norm"
        hint = "use strategy.engine(), or give the optimizer one list of parameters"
        raise distcore.ConfigError.of("gradient_clipping", message, hint, code="unsupported-model")
    _set_clip(optimizer, paddle.nn.ClipGradByGlobalNorm(norm))


@contextlib.contextmanager
def clipping_suspended(optimizer: Optimizer) -> Iterator[None]:
    """For a step in which the caller clips the gradients, on an optimizer that ``set_clipping`` has set up."""
    clip = optimizer._grad_clip
    _set_clip(optimizer, None)
    try:
        yield
    finally:
        _set_clip(optimizer, clip)


def take_over_clipping(optimizers: Sequence[Optimizer], norm: float | None, is_split: bool) -> float | None:
    """Return the global norm that the caller must clip to, and stop the optimizer from doing so as well.

    ``is_split`` says that each rank updates only some parameters, so that the optimizer's own norm would be wrong.
    """
    if norm is not None:
        for optimizer in optimizers:
            _refuse_another_clip(optimizer, norm)
    else:
        own = [clip for optimizer in optimizers for clip in _own_clips(optimizer)]
        clips = [clip for clip in own if isinstance(clip, paddle.nn.ClipGradByGlobalNorm)]
        if not (clips and is_split):
            return None
        if len(optimizers) > 1 or len(_groups(optimizers[0])) > 1:
            message = "ClipGradByGlobalNorm clips each group of parameters by itself, and the ranks split those groups"
            hint = "remove grad_clip, and set gradient_clipping in the config"
            raise distcore.ConfigError.of("make_optimizer", message, hint, code="unsupported-model")
        norm = clips[0].clip_norm
    for optimizer in optimizers:
        _set_clip(optimizer, None)
    return norm


def stand_in(parameter: Tensor, values: NDArray[Any]) -> Tensor:
    """A parameter with other values, to which an optimizer gives the same settings."""
    small: Tensor = paddle.base.framework.EagerParamBase.from_tensor(paddle.to_tensor(values), name=parameter.name)
    vars(small).update(vars(parameter))
    small.stop_gradient = False
    return small


def own_state(optimizer: Optimizer) -> dict[str, Any]:
    """What a subclass adds to Paddle's ``state_dict``."""
    if type(optimizer).state_dict is Optimizer.state_dict:
        return {}
    standard = Optimizer.state_dict(optimizer)
    return {key: value for key, value in optimizer.state_dict().items() if key not in standard}


def set_own_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    if state:
        optimizer.set_state_dict({**optimizer.state_dict(), **state})
        replace(optimizer, "_accumulators_holder", {})  # or each new accumulator would be looked for in it


def state_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The parameter's accumulators by their kind, such as ``moment1``."""
    accumulators = optimizer._accumulators.items()
    return {kind: by_name[parameter.name] for kind, by_name in accumulators if parameter.name in by_name}


def set_state(optimizer: Optimizer, parameter: Tensor, state: Mapping[str, Tensor]) -> None:
    """Replace the parameter's accumulators. The optimizer makes any that are missing at its next step."""
    current = state_of(optimizer, parameter)
    for kind in current.keys() - state.keys():
        del optimizer._accumulators[kind][parameter.name]
        optimizer._already_create_accumulator.discard(parameter.name)
    for kind, value in state.items():
        if kind in current:
            current[kind].set_value(value)
        else:
            value.name = paddle.utils.unique_name.generate(f"{parameter.name}_{kind}")
            optimizer._accumulators[kind][parameter.name] = value
