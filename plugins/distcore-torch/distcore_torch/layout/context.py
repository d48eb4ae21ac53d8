"""Context parallelism: a model's layers run on this rank's share of each row's tokens.

The tokens are cut before the first layer and joined after the last. The rest of the model and the loss function see
whole rows, so a script needs no change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_torch import internals, sequences
from distcore_torch.huggingface import context, last_states
from distcore_torch.huggingface.models import outermost_transformer, refuse
from distcore_torch.layout import token_trial
from distcore_torch.sequences import TokenSplit

Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_data_ranks(layout: distcore.Layout) -> distcore.Layout | None:
    """The layout with its context ranks counted among ``shard``, the axis before them; None if it has none.

    To the weights, they are data ranks: they share the state, and their gradients are averaged.
    """
    if layout.size("context") == 1:
        return None
    sizes = dict(zip(layout.axes, layout.shape, strict=True))
    sizes["shard"] *= sizes.pop("context")
    return distcore.Layout(axes=tuple(sizes), shape=tuple(sizes.values()))


def split_tokens(
    model: nn.Module,
    stage: nn.Module,
    units: Sequence[nn.Module],
    group: dist.ProcessGroup,
    tensor_ranks: int,
    has_values: bool,
) -> None:
    """Divide the tokens in a model's layers between the ranks of ``group``. Call it before compiling or sharding.

    Args:
        model: A model that is or holds a Transformers model, or one that calls ``attend``.
        stage: The part of it that this rank runs.
        units: Its units, which in a model of the user's own are the layers.
        group: The ranks that get the same rows.
        tensor_ranks: The number of ranks between which tensor parallelism divides the heads.
        has_values: Whether tensors have values, without which no layer can be tried.
    """
    transformer = outermost_transformer(model)
    held = set(stage.modules())
    if transformer is None:
        layers = [layer for layer in _outermost(model, units) if layer in held]
        _LayerStack(model, layers, group, has_values)
        return

    decoder = context.prepare(transformer, group, tensor_ranks)
    layers = [layer for layer in decoder.layers if layer in held]
    norm = context.final_norm(decoder)
    stack = _DecoderStack(model, layers, group, has_values, last=norm if norm in held else None)
    states = last_states.LastStates(group, [decoder.module] if norm is None else [decoder.module, norm])
    last_states.OF_MODEL[transformer] = states
    if norm in held:
        stack.join_tokens = states.join
    decoder.module.register_forward_pre_hook(torch.compiler.disable(stack.before_decoder), with_kwargs=True)
    decoder.module.register_forward_hook(torch.compiler.disable(stack.after_decoder))


def _outermost(model: nn.Module, units: Sequence[nn.Module]) -> list[nn.Module]:
    """The units that lie in no other, in the model's order."""
    if not units:
        message = f"{type(model).__name__} does not say which modules are its layers"
        hint = "pass their class as units=, and call distcore_torch.attend() for their attention"
        refuse("parallel.context_parallel", message, hint)
    inner = {module for unit in units for module in unit.modules() if module is not unit}
    return [module for module in model.modules() if module in units and module not in inner]


class _LayerStack:
    """The hooks on layers that run in turn, each of which takes and returns (batch, tokens, features) first.

    Args:
        model: The model, whose names are used in messages.
        layers: The layers, in order.
        group: The ranks that divide the tokens.
        has_values: Whether each kind of layer can be tried before its first use.
        last: The module after which to join the tokens, if it is not the last layer.
    """

    #: Whether a trial of a layer ends at its attention.
    _tries_only_until_attention = False

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        group: dist.ProcessGroup,
        has_values: bool,
        last: nn.Module | None = None,
    ) -> None:
        self._group = group
        #: Gives what the model goes on with, after the layers.
        self.join_tokens: Callable[[torch.Tensor, TokenSplit], torch.Tensor] = lambda own, split: split.all_tokens(own)
        self._is_wanted = True
        #: How the tokens of the current pass are divided; None where they are not.
        self._split: TokenSplit | None = None
        self._inside_layer = ExitStack()
        self._has_dropout = any(_has_dropout(module) for layer in layers for module in layer.modules())
        names = {module: name for name, module in model.named_modules()}
        #: The first layer of each kind, with its name and its forward method as it is before compiling.
        self._untried = {layer: (names[layer], layer.forward) for layer in _one_of_each_kind(layers) if has_values}
        untraced = torch.compiler.disable
        for layer in layers:
            layer.register_forward_pre_hook(untraced(partial(self._before_layer, layer is layers[0])), with_kwargs=True)
            layer.register_forward_hook(untraced(self._after_layer), always_call=True)
        if layers:
            (layers[-1] if last is None else last).register_forward_hook(untraced(self._join))

    def _cut(self, layer: nn.Module, call: Call, length: int, cut: Callable[[torch.Tensor], torch.Tensor]) -> Call:
        """Apply ``cut`` to the arguments that have ``length`` tokens."""
        (states, *others), keywords = call
        return (cut(states) if states.shape[1] == length else states, *others), keywords

    def _before_layer(
        self, is_first: bool, layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Call | None:
        if not arguments and "hidden_states" in keywords:
            keywords = dict(keywords)
            arguments = (keywords.pop("hidden_states"),)
        states = arguments[0] if arguments else None
        if not isinstance(states, torch.Tensor) or states.ndim != 3:
            message = f"the first argument of {type(layer).__name__} is not a tensor of (batch, tokens, features)"
            refuse("parallel.context_parallel", message, "pass only the class of the model's blocks as units=")
        if is_first:
            is_split = self._is_wanted and states.shape[1] >= token_trial.FEWEST_TOKENS
            self._split = TokenSplit(self._group, states.shape[1]) if is_split else None
        split = self._split
        self._inside_layer.enter_context(sequences.attending_through(split))
        if split is None:
            return None
        if layer in self._untried:
            self._try(layer, (arguments, keywords), split.length)
        if is_first and states.requires_grad:
            states.register_hook(lambda _: sequences.set_current(None))
        if self._has_dropout and layer.training:
            self._draw_own_numbers(states.device)
        return self._cut(layer, (arguments, keywords), split.length, split.own_tokens)

    def _try(self, layer: nn.Module, call: Call, length: int) -> None:
        name, forward = self._untried[layer]
        (states, *others), keywords = call

        def run(trial_states: torch.Tensor, window: slice) -> object:
            arguments, cut = self._cut(layer, ((trial_states, *others), keywords), length, lambda full: full[:, window])
            return forward(trial_states[:, window], *arguments[1:], **cut)

        token_trial.require_independent_tokens(layer, name, run, states, length, self._tries_only_until_attention)
        del self._untried[layer]

    def _draw_own_numbers(self, device: torch.device) -> None:
        """The ranks' generators are alike, which would give every share of a row the same dropout mask."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        devices = [] if device.type == "cpu" else [device]
        self._inside_layer.enter_context(torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"))
        torch.manual_seed(seed + self._group.rank())

    def _after_layer(self, layer: nn.Module, arguments: object, output: Any) -> None:
        self._inside_layer.close()
        if self._split is not None and output is not None:
            self._resume_in_backward(_states_in(output), self._split)

    def _join(self, module: nn.Module, arguments: object, output: Any) -> object:
        split = self._split
        states = _states_in(output)
        if split is None or states.shape[1] != split.share:
            return None
        whole = self.join_tokens(states, split)
        return whole if output is states else (whole, *output[1:])

    def _resume_in_backward(self, tensor: torch.Tensor, split: TokenSplit) -> None:
        """Checkpointing runs a layer, or any part of it, again; perhaps after a later pass of another length."""

        def resume(_: torch.Tensor) -> None:
            self._split = split
            sequences.set_current(split)
            internals.after_backward(partial(sequences.set_current, None))

        if tensor.requires_grad:
            tensor.register_hook(resume)


class _DecoderStack(_LayerStack):
    """The hooks on a Transformers decoder, whose layers also take each token's position."""

    # What follows may be a router, in which rounding alone can choose other experts.
    _tries_only_until_attention = True

    def before_decoder(self, decoder: nn.Module, arguments: tuple[object, ...], keywords: Mapping[str, Any]) -> None:
        self._split = None
        self._is_wanted = context.can_split(decoder, arguments, keywords)

    def after_decoder(self, decoder: nn.Module, arguments: object, output: Any) -> None:
        self._is_wanted = True
        if self._split is not None:
            context.join_outputs(output, self._split)
            self._resume_in_backward(output[0], self._split)  # under reentrant checkpointing, layers record no graph

    def _cut(self, layer: nn.Module, call: Call, length: int, cut: Callable[[torch.Tensor], torch.Tensor]) -> Call:
        return context.cut_arguments(layer, *call, length, cut)


def _states_in(output: Any) -> torch.Tensor:
    states: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return states


def _one_of_each_kind(layers: Sequence[nn.Module]) -> list[nn.Module]:
    kinds = {tuple(type(module) for module in layer.modules()): layer for layer in reversed(layers)}
    return list(kinds.values())


def _has_dropout(module: nn.Module) -> bool:
    rates = [value for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
    return any(rates) or (isinstance(module, nn.Dropout) and module.p > 0)
