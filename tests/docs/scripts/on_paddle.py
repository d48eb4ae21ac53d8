import paddle
from paddle.distributed import fleet  # noqa: F401
from paddle.distributed.fleet.meta_parallel import PipelineLayer  # noqa: F401
from page import run

import distcore

loss_fn = paddle.nn.MSELoss()
layers = [paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4)]


def build_model():
    return run("backends/paddle.md", 1)["model"]


def shares_of(data_rank):
    return [(paddle.ones([4, 4]), paddle.zeros([4, 4]))] * 20


before = [layer.weight.clone() for layer in layers]
run("backends/paddle.md", 0)
stage = distcore.get_environment().global_rank
moved = [bool((old != layer.weight).any()) for old, layer in zip(before, layers, strict=True)]
assert moved == [stage == 0, stage == 1]
