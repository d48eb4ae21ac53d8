import json
import os

import paddle
from paddle.distributed import fleet  # noqa: F401
from paddle.distributed.fleet.meta_parallel import PipelineLayer  # noqa: F401
from page import run

import distcore

os.environ["DISTCORE_CONFIG"] = json.dumps(
    {"backend": "paddle", "parallel": {"pipeline_stage": 2}, "batch": {"global_size": 4}}
)
criterion = paddle.nn.MSELoss()
layers = [paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4)]
dataset = [(paddle.ones([4]), paddle.zeros([4]))] * 10
stage = distcore.get_environment().global_rank


def make_model():
    return run("backends/paddle.md", 1)["model"]


def shares_of(data_rank):
    return [(paddle.ones([4, 4]), paddle.zeros([4, 4]))] * 20


make_optimizer = run("backends/paddle.md", 0)["make_optimizer"]
assert sorted(paddle.load("model.pdparams")) == ["0.bias", "0.weight", "1.bias", "1.weight"]

before = [layer.weight.clone() for layer in layers]
run("backends/paddle.md", 2)
moved = [bool((old != layer.weight).any()) for old, layer in zip(before, layers, strict=True)]
assert moved == [stage == 0, stage == 1]
