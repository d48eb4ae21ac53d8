"""The Engine's own check, a skipped step's buffers, and several optimizers, on two ranks. argv has a folder."""

import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import paddle
import pytest
from engine_script import BATCHES, Script, arrays, pair, sgd, share_of
from paddle import nn

import distcore
from distcore_paddle.collective.data_parallel import DataParallelGroups
from distcore_paddle.collective.workarounds import optimizers

FOLDER = Path(sys.argv[1])


def strategy_for(**parallel):
    return distcore.get_strategy("paddle", {"parallel": parallel, "batch": {"accumulation": 2}})


def broken_patches():
    with (
        strategy_for(zero_stage=1) as strategy,
        mock.patch.object(DataParallelGroups, "share_updates"),
        pytest.raises(distcore.DistcoreError, match=r"after step 1, first.weight .* on rank 1 differs from rank 0"),
    ):
        Script()(strategy)
    with (
        strategy_for(pipeline_stage=2) as strategy,
        mock.patch.object(optimizers, "step"),
        pytest.raises(distcore.DistcoreError, match=r"first.weight .* has not moved on rank 0 in the 3 updates"),
    ):
        Script()(strategy)


def an_edit_on_one_rank_is_not_saved():
    script = Script()
    with strategy_for() as strategy:
        engine, model = script.start(strategy)
        script.train(engine, model)
        model.last.bias.set_value(model.last.bias + 1e-3 * strategy.data_rank)
        with pytest.raises(distcore.DistcoreError, match=r"last.bias on rank 1 differs from rank 0"):
            engine.save(FOLDER / "edited")
    assert not (FOLDER / "edited").exists()


def stages_must_get_one_batch():
    with strategy_for(pipeline_stage=2) as strategy:
        engine, _ = Script().start(strategy)
        with pytest.raises(distcore.DistcoreError, match="ranks 0 and 1 split one model, but were given different"):
            engine.step(*pair(BATCHES[0] + strategy.environment.global_rank))


def a_group_may_have_no_learning_rate():
    def half_still(model):
        groups = [{"params": model.first.parameters(), "learning_rate": 0.0}, {"params": model[1:].parameters()}]
        return paddle.optimizer.Momentum(0.05, parameters=groups)

    with strategy_for(zero_stage=1) as strategy:
        Script(make_optimizer=half_still)(strategy)


def a_skipped_step_leaves_the_statistics():
    script = Script(make_model=lambda: nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1D(2)))
    with strategy_for() as strategy, warnings.catch_warnings():
        warnings.simplefilter("ignore", distcore.DistcoreWarning)
        engine, model = script.start(strategy)
        share = share_of(strategy, BATCHES[0])
        engine.step(*pair(share))
        before = arrays(model.state_dict())
        engine.step(*pair(share * (math.nan if strategy.is_main else 2.0)))
        assert before["1._mean"].any()
        assert [name for name, array in arrays(model.state_dict()).items() if (array != before[name]).any()] == []


def a_second_optimizer_is_checked_too():
    script = Script(make_optimizer=lambda model: [sgd(model.first), sgd(nn.Sequential(model.middle, model.last))])
    with strategy_for() as strategy:
        engine, model = script.start(strategy)
        engine.optimizers[1].step = lambda: None
        with pytest.raises(distcore.DistcoreError, match=r"middle.weight \(and 3 more\) has not moved"):
            script.train(engine, model)


broken_patches()
an_edit_on_one_rank_is_not_saved()
stages_must_get_one_batch()
a_group_may_have_no_learning_rate()
a_skipped_step_leaves_the_statistics()
a_second_optimizer_is_checked_too()
print("all cases passed")
