"""Collate samples, and learn how the batch holds them from how the collate function treats fewer."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from distcore.training.batching.splitting import CannotSplit, Form, arrays_in, first_size, is_array, leading_size, split
from distcore.training.micro_batches import children_of

Collate = Callable[[Any], object]


class Collator:
    """A collate function. It tries the script's own on parts of a batch only where shapes leave a doubt, and once."""

    def __init__(self, function: Collate, is_default: bool) -> None:
        self.function = function
        self.is_default = is_default
        self._drops_samples: bool | None = None
        self._splitting: tuple[bool, bool] | None = None

    def __call__(self, samples: Any, count: int, will_be_split: bool = False) -> tuple[object, Form]:
        """Return the batch of ``count`` samples, and its form."""
        batch = self.function(samples)
        arrays = arrays_in(batch)
        if self.is_default:
            return batch, Form(count, elements=first_size(arrays))
        leading = leading_size(arrays)
        is_list = isinstance(samples, list) and len(samples) == count > 1
        if leading is not None and leading < count and is_list:
            if self._drops_samples is None:
                self._drops_samples = self._rows_add_up(samples, leading)
            if self._drops_samples:
                return batch, Form(leading, elements=first_size(arrays))
        if will_be_split and is_list and self._splitting is None:
            self._splitting = self._try_splitting(samples, batch)
        has_sample_lists, can_split = self._splitting or (False, True)
        # A list of one could be either, and the script that wants its one entry can return that.
        is_list_of_samples = batch is samples or (isinstance(batch, list) and len(batch) == count == 1)
        return batch, Form(count, leading == count, first_size(arrays), has_sample_lists, can_split, is_list_of_samples)

    def _collate_halves(self, samples: list[Any]) -> list[Any]:
        """None stands for a half that the function rejects, as it may when it has dropped every sample."""
        halves: list[Any] = []
        for half in samples[: len(samples) // 2], samples[len(samples) // 2 :]:
            try:
                halves.append(self.function([copy.copy(sample) for sample in half]))
            except Exception:
                halves.append(None)
        return halves

    def _rows_add_up(self, samples: list[Any], rows: int) -> bool:
        """Whether a short first dimension still counts samples, as against time or one packed row."""
        return sum(leading_size(arrays_in(half)) or 0 for half in self._collate_halves(samples)) == rows

    def _try_splitting(self, samples: list[Any], batch: Any) -> tuple[bool, bool]:
        """Whether the batch has lists of arrays with an entry for each sample, and whether it can be split."""
        first, second = self._collate_halves(samples)
        if first is None or second is None:
            return False, True
        has_sample_lists = len(arrays_in(first)) != len(arrays_in(batch))
        if not isinstance(batch, list | tuple) or len(batch) != len(first):  # it is not several arguments
            batch = [batch]
            first = [first]
            second = [second]
        size = len(samples) // 2
        try:
            first_cut, second_cut = split(
                batch, [size, len(samples) - size], Form(0, has_sample_lists=has_sample_lists)
            )
        except CannotSplit:
            return has_sample_lists, True  # splitting it for real gives the reason
        is_first_like = all(map(partial(_is_like, rows=size), first_cut, first, second))
        is_second_like = all(map(partial(_is_like, rows=len(samples) - size), second_cut, second, first))
        return has_sample_lists, is_first_like and is_second_like


def _is_like(cut: Any, collated: Any, rest: Any, rows: int) -> bool:
    """Whether a part that was ``cut`` from a batch is like the same samples ``collated`` apart from the ``rest``."""
    if is_array(cut):
        return is_array(collated) and cut.shape[0] == collated.shape[0]
    children = children_of(cut)
    if children is None:
        is_number = isinstance(cut, int | float) or getattr(cut, "ndim", None) == 0
        is_total = is_number and bool(rest != 0) and bool(collated + rest == cut)  # such as the number of tokens
        return not is_total
    others = children_of(collated) or ()
    if len(children) != len(others):
        return False
    if isinstance(cut, list | tuple) and len(cut) == rows:
        return True
    return all(map(partial(_is_like, rows=rows), children, others, children_of(rest) or ()))
