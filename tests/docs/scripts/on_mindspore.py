import mindspore
import numpy as np
from mindspore import nn
from page import run


def build_network():
    return nn.Dense(4, 1, weight_init="zeros", bias_init="zeros")


def batches(data_rank, data_parallel):
    return [(mindspore.Tensor(np.ones((2, 4), np.float32)), mindspore.Tensor(np.ones((2, 1), np.float32)))] * 10


assert float(run("backends/mindspore.md", 0)["loss"]) < 0.01
