"""Learn to count the ids in a row that are not padding."""

import numpy as np
import paddle
from paddle import static

import distcore

random = np.random.default_rng(0)
BATCHES = [[random.integers(0, 20, random.integers(1, 5)) * (10**11 + 1) for _ in range(9)] for _ in range(10)]


def as_batch(rows):
    ids = paddle.base.create_lod_tensor(np.concatenate(rows)[:, None], [list(map(len, rows))], paddle.CPUPlace())
    return {"ids": ids, "count": np.array([[np.count_nonzero(row)] for row in rows], "float32")}


with distcore.get_strategy() as strategy:
    paddle.seed(0)
    ids = static.data("ids", [-1, 1], "int64", lod_level=1)
    count = static.data("count", [-1, 1], "float32")
    pooled = static.nn.sequence_pool(static.nn.sparse_embedding(ids, [10**9, 4], padding_idx=0), "sum")
    loss = (static.nn.fc(pooled, 1, weight_attr="dense") - count).square().mean()
    trainer = strategy.minimize(loss, paddle.optimizer.SGD(0.05))
    if strategy.is_worker:
        seen = as_batch(BATCHES[0])
        first = trainer.evaluate(seen)
        trainer.train(as_batch(rows[strategy.data_rank :: strategy.plan.world_size]) for rows in BATCHES)
        if strategy.is_main:
            print("first loss", first, "final loss", trainer.evaluate(seen))
            print("weights", np.append(trainer.evaluate(seen, "dense"), trainer.evaluate(seen, pooled)).tolist())
    else:
        strategy.serve()
