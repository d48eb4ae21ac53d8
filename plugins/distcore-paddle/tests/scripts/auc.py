"""Evaluate an AUC twice in the middle of training."""

import json

import numpy as np
import paddle
from paddle import static

import distcore

THRESHOLDS = 4095
random = np.random.default_rng(0)
paddle.seed(0)


def make_batch():
    return {"ids": random.integers(1, 20, (32, 1)), "clicked": random.integers(0, 2, (32, 1))}


with distcore.get_strategy() as strategy:
    ids = static.data("ids", [-1, 1], "int64")
    clicked = static.data("clicked", [-1, 1], "int64")
    logits = static.nn.fc(paddle.reshape(static.nn.embedding(ids, [20, 4], is_sparse=True), [-1, 4]), 2) * 20
    chances = paddle.nn.functional.softmax(logits)
    auc, _, (_, _, positives, negatives) = static.auc(chances, clicked, num_thresholds=THRESHOLDS)
    trainer = strategy.minimize(paddle.nn.functional.cross_entropy(logits, clicked), paddle.optimizer.Adam(0.003))
    if strategy.is_worker:
        trainer.train(make_batch() for _ in range(20))
        batch = make_batch()
        for _ in range(100):  # an asynchronous push may still be on its way, and change the weights meanwhile
            scores = trainer.evaluate(batch, chances)
            values = [trainer.evaluate(batch, auc).item() for _ in range(2)]
            if np.array_equal(scores, trainer.evaluate(batch, chances)):
                break
        # Paddle counts two scores between the same thresholds as a tie.
        buckets = np.floor(scores[:, 1] * THRESHOLDS)
        labels = batch["clicked"][:, 0]
        pairs = np.sign(buckets[labels == 1][:, None] - buckets[labels == 0]).mean() / 2 + 0.5
        totals = [
            np.array(static.global_scope().find_var(variable.name).get_tensor()) for variable in (positives, negatives)
        ]
        result = {"values": values, "by_counting_pairs": float(pairs), "samples_in_totals": int(np.sum(totals))}
        print("result", json.dumps(result))
    else:
        strategy.serve()
