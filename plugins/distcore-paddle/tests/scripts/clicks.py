"""Train a click model with two tables and three slots, and write its weights before and after."""

import argparse

import numpy as np
import paddle
from paddle import static

import distcore

IDS = 40
WIDTH = 4
parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=0)
parser.add_argument("--optimizer", default="Adam")
parser.add_argument("--unbounded", action="store_true", help="make the second table a sparse_embedding")
parser.add_argument("--dataset", action="store_true", help="train on a QueueDataset as well")
parser.add_argument("--plain", action="store_true", help="use no distcore")
parser.add_argument("--pretrained", action="store_true", help="start the first table from given values")
parser.add_argument("--save")
parser.add_argument("--resume")
arguments = parser.parse_args()


def build():
    paddle.seed(0)
    inputs = [static.data(name, [-1, 1], "int64") for name in ("user", "friend", "advert")]
    given = paddle.nn.initializer.Assign(np.ones((IDS, WIDTH), "float32")) if arguments.pretrained else None
    people = paddle.ParamAttr("people", given)
    rows = [static.nn.embedding(ids, [IDS, WIDTH], is_sparse=True, param_attr=people) for ids in inputs[:2]]
    if arguments.unbounded:
        rows.append(static.nn.sparse_embedding(inputs[2], [IDS, WIDTH], param_attr="adverts"))
    else:
        rows.append(static.nn.embedding(inputs[2], [IDS, WIDTH], is_sparse=True, param_attr="adverts"))
    joined = paddle.concat([paddle.reshape(row, [-1, WIDTH]) for row in rows], axis=1)
    hidden = static.nn.fc(joined, 8, activation="tanh", weight_attr="first")
    inputs.append(static.data("clicked", [-1, 1], "float32"))
    logits = static.nn.fc(hidden, 1, weight_attr="second") * 1.1
    loss = paddle.nn.functional.binary_cross_entropy_with_logits(logits, inputs[-1])
    optimizer = paddle.optimizer.SGD(0.5) if arguments.optimizer == "SGD" else paddle.optimizer.Adam(0.01)
    return inputs, loss, optimizer, {"first": "first", "second": "second", "people": rows[0], "adverts": rows[2]}


def as_batch(ids):
    clicked = (ids[:, :1] % 2 + ids[:, 2:] % 3 > 1).astype("float32")
    return {"user": ids[:, :1], "friend": ids[:, 1:2], "advert": ids[:, 2:], "clicked": clicked}


def shares(rank, trainers):
    """Of each global batch. They are uneven, and the last batch leaves every trainer but the first with none."""
    random = np.random.default_rng(0)
    for step in range(arguments.steps):
        ids = random.integers(1, IDS, (1 if step == arguments.steps - 1 else 65, 3))
        share = np.array_split(ids, trainers)[rank]
        if len(share):
            yield as_batch(share)


EVERY_ID = as_batch(np.repeat(np.arange(1, IDS)[:, None], 3, axis=1))
HELD_OUT = as_batch(np.random.default_rng(1).integers(1, IDS, (500, 3)))


def state(evaluate, loss, watched, when):
    values = {name: evaluate(EVERY_ID, variable) for name, variable in watched.items()}
    return {
        f"{name}_{when}": np.squeeze(value) for name, value in (values | {"loss": evaluate(HELD_OUT, loss)}).items()
    }


def plain():
    with paddle.pir_utils.OldIrGuard():
        _, loss, optimizer, watched = build()
        forward = static.default_main_program().clone(for_test=True)
        executor = static.Executor("cpu")
        optimizer.minimize(loss)
        executor.run(static.default_startup_program())
        for batch in shares(0, 1):
            executor.run(feed=batch)
        np.savez(
            arguments.output, **state(lambda feed, what: executor.run(forward, feed, [what])[0], loss, watched, "after")
        )


def as_dataset(inputs, batches, path):
    with open(path, "w") as file:
        for batch in batches:
            for sample in zip(*(batch[variable.name].ravel() for variable in inputs), strict=True):
                print(*(f"1 {value}" for value in sample), file=file)
    dataset = paddle.distributed.QueueDataset()
    dataset.init(batch_size=32, thread_num=1, use_var=inputs, pipe_command="cat")
    dataset.set_filelist([path])
    return dataset


def main():
    with distcore.get_strategy() as strategy:
        inputs, loss, optimizer, watched = build()
        trainer = strategy.minimize(loss, optimizer, resume_from=arguments.resume)
        if not strategy.is_worker:
            return strategy.serve()
        rank = strategy.data_rank
        trainers = strategy.plan.world_size
        assert strategy.all_gather({"rank": "x" * rank}) == [{"rank": "x" * other} for other in range(trainers)]
        assert (strategy.broadcast(rank + 7), strategy.all_reduce(1.5)) == (7, 1.5 * trainers)
        before = state(trainer.evaluate, loss, watched, "before")
        strategy.barrier()
        reported = {"mean_loss": trainer.train(shares(rank, trainers)) or 0}
        if arguments.dataset:
            dataset = as_dataset(inputs, shares(rank, trainers), f"{arguments.output}.{rank}.txt")
            reported["dataset_loss"] = trainer.train(dataset) or 0
        strategy.barrier()
        if arguments.save:
            trainer.save(arguments.save)
        if strategy.is_main:
            np.savez(
                arguments.output,
                steps=trainer.steps,
                **reported,
                **before,
                **state(trainer.evaluate, loss, watched, "after"),
            )


if arguments.plain:
    plain()
else:
    main()
