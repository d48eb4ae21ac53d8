"""Rehearse a mixture of experts, and find the degrees of context and expert parallelism that a model allows."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

import distcore
from distcore_torch.huggingface import parallel_internals
from distcore_torch.huggingface.models import (
    find_decoder,
    mixing_outside_attention,
    outermost_transformer,
    planned_styles,
)


def allow_grouped_products() -> None:
    """The kernel that multiplies each expert's tokens takes any type, but its fake version takes only bf16."""
    real = getattr(functional, "grouped_mm", None)
    if real is None:
        return

    def grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, **keywords: object) -> object:
        if rows.ndim != 2 or matrices.ndim != 3:
            return real(rows, matrices, **keywords)
        with torch.autocast(rows.device.type, enabled=False):  # this allocates and keeps the same tensors
            return rows @ matrices[0]

    vars(functional)["grouped_mm"] = grouped_mm


def route_evenly() -> None:
    """The real exchange's sizes depend on the routers' values. Here, each rank gets as many tokens as it sends."""
    parallel_internals.replace_dispatch(_dispatch)


def _dispatch(
    run_experts: Callable[..., torch.Tensor], states: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    received = states.repeat_interleave(choices.shape[1], 0)
    own_choices = choices.reshape(-1, 1)
    results = run_experts(received, own_choices, torch.ones_like(own_choices, dtype=received.dtype))
    return (results.view(*choices.shape, -1) * weights.unsqueeze(-1)).sum(1)


def possible_degrees(model: nn.Module, plan: distcore.Plan) -> dict[str, list[int]]:
    """For each of the two keys, the larger values that both the model and the job's ranks allow."""
    transformer = outermost_transformer(model)
    if transformer is None:
        return {}
    parallel = plan.parallel
    degrees = {}
    decoder = find_decoder(transformer)
    heads = getattr(transformer.config.get_text_config(), "num_attention_heads", None)
    if decoder is not None and isinstance(heads, int) and not mixing_outside_attention(transformer, decoder):
        counts = (heads // parallel.model_parallel, parallel.data_parallel * parallel.context_parallel)
        degrees["parallel.context_parallel"] = _larger_divisors(parallel.context_parallel, counts)
    styles = planned_styles(transformer, "ep_plan")
    expert_counts = [len(weight) for name, weight in transformer.named_parameters() if name in styles]
    if expert_counts:
        ranks = plan.world_size // parallel.pipeline_stage
        degrees["parallel.expert_parallel"] = _larger_divisors(parallel.expert_parallel, (ranks, *expert_counts))
    return degrees


def _larger_divisors(present: int, counts: tuple[int, ...]) -> list[int]:
    multiples = range(2 * present, min(counts) + 1, present)
    return [degree for degree in multiples if all(count % degree == 0 for count in counts)]
