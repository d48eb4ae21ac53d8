"""What a script asks of ``batches`` or ``train``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from distcore.config.values import as_integer
from distcore.errors import ConfigError
from distcore.plan.resolved import Plan
from distcore.training.batching.collating import Collate, Collator
from distcore.training.batching.loaders import Loaders


@dataclass(frozen=True, kw_only=True)
class Request:
    """``Engine.batches`` documents these."""

    dataset: Any
    is_stream: bool
    shuffle: bool
    seed: int
    epoch: int | None
    sampler: Iterable[int] | None
    drop_last: bool
    split_stream: bool
    exact_resume: bool
    #: Whether the stream's items are whole batches.
    is_batched: bool
    collate_fn: Collate | None
    loader_options: Mapping[str, Any]

    @classmethod
    def of(cls, dataset: object, options: Mapping[str, Any], loaders: Loaders, plan: Plan) -> Request:
        rest = dict(options)
        is_stream = loaders.is_stream(dataset)
        is_batched = is_stream and rest.get("batch_size", 0) is None
        if is_batched:
            del rest["batch_size"]
        for option in ("batch_sampler", "batch_size"):
            if option in rest:
                hint = "remove it, and set batch.global_size; sampler= chooses the order"
                raise ConfigError.of(option, "the Engine chooses the samples of each batch", hint)
        if plan.batch.global_size is None and not is_batched:
            raise ConfigError.of(
                "batch.global_size", "the batch size is unknown", "set batch.global_size in the config"
            )
        if rest.get("in_order") is False:
            raise ConfigError.of("in_order", "a checkpoint could not tell what has been read", "remove it")
        sampler = rest.pop("sampler", None)
        if sampler is not None and is_stream:
            raise ConfigError.of("sampler", "a stream has no indices", "remove it, and shuffle the stream itself")
        if sampler is not None and not hasattr(sampler, "__len__"):
            raise ConfigError.of("sampler", "it has no length", "pass a list of indices, or give it __len__")
        epoch = rest.pop("epoch", None)
        request = cls(
            dataset=dataset,
            is_stream=is_stream,
            shuffle=bool(rest.pop("shuffle", True)),
            seed=rest.pop("seed", 0),
            epoch=None if epoch is None else at_least(0, "epoch", epoch),
            sampler=sampler,
            drop_last=bool(rest.pop("drop_last", False)),
            split_stream=bool(rest.pop("split_stream", False)),
            exact_resume=bool(rest.pop("exact_resume", True)),
            is_batched=is_batched,
            collate_fn=rest.pop("collate_fn", None),
            loader_options=rest,
        )
        if is_stream:
            loaders.check_stream(dataset, is_batched, request.workers)
        return request

    @property
    def workers(self) -> int:
        return int(self.loader_options.get("num_workers") or 0)

    def collator(self, loaders: Loaders) -> Collator:
        default = loaders.convert if self.is_batched else loaders.collate
        return Collator(self.collate_fn or default, is_default=self.collate_fn is None)


def at_least(minimum: int, name: str, value: object) -> int:
    """A method's argument as a whole number, or an error that names it."""
    try:
        number = as_integer(value)
    except ValueError:
        number = minimum - 1
    if number < minimum:
        raise ConfigError.of(name, f"got {value!r}", f"pass a whole number, {minimum} or more")
    return number
