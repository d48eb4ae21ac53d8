"""The Engine's own check, a skipped step's statistics, and several optimizers, on two ranks. argv has a folder."""

import contextlib
import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

import distcore
from distcore_mindspore.runtime.tensors import StableMemory

FOLDER = Path(sys.argv[1])


def sgd(model, rate=0.1):
    return nn.SGD(model.trainable_params(), rate)


@contextlib.contextmanager
def new_engine(make_optimizer=sgd):
    mindspore.set_seed(0)
    model = nn.SequentialCell(nn.Dense(4, 2, has_bias=False), nn.BatchNorm1d(2))
    with distcore.get_strategy("mindspore", {}) as strategy:
        yield strategy.engine(model, make_optimizer, lambda model, x: ops.mse_loss(model(x), x[:, :2]))


def train(engine, steps, factor=1.0):
    for _ in range(steps):
        generator = np.random.default_rng([engine.steps, engine.strategy.data_rank])
        engine.step(Tensor(generator.normal(size=(4, 4)) * factor, mindspore.float32))


def state_of(model):
    return {name: parameter.asnumpy().copy() for name, parameter in model.parameters_and_names()}


def gradients_that_are_not_averaged():
    with (
        mock.patch.object(nn.DistributedGradReducer, "construct", lambda self, gradients: gradients),
        new_engine() as engine,
        pytest.raises(distcore.DistcoreError, match=r"after step 1, 0.weight .* on rank 1 differs from rank 0"),
    ):
        train(engine, 3)


def updates_that_miss_a_weight():
    """Without that guard, the optimizer's graph goes on updating the memory that the weight had before set_data."""
    with mock.patch.object(StableMemory, "restored", contextlib.nullcontext), new_engine() as engine:
        train(engine, 1)
        weight = engine.model[0].weight
        weight.set_data(Tensor(weight.asnumpy() * 0.5))
        with pytest.raises(distcore.DistcoreError, match=r"0.weight has not moved on ranks 0, 1"):
            train(engine, 5)


def an_edit_on_one_rank_is_not_saved():
    with new_engine() as engine:
        train(engine, 4)
        beta = engine.model[1].beta
        beta.set_data(beta + 1e-3 * engine.strategy.data_rank)
        with pytest.raises(distcore.DistcoreError, match=r"1.beta on rank 1 differs from rank 0"):
            engine.save(FOLDER / "edited")
    assert not (FOLDER / "edited").exists()


def a_warm_up_may_move_nothing():
    with new_engine(lambda model: sgd(model, [0.0] * 4 + [0.1] * 2)) as engine:
        train(engine, 6)
        engine.save(FOLDER / "warmed up")


def a_skipped_step_leaves_the_statistics():
    with new_engine() as engine:
        train(engine, 1)
        before = state_of(engine.model)
        train(engine, 1, factor=math.nan if engine.strategy.is_main else 2.0)
        assert before["1.moving_mean"].any()
        assert [name for name, array in state_of(engine.model).items() if (array != before[name]).any()] == []


def a_second_optimizer_is_checked_too():
    with new_engine(lambda model: [sgd(model[0]), sgd(model[1])]) as engine:
        engine.optimizers[1].construct = lambda gradients: None
        with pytest.raises(distcore.DistcoreError, match=r"1.gamma \(and 1 more\) has not moved"):
            train(engine, 6)


warnings.simplefilter("ignore", distcore.DistcoreWarning)
gradients_that_are_not_averaged()
updates_that_miss_a_weight()
an_edit_on_one_rank_is_not_saved()
a_warm_up_may_move_nothing()
a_skipped_step_leaves_the_statistics()
a_second_optimizer_is_checked_too()
print("all cases passed")
