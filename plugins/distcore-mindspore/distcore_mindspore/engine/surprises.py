"""Notice what makes a job train differently from what its author probably expects."""

from __future__ import annotations

from mindspore import nn


def is_batch_norm(cell: nn.Cell) -> bool:
    """The first name is ``nn``'s, and the second ``mint.nn``'s."""
    return any(getattr(cell, name, None) is not None for name in ("moving_mean", "running_mean"))


def batch_norm_warning(model: nn.Cell, parts: int) -> str | None:
    """What to say of a model in a job whose global batch is split into ``parts`` micro-batches."""
    names = [name for name, cell in model.cells_and_names() if cell.training and is_batch_norm(cell)]
    if parts == 1 or not names:
        return None
    return (
        f"batch normalisation, as in {names[0]!r}, takes its statistics from one of a step's {parts} "
        "micro-batches at a time, so the result depends on the layout; LayerNorm and GroupNorm do not"
    )
