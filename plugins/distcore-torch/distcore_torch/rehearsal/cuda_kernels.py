"""Make a CPU allocate as CUDA does, where the two choose different kernels: attention, dropout and autocast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from distcore_torch.dtensors import is_dtensor
from distcore_torch.rehearsal import internals

#: What autocast runs in fp32 on CUDA and not on a CPU, from "CUDA Ops that can autocast to float32" in torch's docs.
_IN_FP32 = (
    *("layer_norm", "group_norm", "softplus", "cosine_similarity"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "exp", "expm1", "log", "log1p", "log2", "log10", "rsqrt", "reciprocal"),
    *("logsumexp", "upsample_nearest2d", "upsample_bilinear2d"),
)
#: These are asked for an fp32 result, and so need no copy of their input.
_RESULT_IN_FP32 = ("softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "cumsum", "cumprod")
_HALF = (torch.float16, torch.bfloat16)
_libraries: list[torch.library.Library] = []  # a library's kernels last only as long as it does


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name in (*_IN_FP32, *_RESULT_IN_FP32):
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, _in_fp32(operator, name in _RESULT_IN_FP32), "AutocastCPU")
    plain_attention = functional.scaled_dot_product_attention
    plain_dropout = functional.dropout

    def attention(query: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return (plain_attention if is_dtensor(query) else _attention)(query, *arguments, **keywords)

    def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
        """CUDA's fused kernel keeps a mask of one byte an element, and a CPU's keeps one of floats."""
        if training and not inplace and 0 < p < 1:
            return torch.native_dropout(input, p, True)[0]
        return plain_dropout(input, p, training, inplace)

    vars(functional).update(scaled_dot_product_attention=attention, dropout=dropout)


def _in_fp32(operator: Callable[..., object], takes_dtype: bool) -> Callable[..., object]:
    def run(*arguments: Any, **keywords: Any) -> object:
        with internals.outside_autocast():
            if not takes_dtype:
                return operator(*map(_widened, arguments), **keywords)
            has_dtype = any(isinstance(value, torch.dtype) for value in (*arguments, *keywords.values()))
            if arguments[0].dtype in _HALF and not has_dtype:
                keywords["dtype"] = torch.float32
            return operator(*arguments, **keywords)

    return run


def _widened(value: object) -> object:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALF else value


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """CUDA fuses attention, also with dropout; but with grouped queries only in half precision."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    if torch.is_autocast_enabled("cpu"):
        query = query.to(dtype)
        key = key.to(dtype)
        value = value.to(dtype)
    with internals.outside_autocast():
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.empty_like(attn_mask, dtype=dtype)
        elif attn_mask is not None:
            attn_mask = attn_mask.to(dtype)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        is_grouped = query.ndim == 4 and query.size(1) != key.size(1)
        is_fused = query.ndim == 4 and (dtype in _HALF or (dtype == torch.float32 and not is_grouped))
        if not is_fused:
            return internals.math_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
        # On the meta device it allocates nothing, and raises what the real one would for wrong shapes.
        shapes = [
            None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for tensor in (query, key, value, attn_mask)
        ]
        internals.math_attention(*shapes, 0.0, is_causal, **options)
        result: torch.Tensor = _FusedAttention.apply(query, key, value, attn_mask)
        return result


class _FusedAttention(torch.autograd.Function):
    """Allocates and keeps what the fused kernels do: the output and one number for each query, but never the scores."""

    @staticmethod
    def forward(
        context: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        batch, heads, length, _ = query.shape
        size = value.size(-1)
        output = query.new_empty_strided((batch, heads, length, size), (length * heads * size, size, heads * size, 1))
        context.save_for_backward(
            query, key, value, mask, output, query.new_empty((batch, heads, length), dtype=torch.float32)
        )
        return output

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, mask, *_ = context.saved_tensors
        mask_gradient = torch.empty_like(mask) if context.needs_input_grad[3] else None
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), mask_gradient
