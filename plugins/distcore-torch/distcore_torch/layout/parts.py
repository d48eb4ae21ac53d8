"""The parts of a model that the keywords of ``strategy.engine`` name."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distcore
from distcore_torch import internals
from distcore_torch.guards.buffers import preserved_buffers
from distcore_torch.layout import compiling

if TYPE_CHECKING:
    from torch.distributed.tensor.parallel import ParallelStyle

ModelSource = nn.Module | Callable[[], nn.Module]
Classes = type | str | Iterable[type | str]
Layers = Iterable[Callable[..., object] | str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """The keywords of ``strategy.engine`` that name parts of the model: what to shard, recompute, split and stage."""

    units: Classes | None = None
    recompute: bool | Classes = False
    tensor_plan: Mapping[str, str | ParallelStyle] | None = None
    stages: Layers | Callable[[Any], Layers] | None = None

    def find_units(self, model: nn.Module) -> list[nn.Module]:
        """The submodules to shard one by one, the innermost first."""
        if self.units is not None:
            return _instances(model, self.units, "units")
        # Transformers shares this list within a model family, so it may name classes that this model lacks.
        return _instances(model, getattr(model, "_no_split_modules", None) or (), None)

    def apply_compile(self, model: nn.Module, *, is_tensor_parallel: bool = False) -> None:
        """Compile each unit in place, or the whole model if it has no units. Call it before ``apply_recompute``."""
        for unit in self.find_units(model) or [model]:
            compiling.compile_unit(unit, is_tensor_parallel=is_tensor_parallel)
        compiling.compile_losses(model)

    def apply_recompute(self, model: nn.Module) -> None:
        """Make the chosen submodules drop their activations. No name in the model changes."""
        if self.recompute is False:
            return
        modules = self.find_units(model) if self.recompute is True else _instances(model, self.recompute, "recompute")
        if not modules:
            raise distcore.ConfigError.of(
                "recompute", "the model has no units to recompute", "pass units=, or module classes as recompute="
            )
        for module in modules:
            norms = [inner for inner in module.modules() if getattr(inner, "track_running_stats", False)]
            recomputing = functools.partial(_recomputing, module.forward, norms)
            module.forward = functools.partial(compiling.without_empty_cache, recomputing)

    def split(self, model: nn.Module, count: int) -> list[Stage]:
        """Split the model into ``count`` stages, with about as many parameters in each."""
        if self.stages is None and type(model).forward is not nn.Sequential.forward:
            hint = "pass stages=, a function from the model to its layers in the order in which they run"
            raise distcore.ConfigError.of(
                "stages", f"a pipeline needs to know the layers of {type(model).__name__}", hint
            )
        given: Any = model if self.stages is None else self.stages
        modules = dict(model.named_modules(remove_duplicate=False))
        layers: list[Any] = list(given if isinstance(given, Iterable) else given(model))
        layers = [internals.without_wrapper_names(layer) if isinstance(layer, str) else layer for layer in layers]
        layers = [modules.get(layer, layer) if isinstance(layer, str) else layer for layer in layers]
        for layer in layers:
            if not callable(layer):
                message = f"{str(layer)!r} is neither a layer nor the name of one"
                raise distcore.ConfigError.of("stages", message, distcore.did_you_mean(str(layer), modules))
        if len(layers) < count:
            message = f"{len(layers)} layers cannot fill {count} stages"
            raise distcore.ConfigError.of(
                "stages", message, f"list more, or set parallel.pipeline_stage to {len(layers)}"
            )
        sizes = [sum(parameter.numel() for parameter in Stage([layer]).parameters()) for layer in layers]
        edges = balance(sizes, count)
        stages = [Stage(layers[start:stop], is_first=start == 0) for start, stop in itertools.pairwise(edges)]
        staged = {id(parameter) for stage in stages for parameter in stage.parameters()}
        for name, parameter in model.named_parameters():
            if id(parameter) not in staged:
                message = f"no layer holds the parameter {name}"
                raise distcore.ConfigError.of("stages", message, "make the module that holds it a layer")
        if staged - {id(parameter) for parameter in model.parameters()}:
            raise distcore.ConfigError.of(
                "stages", "a layer has parameters that the model lacks", "build layers from the model's submodules"
            )
        return stages


class Stage(nn.Module):
    """Consecutive layers. The model's first layer gets the model's arguments, and each other the previous result."""

    def __init__(self, layers: Sequence[Callable[..., object]], is_first: bool = False) -> None:
        super().__init__()
        self.held = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))
        self._layers = tuple(layers)
        self._is_first = is_first
        first_layer = layers[0]
        while isinstance(first_layer, nn.Sequential) and len(first_layer):
            first_layer = first_layer[0]
        self._begins_in_place = getattr(first_layer, "inplace", False)

    def forward(self, *inputs: torch.Tensor) -> object:
        first, *others = self._layers
        if self._begins_in_place:  # what a stage receives is a leaf, which autograd does not let it change
            inputs = tuple(tensor.clone() for tensor in inputs)
        value = first(*inputs) if self._is_first or len(inputs) == 1 else first(inputs)
        for layer in others:
            value = layer(value)
        return value


def _recomputing(
    forward: Callable[..., object], norms: Sequence[nn.Module], /, *arguments: object, **keywords: Any
) -> object:
    """The second run leaves the running statistics of ``norms`` alone."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    contexts: dict[str, Any] = {"context_fn": lambda: (nullcontext(), preserved_buffers(norms))} if norms else {}
    return checkpoint(forward, *arguments, use_reentrant=False, **contexts, **keywords)


def _instances(model: nn.Module, classes: Classes, key: str | None) -> list[nn.Module]:
    wanted = [classes] if isinstance(classes, type | str) else list(classes)

    def matches(module: nn.Module, cls: type | str) -> bool:
        return any(base is cls or base.__name__ == cls for base in type(module).__mro__)

    for cls in wanted:
        if key and not any(matches(module, cls) for module in model.modules()):
            name = getattr(cls, "__name__", str(cls))
            present = {type(module).__name__ for module in model.modules()}
            raise distcore.ConfigError.of(
                key, f"the model has no module of the class {name}", distcore.did_you_mean(name, present)
            )
    found = [module for module in model.modules() if any(matches(module, cls) for cls in wanted)]
    return [module for module in reversed(found) if module is not model]


def balance(sizes: Sequence[int], count: int) -> list[int]:
    """Return the indices at which to cut ``sizes`` into ``count`` parts that are nearly equal, and not empty."""
    totals = [0, *itertools.accumulate(sizes)]
    edges = [0]
    for stage in range(1, count):
        places = range(edges[-1] + 1, len(sizes) - (count - stage) + 1)
        misses = {place: abs(totals[place] * count - totals[-1] * stage) for place in reversed(places)}
        edges.append(min(misses, key=misses.__getitem__))  # of equally good places, the last
    return [*edges, len(sizes)]
