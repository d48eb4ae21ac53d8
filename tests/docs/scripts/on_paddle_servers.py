import os

import numpy as np
import paddle
from paddle import static
from page import run

import distcore  # noqa: F401

held_out = {"ids": np.arange(1, 9).reshape(8, 1), "clicked": np.ones((8, 1), "float32")}


def build_loss():
    rows = static.nn.embedding(static.data("ids", [-1, 1], "int64"), [9, 4], is_sparse=True, param_attr="embedding")
    logits = static.nn.fc(paddle.reshape(rows, [-1, 4]), 1)
    return paddle.nn.functional.binary_cross_entropy_with_logits(logits, static.data("clicked", [-1, 1], "float32"))


def batches_of(data_rank):
    return [held_out] * 50


if run("backends/paddle.md", 3)["strategy"].is_worker:
    assert os.listdir("model")
