"""Notice what makes a job train differently from what its author probably expects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import mindspore
from mindspore import Tensor, nn

#: The default ``ignore_index`` of MindSpore's cross entropy.
_IGNORED_LABEL = -100
#: Reading labels waits for the device, so only the first micro-batches are read.
_MICRO_BATCHES_TO_READ = 16


def is_batch_norm(cell: nn.Cell) -> bool:
    """The first name is ``nn``'s, and the second ``mint.nn``'s."""
    return any(getattr(cell, name, None) is not None for name in ("moving_mean", "running_mean"))


class Surprises:
    """Yields warning messages, for a job whose global batch is split into ``parts`` micro-batches."""

    def __init__(self, parts: int) -> None:
        self._parts = parts
        self._left_to_read = _MICRO_BATCHES_TO_READ if parts > 1 else 0
        self._padding_lengths: dict[int, set[int]] = {}

    def in_model(self, model: nn.Cell) -> Iterator[str]:
        training = {name: cell for name, cell in model.cells_and_names() if cell.training}
        if not training:
            yield "the model is training in eval mode, so dropout is off; call engine.model.set_train()"
        if self._parts > 1 and (names := [name for name, cell in training.items() if is_batch_norm(cell)]):
            yield (
                f"batch normalisation, as in {names[0]!r}, takes its statistics from one of a step's {self._parts} "
                "micro-batches at a time, so the result depends on the layout; LayerNorm and GroupNorm do not"
            )

    def in_loss(self, loss: object, batch: Sequence[Tensor]) -> Iterator[str]:
        """``loss`` is what the loss function returned for the tensors in ``batch``."""
        if not self._left_to_read or not isinstance(loss, Tensor):
            return
        self._left_to_read -= 1
        for index, tensor in enumerate(batch):
            if tensor.dtype in (mindspore.int32, mindspore.int64) and tensor.ndim and tensor.size:
                lengths = self._padding_lengths.setdefault(index, set())
                lengths.update((tensor.asnumpy() == _IGNORED_LABEL).reshape(len(tensor), -1).sum(1).tolist())
        if any(len(lengths) > 1 for lengths in self._padding_lengths.values()):
            yield (
                f"loss_fn returns a mean, but the samples have different numbers of ignored labels ({_IGNORED_LABEL}), "
                "so the result depends on the micro-batch size and the number of ranks; "
                "return (sum of the losses, number of labels that count) instead"
            )
