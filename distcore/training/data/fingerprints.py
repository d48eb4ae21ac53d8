"""Know an indexed dataset by a few of its samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from distcore.training.backend import AnyBackend
from distcore.training.batching.fetching import Fetching, Keys, Prober, only
from distcore.training.data.request import Request
from distcore.training.randomness import Seeds

#: For each of some samples, the digest of each field.
Digests = Sequence[Sequence[int]]
_SAMPLES = 8
#: Enough loads of each to see an augmentation that fires one time in ten.
_REPEATS = 8


class Fingerprint:
    """The samples are loaded as training will load them, since a dataset may open its files once in each process."""

    def __init__(self, backend: AnyBackend, request: Request) -> None:
        self._backend = backend
        self._request = request
        self._noisy_fields: set[int] | None = None

    def take(self, size: int) -> dict[str, Any]:
        """The identity of the dataset's first ``size`` samples."""
        return {"size": size, "digests": self._digests(size, repeats=1)}

    def are_alike(self, own: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        """Whether two identities are of the same data. Other data differs in most samples, and noise in few."""
        if own["size"] != other["size"]:
            return False
        if _mostly_agree(own["digests"], other["digests"], ignored=set()):
            return True
        if self._noisy_fields is None:  # an augmentation may draw from a generator of its own, which we cannot seed
            again = self._digests(own["size"], _REPEATS)
            first = again[: len(again) // _REPEATS] * _REPEATS
            self._noisy_fields = set().union(*map(_differing_fields, first, again))
        return _mostly_agree(own["digests"], other["digests"], self._noisy_fields)

    def _digests(self, size: int, repeats: int) -> list[Sequence[int]]:
        loaders = self._backend.loaders
        indices = sorted({number * (size - 1) // (_SAMPLES - 1) for number in range(_SAMPLES)}) * repeats
        seeds = Seeds(tuple(self._backend.random_generators().values()), "fingerprint").on_host()
        options = {**self._request.loader_options, "num_workers": min(self._request.workers, 1), "collate_fn": only}
        dataset = Fetching(self._request.dataset, Prober(loaders, seeds))
        loader = loaders.indexed(dataset, Keys(indices.__iter__, len(indices)), 0, options)
        return [sealed.value for (sealed,) in loader]


def _differing_fields(first: Sequence[int], second: Sequence[int]) -> set[int]:
    numbers = range(max(len(first), len(second)))
    return {number for number in numbers if list(first[number : number + 1]) != list(second[number : number + 1])}


def _mostly_agree(first: Digests, second: Digests, ignored: set[int]) -> bool:
    differing = [fields for fields in map(_differing_fields, first, second) if fields - ignored]
    return len(differing) <= len(first) // 2
