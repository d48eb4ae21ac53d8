"""What ``engine.batches`` and ``engine.train`` cost, beside a DataLoader and a loop by hand. Two ranks.

The sides take turns in one job, and each is charged its CPU time, so that the machine's load counts for little.
"""

from __future__ import annotations

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from measure import DISTCORE, print_table

ROUNDS = 16
ROWS = 4096
#: For each side, an iterator whose every item is one unit of work.
Sides = Mapping[str, Iterator[object]]


def in_turn(sides: Sides, items: int) -> list[str]:
    """The first side's microseconds for an item, and how many times that the second side takes."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(1 + ROUNDS):
        order = list(sides) if number % 2 else list(reversed(sides))
        for name in order:
            start = time.process_time()
            assert sum(1 for _ in itertools.islice(sides[name], items)) == items
            seconds[name].append(time.process_time() - start)
    theirs, ours = (sum(times[1:]) for times in seconds.values())  # a stream does its work in lumps, so no median
    return [f"{theirs / ROUNDS / items * 1e6:,.0f}", f"{ours / theirs:.2f}"]


def measure() -> list[list[str]]:
    import datasets
    import torch
    from datasets.distributed import split_dataset_by_node
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    import distcore

    class InBulk(TensorDataset):
        def __getitems__(self, indices: list[int]) -> tuple[torch.Tensor, ...]:
            return self[torch.tensor(indices)]

    def new_engine(strategy: distcore.Strategy) -> Any:
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        return strategy.engine(
            model,
            lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
            lambda model, inputs, targets: torch.nn.functional.mse_loss(model(inputs), targets),
        )

    def loading(dataset: Any, rows: int, items: int, **options: Callable[..., object]) -> list[str]:
        with distcore.get_strategy("torch", {"batch.global_size": 2 * rows}) as strategy:
            engine = new_engine(strategy)
            if isinstance(dataset, datasets.IterableDataset):
                dataset = split_dataset_by_node(dataset, strategy.data_rank, 2)
                loader = DataLoader(dataset, rows, **options)
            else:
                loader = DataLoader(dataset, rows, sampler=DistributedSampler(dataset), **options)
            theirs = itertools.chain.from_iterable(itertools.repeat(loader))
            return in_turn({"DataLoader": theirs, "ours": engine.batches(dataset, epochs=1000, **options)}, items)

    def by_hand(strategy: distcore.Strategy, dataset: object) -> Iterator[float]:
        engine = new_engine(strategy)
        for batch in engine.batches(dataset, epochs=1000):
            yield engine.step(*batch)

    def training(dataset: object, accumulation: int) -> list[str]:
        with distcore.get_strategy("torch", {"batch": {"micro_size": 8, "accumulation": accumulation}}) as strategy:
            ours = new_engine(strategy).train(dataset, epochs=1000, progress=False)
            return in_turn({"by hand": by_hand(strategy, dataset), "ours": ours}, items=20)

    def reseeding(dataset: object) -> list[str]:
        with (
            distcore.get_strategy("torch", {"batch": {"micro_size": 8, "reseed": False}}) as without,
            distcore.get_strategy("torch", {"batch": {"micro_size": 8}}) as strategy,
        ):
            return in_turn({"without": by_hand(without, dataset), "ours": by_hand(strategy, dataset)}, items=20)

    torch.manual_seed(0)
    tensors = torch.randn(8 * ROWS, 32), torch.randn(8 * ROWS, 1)
    table = datasets.Dataset.from_dict({"input_ids": torch.randint(50_000, (40_000, 64)).numpy()})
    stream = table.to_iterable_dataset(num_shards=16).shuffle(seed=0, buffer_size=1000)

    def stacked(rows: list[dict[str, list[int]]]) -> torch.Tensor:
        return torch.tensor([row["input_ids"] for row in rows])

    return [
        [f"batches of {ROWS}, TensorDataset", "DataLoader", *loading(TensorDataset(*tensors), ROWS, 4)],
        [f"batches of {ROWS}, __getitems__", "DataLoader", *loading(InBulk(*tensors), ROWS, 16, collate_fn=tuple)],
        ["batches of 32, TensorDataset", "DataLoader", *loading(TensorDataset(*tensors), 32, 512)],
        ["batches of 32, a list of samples", "DataLoader", *loading(list(zip(*tensors, strict=True)), 32, 512)],
        ["batches of 32, shuffled datasets stream", "DataLoader", *loading(stream, 32, 64, collate_fn=stacked)],
        ["batches of 8, shuffled datasets stream", "DataLoader", *loading(stream, 8, 128, collate_fn=stacked)],
        ["train, small model", "batches and step", *training(TensorDataset(*tensors), accumulation=1)],
        ["train, small model, 4 micro-batches", "batches and step", *training(TensorDataset(*tensors), accumulation=4)],
        ["reseeding, small model", "reseed: false", *reseeding(TensorDataset(*tensors))],
    ]


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        import distcore

        with distcore.get_strategy("torch", {}) as outermost:
            results = measure()
            if outermost.is_main:
                print_table(["work", "beside", "its µs", "ours, times that"], results)
    else:
        command = [DISTCORE, "run", "-n", "2", "--no-prefix", "--preload", "torch._dynamo,datasets", __file__, "rank"]
        subprocess.run(command, check=True, timeout=1800)
