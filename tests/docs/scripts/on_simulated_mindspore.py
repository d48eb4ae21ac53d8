import mindspore
import numpy as np
from mindspore import nn, ops
from page import run

import distcore  # noqa: F401


class Layer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = mindspore.Parameter(np.ones((32, 32), np.float32))
        self.matmul = ops.MatMul()

    def construct(self, x):
        return self.matmul(x, self.weight)


class Network(nn.Cell):
    @mindspore.lazy_inline
    def __init__(self):
        super().__init__()
        self.first = Layer()
        self.second = Layer()

    def construct(self, x):
        return self.second(self.first(x)).mean()


build_model = Network
names = run("backends/mindspore.md", 1)
with names["strategy"]:
    names["step"].compile(mindspore.Tensor(np.ones((16, 32), np.float32)))
assert names["model"].first.weight.shape == (32, 16)
