"""Train two tables with SGD on a linear loss, whose gradients are the same whenever the servers apply them."""

import json
import time

import numpy as np
import paddle
from paddle import static
from paddle.nn import initializer

import distcore

WIDTH = 4
STEPS = 10

with distcore.get_strategy() as strategy:
    words, friends, adverts = (static.data(name, [-1, 1], "int64") for name in ("words", "friends", "adverts"))
    small = paddle.ParamAttr("bounded", initializer.TruncatedNormal(std=0.01))
    bounded = static.nn.embedding(words, [10, WIDTH], is_sparse=True, param_attr=small, padding_idx=0)
    shared = static.nn.embedding(friends, [10, WIDTH], is_sparse=True, param_attr=small, padding_idx=0)
    unbounded = static.nn.sparse_embedding(adverts, [10, WIDTH], param_attr="unbounded")
    joined = paddle.concat([paddle.reshape(rows, [-1, WIDTH]) for rows in (bounded, shared, unbounded)], axis=1)
    assigned = initializer.Assign(np.full([1], 0.25, "float32"))
    truncated = initializer.TruncatedNormal(std=0.01)
    first, second = (assigned, truncated) if strategy.plan.strategy == "heter" else (truncated, assigned)
    dense = [paddle.create_parameter([1], "float32", default_initializer=start) for start in (first, second)]
    loss = paddle.mean(joined) * (3 * WIDTH) + paddle.mean(dense[0]) + paddle.mean(dense[1])
    trainer = strategy.minimize(loss, paddle.optimizer.SGD(4.0))
    if strategy.is_worker:
        ids = np.array([[3], [3], [3], [5]])
        batch = {"words": ids, "friends": ids * 0 + 7, "adverts": ids}
        watched = {"bounded": bounded, "shared": shared, "unbounded": unbounded, "dense": dense[0]}

        def settled():
            """The values, once the servers have applied every push."""
            previous = None
            while True:
                values = {name: np.squeeze(trainer.evaluate(batch, variable)) for name, variable in watched.items()}
                if previous and all(np.array_equal(values[name], previous[name]) for name in values):
                    return values
                previous = values
                time.sleep(1)

        trainer.train([batch])  # a row's first push only draws its later columns
        before = settled()
        trainer.train([batch] * STEPS)
        after = settled()
        moved = {name: ((before[name] - after[name]) / STEPS).tolist() for name in watched}
        print("result", json.dumps({"moved": moved, "drawn": abs(before["bounded"][:, 1:]).max().item()}))
    else:
        strategy.serve()
