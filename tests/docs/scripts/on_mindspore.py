import numpy as np
from mindspore import nn
from page import run


def build_network():
    return nn.Dense(4, 1, weight_init="zeros", bias_init="zeros")


dataset = [(np.ones(4, np.float32), np.ones(1, np.float32))] * 32

assert run("backends/mindspore.md", 0)["loss"] < 0.01
