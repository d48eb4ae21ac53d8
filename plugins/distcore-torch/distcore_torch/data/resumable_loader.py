"""A DataLoader that can save and restore the state of a stream that its workers read.

torchdata's StatefulDataLoader is meant for this, but it saves a worker's state after the stream has run out. A stream
that resets itself at its end, as most do, then yields that worker's samples a second time.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert, get_worker_info

#: In place of the pickled state of a worker that has yielded its last batch.
_ENDED = b""


class ResumableLoader:
    """Each batch arrives with the state that its worker's stream was in just after it."""

    def __init__(self, stream: Any, batch_size: int | None, options: dict[str, Any]) -> None:
        collate = options.pop("collate_fn", None) or (default_collate if batch_size else default_convert)
        self._stream = stream
        self._batch_size = batch_size
        self._collate = collate
        self._options = options
        self._states: dict[int, bytes] = {}
        self._next_worker = 0

    def state_dict(self) -> dict[str, object]:
        return {"states": dict(self._states), "next_worker": self._next_worker}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._states = dict(state["states"])
        self._next_worker = state["next_worker"]

    def __iter__(self) -> Iterator[Any]:
        batches = _WorkerBatches(self._stream, self._batch_size, self._collate, dict(self._states), self._next_worker)
        for item in DataLoader(batches, batch_size=None, collate_fn=_unchanged, **self._options):
            if item is not None:
                batch, worker, self._states[worker] = item
                self._next_worker = (worker + 1) % self._options["num_workers"]
                yield batch


class _WorkerBatches(IterableDataset[Any]):
    def __init__(
        self, stream: Any, size: int | None, collate: Callable[[Any], object], states: dict[int, bytes], first: int
    ) -> None:
        vars(self).update(_stream=stream, _size=size, _collate=collate, _states=states, _first=first)

    # A worker_init_fn reaches the stream through get_worker_info().dataset, which is this object.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_stream" not in vars(self):
            raise AttributeError(name)
        return getattr(self._stream, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._stream, name, value)

    def __iter__(self) -> Iterator[tuple[object, int, bytes] | None]:
        information = get_worker_info()
        worker = information.id if information else 0
        if self._states.get(worker) == _ENDED:
            return
        if worker in self._states:
            self._stream.load_state_dict(pickle.loads(self._states[worker]))
        if worker < self._first:
            yield None  # the DataLoader always starts with worker 0, so the workers before the next one skip a turn
        samples = iter(self._stream)
        size = self._size or 1
        while taken := list(itertools.islice(samples, size)):
            state = pickle.dumps(self._stream.state_dict()) if len(taken) == size else _ENDED
            yield self._collate(taken if self._size else taken[0]), worker, state


def _unchanged(item: object) -> object:
    return item
