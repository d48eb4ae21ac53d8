"""Cut a Transformers model into pipeline stages along its own ``pp_plan``.

Every stage runs the model's own forward pass on the batch, with the other stages' modules left out. So the masks,
positions, sliding windows and scales are the model's own, and only the hidden states travel.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import nn

import distcore
from distcore_torch.huggingface.models import refuse, replaced

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: The arguments and keywords of one call of the model.
Call = tuple[tuple[object, ...], dict[str, object]]
_ONCE = "in a pipeline, the loss function must call the model exactly once"
_RECORDED_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class _Finished(BaseException):
    """Ends a call of the model early, past any ``except Exception`` in the loss function."""


def split(
    model: nn.Module, transformer: PreTrainedModel, count: int, balance: Callable[[Sequence[int], int], list[int]]
) -> list[ModelStage]:
    """Return ``count`` stages of ``model``, which is or wraps ``transformer``. ``balance`` chooses the cuts."""
    plan = getattr(transformer, "pp_plan", None) or {}
    modules = {name: module for name, module in transformer.named_modules() if name in plan}
    stacks = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    if len(stacks) != 1:
        _refuse(transformer, "does not name one list of layers")
    if len(plan[stacks[0]][1]) != 1:
        _refuse(transformer, f"has {stacks[0]} pass on more than the hidden states")
    covered = {parameter for module in modules.values() for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter not in covered:
            _refuse(transformer, f"does not cover {name}")
    # The plan lists the base model's modules in the order in which they run, but it lists the head ahead of them.
    names = sorted((name for name in plan if name in modules), key=lambda name: "." not in name and "." in stacks[0])
    position = names.index(stacks[0])
    groups = [[f"{stacks[0]}.{name}"] for name, _ in modules[stacks[0]].named_children()]
    layers = [group[0] for group in groups]
    if len(layers) < count:
        message = f"the {len(layers)} layers of {type(transformer).__name__} cannot fill {count} stages"
        refuse("parallel.pipeline_stage", message, f"set it to {len(layers)} or less")
    groups[0][:0] = names[:position]
    groups[-1] += names[position + 1 :]
    sizes = [sum(_size_of(transformer.get_submodule(name)) for name in group) for group in groups]
    return [
        ModelStage(model, transformer, list(itertools.chain(*groups[start:stop])), names[:position], layers)
        for start, stop in itertools.pairwise(balance(sizes, count))
    ]


def _refuse(transformer: PreTrainedModel, problem: str) -> NoReturn:
    message = f"the pp_plan of {type(transformer).__name__} {problem}"
    refuse("parallel.pipeline_stage", message, "pass stages=, or shard the model with parallel.zero_stage: 3")


class ModelStage(nn.Module):
    """A stage with some of the ``layers``. The first also has the modules ``before`` them, and the last those after."""

    def __init__(
        self, model: nn.Module, transformer: PreTrainedModel, own: list[str], before: list[str], layers: list[str]
    ) -> None:
        super().__init__()
        self.held = nn.ModuleList(map(transformer.get_submodule, own))
        self._models = model, transformer  # in a tuple, since they are no submodules of the stage
        indices = [index for index, name in enumerate(layers) if name in own]
        self._first = layers[indices[0]]
        self._next = layers[indices[-1] + 1 :][:1]
        earlier = [*before, *layers[: indices[0]]] if indices[0] else []
        self._earlier = [name for name in earlier if _size_of(transformer.get_submodule(name)) > 0]
        #: Whether the model is being called as this stage.
        self.is_running = False

    def call_in(self, loss_function: Callable[[], object]) -> Call:
        """Return the arguments with which ``loss_function`` calls the model, without running the model."""

        def stop(_: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]) -> NoReturn:
            raise _Finished(arguments, keywords)

        try:
            with self._models[0].register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
                loss_function()
        except _Finished as call:
            self._check_outputs(call.args[1])
            return call.args[0], call.args[1]
        raise distcore.DistcoreError(_ONCE)

    def _check_outputs(self, keywords: Mapping[str, object]) -> None:
        for key in _RECORDED_OUTPUTS:
            if keywords.get(key, getattr(self._models[1].config, key, False)):
                message = f"{key} needs every layer's results, and a stage has only its own"
                refuse("parallel.pipeline_stage", message, f"pass {key}=False, or use parallel.zero_stage: 3")

    def forward(self, calling_model: Callable[[], object], *received: torch.Tensor) -> object:
        """Return ``calling_model()`` on the last stage, and on the others the input of the next stage's first layer."""
        transformer = self._models[1]
        calls: dict[str, Callable[..., object]] = {
            name: partial(self._skip, name, transformer.get_submodule(name)) for name in self._earlier
        }
        calls[self._first] = partial(self._enter, transformer.get_submodule(self._first), received)
        calls.update(dict.fromkeys(self._next, _leave))
        self.is_running = True
        self._has_entered = False
        try:
            with replaced(transformer, calls):
                return calling_model()
        except _Finished as call:
            return call.args[0].contiguous()
        finally:
            self.is_running = False

    def _skip(self, name: str, module: nn.Module, first: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        """Return a tensor like the output of an earlier stage's module. Its values must not be used."""
        if first.is_floating_point():
            return first
        weight = next(module.parameters())
        is_training = torch.is_grad_enabled()
        width = getattr(module, "embedding_dim", None) or self._models[1].config.get_text_config().hidden_size
        dtype = next((parameter.dtype for parameter in self.parameters() if parameter.ndim > 1), weight.dtype)
        unknown = torch.full((), torch.nan, dtype=dtype, device=first.device, requires_grad=is_training)
        if is_training:
            unknown.register_hook(lambda _: _refuse(self._models[1], f"does not say that later layers use {name}"))
        return unknown.expand(*first.shape, width).clone()

    def _enter(
        self, layer: nn.Module, received: Sequence[torch.Tensor], hidden: object, *rest: object, **named: object
    ) -> object:
        if self._has_entered:
            raise distcore.DistcoreError(_ONCE)
        self._has_entered = True
        output = layer(received[0].clone() if received else hidden, *rest, **named)
        if not isinstance(output, torch.Tensor):
            _refuse(self._models[1], f"does not say that {self._first} returns more than the hidden states")
        return output


def _leave(hidden: torch.Tensor, *_: object, **__: object) -> NoReturn:
    raise _Finished(hidden)


def _size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
