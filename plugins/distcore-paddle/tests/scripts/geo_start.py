"""Start a geo job whose trainers draw different first values, and say whether they then hold trainer 0's."""

import numpy as np
import paddle
from paddle import static
from paddle.distributed import fleet

import distcore

with distcore.get_strategy() as strategy:
    rank = strategy.environment.global_rank or 0
    paddle.seed(rank)
    ids = static.data("ids", [-1, 1], "int64")
    tables = ["a", "b", "c"]
    rows = sum(static.nn.embedding(ids, [4, 2], is_sparse=True, param_attr=name) for name in tables)
    trainer = strategy.minimize(static.nn.fc(rows, 1, weight_attr="dense").mean(), paddle.optimizer.SGD(0.1))
    if strategy.is_worker:
        held = [trainer.evaluate({"ids": np.array([[0]])}, name).tolist() for name in (*tables, "dense")]
        print("agreed", held == strategy.broadcast(held))
        for _ in range(300):  # the deadlock is a matter of chance
            fleet.fleet._runtime_handle._communicator.init_params({})
    else:
        strategy.serve()
