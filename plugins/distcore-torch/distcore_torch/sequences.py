"""Attention over sequences whose tokens are divided between ranks.

Outside attention, a rank has every head of some tokens. For attention, it exchanges them for some heads of every token,
so that any attention function runs unchanged, with its own masks and kernels.

Each operation here has its true gradient for the sum of the ranks' losses. The ranks all compute the same loss, so
their parameters' gradients are to be averaged, exactly like those of data ranks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.nn import functional

import distcore

#: Takes a query, a key and a value of the shape (batch, heads, tokens, features), and returns that shape.
Attention = Callable[..., torch.Tensor]


def attend(
    attention: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *arguments: Any, **keywords: Any
) -> torch.Tensor:
    """Return ``attention(query, key, value, ...)``, also where ``parallel.context_parallel`` has split the tokens.

    ``attention`` is given every token, and this rank's share of the heads. So whatever depends on a token's place,
    such as a mask or a rotary embedding, belongs inside it.

    Args:
        attention: A function such as ``torch.nn.functional.scaled_dot_product_attention``.
        query: Of the shape (batch, heads, tokens, features), which the result has too.
        key: Likewise. It may have fewer heads, each of which serves a group of queries.
        value: Like ``key``.
        *arguments: Passed on. A mask or bias of the shape (batch, heads, tokens, tokens) is cut to this rank's heads.
        **keywords: Likewise.
    """
    if _current is None:
        return attention(query, key, value, *arguments, **keywords)
    output: torch.Tensor = _attend_uncompiled(attention, query, key, value, *arguments, **keywords)
    return output


@torch.compiler.disable  # type: ignore[untyped-decorator]  # or each new length would be compiled again
def _attend_uncompiled(*arguments: Any, **keywords: Any) -> torch.Tensor:
    assert _current is not None
    return _current.attend(*arguments, **keywords)


class Attender(Protocol):
    """What ``attend`` hands its call to."""

    def attend(
        self, attention: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, /, *rest: Any
    ) -> torch.Tensor: ...


#: Set while a layer runs on a share of the tokens. It is not thread-local, since autograd's threads recompute layers.
_current: Attender | None = None


def current() -> Attender | None:
    return _current


def set_current(attender: Attender | None) -> None:
    global _current
    _current = attender


@contextmanager
def attending_through(attender: Attender | None) -> Iterator[None]:
    outer = _current
    set_current(attender)
    try:
        yield
    finally:
        set_current(outer)


@dataclass(frozen=True)
class TokenSplit:
    """Rows of ``length`` tokens, of which each rank of ``group`` has a run. Tokens are a tensor's second dimension."""

    group: dist.ProcessGroup
    length: int

    @property
    def share(self) -> int:
        """The tokens on each rank. The last ranks fill up with copies, which attention never sees."""
        return math.ceil(self.length / self.group.size())

    def own_tokens(self, whole: torch.Tensor) -> torch.Tensor:
        start = self.group.rank() * self.share
        places = torch.arange(start, start + self.share, device=whole.device)
        return whole.index_select(1, places.clamp(max=self.length - 1))

    def all_tokens(self, own: torch.Tensor) -> torch.Tensor:
        whole: torch.Tensor = _JoinTokens.apply(own, self)
        return whole

    def own_heads(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return tensor.chunk(self.group.size(), dim)[self.group.rank()]

    def attend(
        self,
        attention: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> torch.Tensor:
        ranks = self.group.size()
        if any(tensor.ndim != 4 or tensor.shape[2] != self.share for tensor in (query, key, value)):
            raise distcore.DistcoreError(
                f"with parallel.context_parallel, attention takes (batch, heads, tokens, features), and this rank has "
                f"{self.share} tokens; but the query is {tuple(query.shape)} and the key is {tuple(key.shape)}"
            )
        heads = query.shape[1]
        require_shared_heads(heads, ranks)

        def cut(argument: object) -> object:
            if isinstance(argument, torch.Tensor) and argument.ndim == 4 and argument.shape[1] == heads:
                return self.own_heads(argument, 1)
            return argument

        inputs = self._to_heads(query, key, value)
        output = attention(*inputs, *map(cut, arguments), **{name: cut(given) for name, given in keywords.items()})
        return self._to_tokens(output)

    def _to_heads(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """From all heads of this rank's tokens, to this rank's heads of all tokens, in one exchange if possible."""
        if len({(tensor.dtype, tensor.shape[0], tensor.shape[3]) for tensor in tensors}) > 1:
            return [self._to_heads(tensor)[0] for tensor in tensors]
        parts = [self._by_receiver(tensor) for tensor in tensors]
        received: torch.Tensor = _AllToAll.apply(torch.cat(parts, 3), self.group)
        whole = received.flatten(0, 1)[: self.length]
        return [part.permute(1, 2, 0, 3) for part in whole.split([part.shape[3] for part in parts], 2)]

    def _by_receiver(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of the shape (rank, token, batch, head, feature)."""
        ranks = self.group.size()
        repeats = ranks // math.gcd(tensor.shape[1], ranks)
        if repeats > 1:  # grouped queries on several ranks need the same key
            tensor = tensor.repeat_interleave(repeats, 1)
        by_rank: torch.Tensor = tensor.unflatten(1, (ranks, -1))
        return by_rank.permute(1, 3, 0, 2, 4)

    def _to_tokens(self, tensor: torch.Tensor) -> torch.Tensor:
        ranks = self.group.size()
        sent = tensor.permute(2, 0, 1, 3)
        missing = ranks * self.share - self.length
        if missing:
            sent = functional.pad(sent, (0, 0, 0, 0, 0, 0, 0, missing))
        received: torch.Tensor = _AllToAll.apply(sent.unflatten(0, (ranks, -1)), self.group)
        return received.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


def require_shared_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        message = f"{ranks} ranks cannot share {heads} attention heads evenly"
        finding = distcore.Finding.error(
            "unsupported-setting", "parallel.context_parallel", message, f"use a divisor of {heads}"
        )
        raise distcore.ConfigError(finding)


def sum_over(group: dist.ProcessGroup, number: torch.Tensor) -> torch.Tensor:
    """The sum of the ranks' numbers, with its gradient."""
    numbers: torch.Tensor = _AllToAll.apply(number.detach().expand(group.size()), group)
    # Every rank's loss has the same gradient for the sum, so there is no need to exchange those.
    return numbers.sum() + group.size() * (number - number.detach())


class _JoinTokens(torch.autograd.Function):
    """Gathers the ranks' tokens. Whole rows are large, so it copies them no more often than it must."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, split: TokenSplit) -> torch.Tensor:
        context.split = split
        shares = own.new_empty(split.group.size(), *own.shape)
        dist.all_gather(list(shares), own.contiguous(), split.group)
        whole = shares.movedim(0, 1).flatten(1, 2)[:, : split.length]
        return whole.contiguous().detach()  # FSDP2 warns of a unit that returns a view

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        split = context.split
        missing = split.group.size() * split.share - split.length
        if missing:
            gradient = functional.pad(gradient, (0, 0) * (gradient.ndim - 2) + (0, missing))
        shares = [share.contiguous() for share in gradient.split(split.share, 1)]
        own = torch.empty_like(shares[0])
        dist.reduce_scatter(own, shares, group=split.group)
        return own, None


class _AllToAll(torch.autograd.Function):
    """Sends each entry of the first dimension to the rank of that number. It is its own inverse."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        context.group = group
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradient, context.group), None
