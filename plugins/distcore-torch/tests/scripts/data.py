"""engine.batches on any number of ranks. argv names the folder for results, one for checkpoints, and the phase."""

import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import toy
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

import distcore
from distcore.testing import weight_difference

ROOT = Path(sys.argv[2])
PHASE = sys.argv[3]
SIZE = 37
GLOBAL_SIZE = 12


def sample(number):
    return torch.randn(5, generator=torch.Generator().manual_seed(number)), number


class Samples:
    def __init__(self, size=SIZE):
        self.size = size
        self.loaded = []

    def __len__(self):
        return self.size

    def __getitem__(self, number):
        self.loaded.append(number)
        return sample(number)


class Stream(IterableDataset):
    """Each worker has its own part, and the stream starts again once it has run out."""

    def __init__(self, numbers):
        self.numbers = numbers
        self.done = 0
        self.loaded = []

    def __iter__(self):
        worker = get_worker_info()
        for number in (self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)[self.done :]:
            self.done += 1
            self.loaded.append(number)
            yield sample(number)
        self.done = 0


class StatefulStream(Stream):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def make_model(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 1))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss_fn(model, rows):
    return nn.functional.mse_loss(model(rows[:, :4]), rows[:, 4:])


def strategy_for(zero_stage=3):
    return distcore.get_strategy(
        "torch", {"parallel": {"zero_stage": zero_stage}, "batch": {"global_size": GLOBAL_SIZE}}
    )


def new_engine(strategy, **keywords):
    return strategy.engine(make_model(**keywords), make_optimizer, loss_fn)


def train(engine, batches, stop=None):
    """Gives the samples of each global batch."""
    seen = []
    for rows, numbers in batches:
        if engine.steps == stop:  # this batch has been read, and must come again
            break
        engine.step(rows)
        seen.append(sorted(number for share in engine.strategy.all_gather(numbers.tolist()) for number in share))
    return seen


def summary(engine, seen, **more):
    model = make_model()
    optimizer = make_optimizer(model)
    for numbers in seen:
        optimizer.zero_grad()
        loss_fn(model, torch.stack([sample(number)[0] for number in numbers])).backward()
        optimizer.step()
    state = engine.full_state()
    difference = state and weight_difference(state, model.state_dict(), make_model().state_dict())
    return {"seen": seen, "difference": engine.strategy.broadcast(difference), **more}


def interrupted(name, make_dataset, stop, zero_stage=3, **options):
    """The first phase trains until ``stop`` and saves; any phase then resumes from there."""
    with strategy_for(zero_stage) as strategy:
        if PHASE == "first":
            engine = new_engine(strategy)
            engine.save(ROOT / name, train(engine, engine.batches(make_dataset(strategy), epochs=2, **options), stop))
        engine = new_engine(strategy)
        dataset = make_dataset(strategy)
        seen = engine.load(ROOT / name)
        seen += train(engine, engine.batches(dataset, epochs=2, **options))
        loaded = [number for share in strategy.all_gather(dataset.loaded) for number in share]
        return summary(engine, seen, loaded=len(loaded))


def own_stream(cls, lengths, strategy):
    return cls(range(100 * strategy.data_rank, 100 * strategy.data_rank + lengths[strategy.data_rank % 2]))


def uninterrupted():
    with strategy_for(0) as strategy:
        engine = new_engine(strategy)
        return summary(engine, train(engine, engine.batches(Samples(), epochs=2)))


def an_epoch_a_call():
    """With a look at other data, and an evaluation of the same data, in the middle of each epoch."""
    with strategy_for() as strategy:
        engine = new_engine(strategy)
        seen = []
        counts = []
        for stop in (6, None):
            engine = new_engine(strategy)
            engine.load(ROOT / "calls", missing_ok=True)
            for _ in range(2):
                for batch in engine.batches(Samples()):
                    seen += train(engine, [batch])
                    numbers = engine.predict(engine.batches(Samples()), lambda model, rows, n: (model(rows[:, :4]), n))
                    counts.append(strategy.all_reduce(sum(len(n) for _, n in numbers)))
                    counts.append(strategy.all_reduce(sum(len(n) for _, n in engine.batches(Samples(5)))))
                    if engine.steps == stop:
                        break
            engine.save(ROOT / "calls")
        return summary(engine, seen, counts=sorted(set(counts)))


def without_multiples_of_five(samples):
    return torch.utils.data.default_collate([(rows, number) for rows, number in samples if number % 5])


def two_views(samples):
    return torch.utils.data.default_collate(samples * 2)


def rows_of_two_views():
    with strategy_for(0) as strategy:
        return [len(rows) for rows, _ in new_engine(strategy).batches(Samples(13), collate_fn=two_views)]


def streams_side_by_side():
    """Two streams are read together, and a third one is read whole after each step. The job resumes after step 1."""
    with strategy_for(0) as strategy:
        seen = []
        first = 100 * strategy.data_rank
        for stop in (1, None):
            engine = new_engine(strategy)
            engine.load(ROOT / "side by side", missing_ok=True)
            left = engine.batches(StatefulStream(range(first, first + 12)))
            right = engine.batches(StatefulStream(range(first + 20, first + 26)), batch_size=None)
            for (rows, numbers), (_, number) in zip(left, right, strict=False):
                engine.step(rows)
                validation = engine.batches(StatefulStream(range(first + 30, first + 38)))
                seen.append([numbers[0].item(), number, sum(len(held) for _, held in validation)])
                if engine.steps == stop:
                    engine.save(ROOT / "side by side")
                    break
        return seen


def rolled_back():
    with strategy_for() as strategy:
        engine = new_engine(strategy)
        seen = []
        has_gone_back = False
        for batch in engine.batches(Samples(), epochs=2):
            seen += train(engine, [batch])
            if engine.steps == 2:
                engine.save(ROOT / "rollback", list(seen))
            if engine.steps == 5 and not has_gone_back:
                seen = engine.load(ROOT / "rollback")
                has_gone_back = True
        return summary(engine, seen)


def by_hand(zero_stage):
    """A second Engine is fed by the first one's batches, and runs its passes itself."""
    with strategy_for(zero_stage) as strategy:
        first = new_engine(strategy)
        second = new_engine(strategy)
        third = new_engine(strategy)
        seen = []
        for size in (SIZE, 15):
            for rows, numbers in first.batches(Samples(size)):
                seen += train(third, [(rows, numbers)])
                second.backward(loss_fn(second.model, rows))
                second.update()
        return [summary(engine, seen)["difference"] for engine in (second, third)]


def with_dropout():
    with strategy_for(0) as strategy:
        first = new_engine(strategy, dropout=0.5)
        train(first, first.batches(Samples(), epochs=2), stop=2)
        first.save(ROOT / "dropout")
        whole = new_engine(strategy, dropout=0.5)
        train(whole, whole.batches(Samples(), epochs=2))
        resumed = new_engine(strategy, dropout=0.5)
        resumed.load(ROOT / "dropout")
        train(resumed, resumed.batches(Samples(), epochs=2))
        states = resumed.full_state(), whole.full_state()
        return states[0] and weight_difference(*states, make_model().state_dict())


def messages():
    def warnings_of(action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
        return " ".join(str(warning.message) for warning in caught)

    with strategy_for() as strategy:
        engine = new_engine(strategy)
        engine.load(ROOT / "indexed")
        return {
            "so starts at its beginning": warnings_of(lambda: train(engine, engine.batches(Samples(), seed=5))),
            "split_stream=True": toy.refusal(lambda: list(engine.batches(Stream(range(12))))),
            "a generator object": toy.refusal(
                lambda: list(engine.batches(map(sample, range(strategy.data_rank, 12, 2)), epochs=2))
            ),
            "set batch.global_size": toy.refusal(lambda: engine.batches(Samples(), batch_size=3)),
            "the whole dataset": toy.refusal(lambda: list(engine.batches(Samples(5 + strategy.data_rank)))),
            "gives no batch": toy.refusal(lambda: list(engine.batches(Samples(5), drop_last=True))),
        }


def metrics():
    def slow_collate(samples):
        time.sleep(0.05)
        return torch.utils.data.default_collate(samples)

    with strategy_for(0) as strategy:
        engine = new_engine(strategy)
        before = engine.metrics.seconds_per_step
        train(engine, engine.batches(Samples(24), collate_fn=slow_collate))
        return [before, vars(engine.metrics), str(engine.metrics)]


UNEVEN = partial(own_stream, StatefulStream, (27, 9))
ON_ANY_WORLD = {
    "uninterrupted": uninterrupted,
    "indexed": partial(interrupted, "indexed", lambda _: Samples(), 2),
    "workers": partial(interrupted, "workers", lambda _: Samples(), 5, 0, num_workers=2),
    "split stream": partial(interrupted, "split", lambda _: StatefulStream(range(SIZE)), 2, split_stream=True),
}
FIRST = {
    "uneven": partial(interrupted, "uneven", UNEVEN, 1),
    "uneven after one has ended": partial(interrupted, "ended", UNEVEN, 2, 0),
    "uneven without state": partial(interrupted, "stateless", partial(own_stream, Stream, (9, 27)), 3),
    "uneven with workers": partial(interrupted, "stream workers", UNEVEN, 1, num_workers=2),
    "workers, to the end": partial(interrupted, "stream end", UNEVEN, 6, num_workers=2),
    **{f"by hand at stage {stage}": partial(by_hand, stage) for stage in (0, 3)},
    "one empty": partial(interrupted, "empty", partial(own_stream, StatefulStream, (0, 27)), 3),
    "filtered": partial(interrupted, "filtered", UNEVEN, 1, collate_fn=without_multiples_of_five),
    **{case.__name__: case for case in (rows_of_two_views, streams_side_by_side)},
    **{case.__name__: case for case in (an_epoch_a_call, rolled_back, with_dropout, messages, metrics)},
}
LATER = {"uneven elsewhere": lambda: toy.refusal(FIRST["uneven"])}
toy.report(ON_ANY_WORLD | (FIRST if PHASE == "first" else LATER))
