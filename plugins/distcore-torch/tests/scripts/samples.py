"""Habits that can lose or repeat samples. argv names the folder for results, and one for checkpoints."""

import itertools
import os
import random
import sys
import threading
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import torch
import toy
import webdataset
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.utils.data import DistributedSampler, IterableDataset, TensorDataset, WeightedRandomSampler, get_worker_info

import distcore

datasets.logging.set_verbosity_error()
ROOT = Path(sys.argv[2])
RANK = int(os.environ["RANK"])
FOLDERS = (ROOT / str(number) for number in itertools.count())
warnings.simplefilter("ignore")


def numbers(size, start=0):
    return TensorDataset(torch.arange(start, start + size, dtype=torch.float32)[:, None])


class Stream(IterableDataset):
    def __init__(self, make_numbers):
        self.make_numbers = make_numbers

    def __iter__(self):
        return ((torch.tensor([float(number)]),) for number in self.make_numbers())


class Run:
    """One run of a script, which resumes from ``folder`` and notes the samples of each step."""

    def __init__(self, strategy, folder):
        self.strategy = strategy
        self.folder = folder
        self.own = []
        torch.manual_seed(0)
        self.engine = strategy.engine(
            lambda: nn.Linear(1, 1), lambda model: torch.optim.SGD(model.parameters(), 1e-9), self.loss_fn
        )
        self.extra = self.engine.load(folder, missing_ok=True)

    def loss_fn(self, model, rows):
        self.own += [(self.engine.steps, int(number)) for number in rows.flatten()]
        return model(rows).mean()

    def seen(self):
        pairs = sorted(itertools.chain(*self.strategy.all_gather(self.own)), key=lambda pair: pair[0])
        return [number for _, number in pairs]

    def train(self, batches, stop=None):
        for (rows,) in batches:
            self.engine.step(rows)
            if self.engine.steps == stop:
                break
        self.engine.save(self.folder)
        return self.seen()


def runs(*scripts):
    """What each run of a job trains on, or the error that ends it. A script takes a Run, and trains."""
    folder = next(FOLDERS)
    results = []
    with distcore.get_strategy("torch", {"batch.global_size": 4}) as strategy:
        for script in scripts:
            try:
                results.append(script(Run(strategy, folder)))
            except distcore.DistcoreError as error:
                results.append(str(error))
    return results


def reading(make_dataset, stop=None, wrap=iter, **options):
    return lambda run: run.train(wrap(run.engine.batches(make_dataset(), **options)), stop)


def whole_and_resumed(make_dataset, stop=3, make_options=dict, **options):
    def script(stop=None):
        return lambda run: reading(make_dataset, stop, **options, **make_options())(run)

    first, second = runs(script(stop), script())
    return {"whole": runs(script())[0], "first": first, "second": second}


# Which data it is


def other_data():
    return runs(reading(partial(numbers, 16), shuffle=False), reading(partial(numbers, 16, 100), shuffle=False))


def grown():
    return runs(reading(partial(numbers, 16), stop=6, epochs=3), reading(partial(numbers, 22), epochs=3))


def two_datasets_in_turn():
    def script(stop):
        def in_turn(run):
            first = run.engine.batches(numbers(8), shuffle=False)
            return run.train(itertools.chain(first, run.engine.batches(numbers(8, 100), shuffle=False)), stop)

        return in_turn

    return runs(script(3), script(None))


class Unseedable:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([float(index)]), torch.tensor(random.SystemRandom().random())


class RarelyFlipped:
    """Its augmentation has a generator of its own, which is another in each rank and each run."""

    seeds = itertools.count(RANK, 2)

    def __init__(self):
        self.generator = random.Random(next(self.seeds))

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([float(index)]), torch.tensor(index if self.generator.random() > 0.1 else -1)


def rarely_flipped():
    """How many samples each of many jobs trains on, over a stop and a resume."""

    def script(stop):
        return reading(RarelyFlipped, stop, wrap=lambda batches: (pair[:1] for pair in batches))

    return [sum(map(len, runs(script(3), script(None)))) for _ in range(12)]


def other_streams():
    def own(start, stop):
        return partial(Stream, lambda: range(start + RANK, stop, 2))

    return {
        "after the end": runs(reading(own(0, 8)), reading(own(100, 112)))[1],
        "in the middle": runs(reading(own(0, 1000), stop=2), reading(own(2000, 2012)))[1],
    }


def random_split():
    generator = torch.Generator().manual_seed(RANK)
    return runs(reading(lambda: torch.utils.data.random_split(numbers(40), [32, 8], generator)[0]))[0]


def ranks_of_one_model():
    with distcore.get_strategy("torch", {"parallel.model_parallel": 2, "batch.global_size": 4}) as strategy:
        make_model = partial(nn.Sequential, nn.Linear(1, 2), nn.Linear(2, 1))
        engine = strategy.engine(make_model, tensor_plan={"0": "colwise", "1": "rowwise"})
        noisy = Stream(lambda: (random.random() for _ in range(12)))
        inputs = [rows.tolist() for (rows,) in engine.batches(noisy)]
        return {"inputs": inputs, "refusal": toy.refusal(lambda: list(engine.batches(Unseedable())))}


# The script's own loop


def counting_epochs(passes_epoch, goes_on):
    def script(last):
        def loop(run):
            for epoch in range(run.extra["epoch"] if goes_on and run.extra else 0, last):
                for (rows,) in run.engine.batches(numbers(8), **({"epoch": epoch} if passes_epoch else {})):
                    run.engine.step(rows)
            run.engine.save(run.folder, {"epoch": last} if goes_on else None)
            return run.seen()

        return loop

    first, second = runs(script(2), script(5))
    return {"whole": runs(reading(partial(numbers, 8), epochs=5))[0], "first": first, "second": second}


def counting_from_steps(goes_on, first_epoch=0, stop=5):
    """The script works its epoch out from the steps, or only reports it. It is stopped, and then runs to its end."""

    def script(run, stop):
        print("resuming in epoch", run.engine.steps // 2)
        skipped = run.engine.steps // 2 if goes_on else 0
        for epoch in range(first_epoch + skipped, first_epoch + 5):  # noqa: B007
            for (rows,) in run.engine.batches(numbers(8)):
                run.engine.step(rows)
                if run.engine.steps == stop:
                    run.engine.save(run.folder)
                    return run.seen()
        return run.seen()

    first, second = runs(partial(script, stop=stop), partial(script, stop=None))
    return {"whole": runs(partial(script, stop=None))[0], "first": first, "second": second}


def prefetch(batches, change=lambda rows: rows):
    waiting = [(change(rows),) for (rows,) in itertools.islice(batches, 2)]
    for (rows,) in batches:
        waiting.append((change(rows),))
        yield waiting.pop(0)
    yield from waiting


def skipping(batches):
    return ((rows.clone(),) for number, (rows,) in enumerate(batches) if number != 1)


def in_a_thread():
    def script(run):
        errors = []
        thread = threading.Thread(target=lambda: errors.append(toy.refusal(partial(next, batches))))
        batches = run.engine.batches(numbers(8))
        thread.start()
        thread.join()
        return errors[0]

    return runs(script)[0]


class Epochs:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (torch.tensor([100.0 * self.epoch + index]),)


# Samplers


def weighted(own_generator):
    generator = torch.Generator().manual_seed(1) if own_generator else None
    return {"sampler": WeightedRandomSampler([1.0] * 8 + [0.0] * 8, 12, generator=generator)}


def length_grouped():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return {"sampler": LengthGroupedSampler(4, lengths=[number % 5 for number in range(16)])}


def bad_samplers():
    changed = runs(
        reading(partial(numbers, 8), stop=1, sampler=range(8)), reading(partial(numbers, 8), sampler=range(7, -1, -1))
    )
    distributed = runs(reading(partial(numbers, 8), sampler=DistributedSampler(range(8))))
    return {"changed": changed[1], "distributed": distributed[0]}


# Streams


def sharded_by_worker():
    worker = get_worker_info()
    return list(range(RANK, 32, 2))[worker.id :: worker.num_workers]


def through_a_buffer(draw=random.randrange):
    waiting = list(range(6))
    for number in range(6, 48):
        waiting.append(number)
        yield waiting.pop(draw(len(waiting)))
    yield from waiting


def buffered_then_sharded(draw=random.randrange):
    worker = get_worker_info()
    if worker is None:
        return itertools.islice(through_a_buffer(draw), RANK, None, 2)
    return itertools.islice(through_a_buffer(draw), 2 * worker.id + RANK, None, 2 * worker.num_workers)


def shuffled_by_file():
    for start in range(0, 48, 12):
        yield from (start + np.random.permutation(12))[RANK::2]


def noise_after_a_shuffle():
    def script(run):
        stream = Stream(lambda: (number + torch.rand(()) / 2 for number in buffered_then_sharded()))
        own = torch.cat([rows for (rows,) in run.engine.batches(stream)]).flatten()
        return {"samples": own.int().tolist(), "noise": own.frac().tolist()}

    return runs(script)[0]


def copies():
    streams = {
        "ranks": (lambda: range(32), {}),
        "ranks, with noise": (lambda: (number + random.random() / 10 for number in range(8)), {}),
        "ranks, shuffled": (lambda: random.sample(range(32), 32), {}),
        "workers": (lambda: range(RANK, 32, 2), {"num_workers": 2}),
        "split, but sharded": (lambda: range(100 * RANK, 100 * RANK + 32), {"split_stream": True}),
    }
    return {name: runs(reading(partial(Stream, make), **options))[0] for name, (make, options) in streams.items()}


def made_up():
    return runs(reading(partial(Stream, lambda: (random.randrange(10**6) for _ in itertools.count())), stop=8))[0]


def shuffled_rows(seed=1, is_split=False):
    rows = datasets.Dataset.from_dict({"id": range(32)}).to_iterable_dataset(num_shards=4)
    stream = rows.shuffle(seed=seed, buffer_size=8)
    return stream if is_split else split_dataset_by_node(stream, RANK, 2)


def ids_of(rows):
    return (torch.tensor([[float(row["id"])] for row in rows]),)


def predicted_after_a_resume():
    def script(run):
        stream = datasets.Dataset.from_dict({"id": range(RANK, 32, 2)}).to_iterable_dataset()
        batches = run.engine.batches(stream, collate_fn=ids_of)
        run.engine.step(*next(batches))
        predicted = run.engine.predict(run.engine.batches(stream, collate_fn=ids_of), lambda _, rows: rows, gather=True)
        return {"predicted": torch.cat(predicted).flatten().tolist(), "trained": run.train(batches, stop=3)}

    return runs(script, script)


def tar_files(seed):
    if not (ROOT / f"{RANK}.tar").exists():
        with webdataset.TarWriter(str(ROOT / f"{RANK}.tar")) as shard:
            for number in range(RANK, 32, 2):
                shard.write({"__key__": str(number), "cls": number})
    stream = webdataset.WebDataset(f"{ROOT}/{{0..1}}.tar", shardshuffle=False, nodesplitter=webdataset.split_by_node)
    return stream.shuffle(12, seed=seed).decode().map(lambda sample: {"id": sample["cls"]})


def reshuffled():
    """The second run shuffles otherwise than the first, and the third accepts that."""
    scripts = [
        reading(partial(shuffled_rows, seed), stop, collate_fn=ids_of, exact_resume=is_exact)
        for seed, stop, is_exact in [(1, 3, True), (2, None, True), (2, None, False)]
    ]
    return runs(*scripts)


def generator_in_phases():
    def script(run):
        samples = iter(Stream(lambda: range(RANK, 32, 2)))
        for steps in (2, 5):
            list(run.engine.train(samples, steps=steps, progress=False))
        return run.seen()

    return runs(script)[0]


def smaller_world():
    """Two data ranks save, and two ranks that split one model resume."""
    folder = next(FOLDERS)
    refusals = []
    for parallel, batch in [({}, {}), ({"model_parallel": 2}, {}), ({"model_parallel": 2}, {"global_size": 4})]:
        with distcore.get_strategy("torch", {"parallel": parallel, "batch": {"micro_size": 2, **batch}}) as strategy:
            make_model = partial(nn.Sequential, nn.Linear(1, 2), nn.Linear(2, 1))
            plan = {"0": "colwise", "1": "rowwise"}
            engine = strategy.engine(make_model, lambda model: torch.optim.SGD(model.parameters()), tensor_plan=plan)
            refusals.append(toy.refusal(partial(engine.load if parallel else engine.save, folder)))
    return {"only micro_size": refusals[1], "with global_size": refusals[2]}


def without_some(samples):
    kept = [rows for (rows,) in samples if not 8 <= rows.item() < 12]
    return (torch.stack(kept),) if kept else None


def exchanges_of_a_stream():
    def count_exchanges(dataset, run):
        """The collectives so far, after each step."""
        counts = []
        with ExitStack() as stack:
            calls = [
                stack.enter_context(patch.object(run.strategy, name, wraps=getattr(run.strategy, name)))
                for name in ("exchange", "all_reduce", "all_gather", "broadcast")
            ]
            for (rows,) in run.engine.batches(dataset):
                run.engine.step(rows)
                counts.append(sum(call.call_count for call in calls))
        return counts

    data = {"stream": Stream(lambda: range(RANK, 64, 2)), "indexed": numbers(64)}
    return {name: runs(partial(count_exchanges, dataset))[0] for name, dataset in data.items()}


SMALL = partial(numbers, 22)
RESUMED = {
    "prefetched": partial(whole_and_resumed, SMALL, wrap=prefetch),
    "prefetched to a device": partial(whole_and_resumed, SMALL, wrap=partial(prefetch, change=torch.clone)),
    "listed": partial(whole_and_resumed, SMALL, wrap=list),
    "unseedable noise": partial(whole_and_resumed, Unseedable, wrap=lambda batches: (pair[:1] for pair in batches)),
    "set_epoch": partial(whole_and_resumed, Epochs, epochs=3, shuffle=False),
    "set_epoch in workers": partial(whole_and_resumed, Epochs, epochs=3, shuffle=False, num_workers=1),
    "weighted": partial(whole_and_resumed, partial(numbers, 16), 7, partial(weighted, False), epochs=3),
    "weighted, own generator": partial(whole_and_resumed, partial(numbers, 16), 7, partial(weighted, True), epochs=3),
    "length-grouped": partial(whole_and_resumed, partial(numbers, 16), 5, length_grouped, epochs=2),
    "own epochs": partial(counting_epochs, passes_epoch=True, goes_on=True),
    "own epochs, from the first": partial(counting_epochs, passes_epoch=True, goes_on=False),
    "the same calls": partial(counting_epochs, passes_epoch=False, goes_on=False),
    "shuffled, then sharded": partial(
        whole_and_resumed, partial(Stream, lambda: random.sample(range(32), 32)[RANK::2])
    ),
    "buffered, then sharded": partial(whole_and_resumed, partial(Stream, buffered_then_sharded), epochs=2),
    "buffered by torch, then sharded": partial(
        whole_and_resumed, partial(Stream, partial(buffered_then_sharded, lambda size: int(torch.randint(size, ()))))
    ),
    "buffered, then sharded by worker": partial(
        whole_and_resumed, partial(Stream, buffered_then_sharded), num_workers=2
    ),
    "buffered, then sharded, in a generator": partial(whole_and_resumed, lambda: iter(Stream(buffered_then_sharded))),
    "shuffled by file, then sharded": partial(whole_and_resumed, partial(Stream, shuffled_by_file)),
    "the same calls, reporting": partial(counting_from_steps, goes_on=False),
    "the same calls, from 1": partial(counting_from_steps, goes_on=False, first_epoch=1, stop=2),
    "shuffled and split": partial(
        whole_and_resumed, partial(Stream, lambda: random.sample(range(32), 32)), split_stream=True
    ),
    "stream in workers": partial(whole_and_resumed, partial(Stream, sharded_by_worker), num_workers=2),
    "datasets": partial(whole_and_resumed, shuffled_rows, collate_fn=ids_of),
    "datasets in workers": partial(whole_and_resumed, shuffled_rows, collate_fn=ids_of, num_workers=2),
    "datasets, split": partial(
        whole_and_resumed, partial(shuffled_rows, is_split=True), collate_fn=ids_of, split_stream=True
    ),
    "datasets, second epoch": partial(whole_and_resumed, shuffled_rows, 11, collate_fn=ids_of, epochs=2),
    "webdataset": partial(whole_and_resumed, partial(tar_files, seed=1), collate_fn=ids_of),
    "None": partial(whole_and_resumed, partial(Stream, lambda: range(RANK, 32, 2)), collate_fn=without_some),
}
OTHERS = {
    "counted twice": partial(counting_epochs, passes_epoch=False, goes_on=True),
    "counted from the steps": partial(counting_from_steps, goes_on=True),
    "counted from the steps, from 1": partial(counting_from_steps, goes_on=True, first_epoch=1, stop=2),
    "rarely flipped": rarely_flipped,
    "noise after a shuffle": noise_after_a_shuffle,
    "changed on the way": partial(whole_and_resumed, SMALL, wrap=partial(prefetch, change=lambda rows: rows + 100)),
    "skipped": lambda: runs(reading(SMALL, 2, skipping, shuffle=False), reading(SMALL, shuffle=False)),
    "cycled": lambda: runs(reading(SMALL, 2, itertools.cycle), reading(SMALL, 12, itertools.cycle)),
    "unseeded webdataset": partial(whole_and_resumed, partial(tar_files, seed=None), collate_fn=ids_of),
    "None on one rank": lambda: runs(reading(partial(numbers, 12, 8), collate_fn=without_some, shuffle=False)),
}
CASES = (other_data, grown, two_datasets_in_turn, other_streams, random_split, ranks_of_one_model, in_a_thread)
STREAM_CASES = (bad_samplers, copies, made_up, predicted_after_a_resume, reshuffled, exchanges_of_a_stream)
OTHERS |= {"generator": generator_in_phases, "smaller world": smaller_world}
toy.report(RESUMED | OTHERS | {case.__name__: case for case in (*CASES, *STREAM_CASES)})
