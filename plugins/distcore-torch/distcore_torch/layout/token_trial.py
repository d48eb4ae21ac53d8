"""Try whether a layer can run on a share of a row: outside attention, no token may depend on another, or on its place.

The layer is run on two short windows of random tokens, one of them a token later than the other, with its attention
left out. The tokens that both windows have must give the same queries, keys, values and output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import nn

from distcore_torch import sequences
from distcore_torch.huggingface.models import refuse

#: With fewer, the windows would have no token in common.
FEWEST_TOKENS = 3
_MOST_TOKENS = 9
#: Takes a layer's input, and returns the layer's output for that window of its tokens.
Run = Callable[[torch.Tensor, slice], object]


class _ReachedAttention(Exception):
    """Ends a trial early."""


class _Recorder:
    """Stands in for attention, and keeps what it is given, with the tokens as the second dimension."""

    def __init__(self, stops: bool) -> None:
        self._stops = stops
        self.tensors: list[torch.Tensor] = []

    def attend(
        self, _: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, /, *rest: Any, **keywords: Any
    ) -> torch.Tensor:
        self.tensors += [tensor.transpose(1, 2) for tensor in (query, key, value)]
        if self._stops:
            raise _ReachedAttention
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1)


def require_independent_tokens(
    layer: nn.Module, name: str, run: Run, like: torch.Tensor, length: int, only_until_attention: bool
) -> None:
    """Refuse a layer that fails the trial. Every rank comes to the same verdict.

    Args:
        layer: The layer, with its weights gathered.
        name: Its name in the model.
        run: Calls it, with the other arguments of a real call.
        like: That call's input.
        length: The number of tokens in that call's whole rows.
        only_until_attention: Whether to end each run at the first attention.
    """
    count = min(length, _MOST_TOKENS)
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(like.shape[0], count, like.shape[2], generator=generator, device="cpu").to(like)
    try:
        with torch.no_grad(), _in_eval_mode(layer):
            earlier = _results(run, states, slice(0, count - 1), only_until_attention)
            later = _results(run, states, slice(1, count), only_until_attention)
    except (RuntimeError, IndexError, ValueError) as error:
        _refuse(layer, name, f"cannot run on a part of a row ({error})")
    is_coarse = (
        like.itemsize < 4
        or torch.is_autocast_enabled(like.device.type)
        or torch.get_float32_matmul_precision() != "highest"
    )
    tolerance = 3e-2 if is_coarse else 1e-4
    for first, second in zip(earlier, later, strict=True):
        if first.shape[1] != count - 1:
            _refuse(layer, name, "does not give its attention (batch, heads, tokens, features)")
        if (first[:, 1:] - second[:, :-1]).abs().max() > tolerance * first.abs().max():
            _refuse(layer, name, "mixes tokens, or uses their places, outside the attention function")
    if any(isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm) for module in layer.modules()):
        _refuse(layer, name, "mixes tokens in a batch normalisation")  # which eval mode hides


def _results(run: Run, states: torch.Tensor, window: slice, only_until_attention: bool) -> list[torch.Tensor]:
    recorder = _Recorder(only_until_attention)
    with sequences.attending_through(recorder), suppress(_ReachedAttention):
        output: Any = run(states.clone(), window)
        recorder.tensors.append(output if isinstance(output, torch.Tensor) else output[0])
    return recorder.tensors


@contextmanager
def _in_eval_mode(layer: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in layer.modules()}
    layer.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def _refuse(layer: nn.Module, name: str, problem: str) -> NoReturn:
    hint = (
        "remove it; or in a model of your own, call distcore_torch.attend(), and apply masks and rotary embeddings "
        "inside the function that you pass to it"
    )
    refuse("parallel.context_parallel", f"{name} ({type(layer).__name__}) {problem}", hint)
