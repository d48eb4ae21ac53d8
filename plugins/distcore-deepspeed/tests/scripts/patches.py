"""Releases of DeepSpeed that are not the one that distcore knows."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import deepspeed
import scenarios

OWNERS = {
    "engine": lambda engine: engine,
    "optimizer": lambda engine: engine.optimizer,
    "offload": lambda engine: engine.optimizer.parameter_offload,
    "coordinator": lambda engine: engine.optimizer.parameter_offload.get_param_coordinator(),
}


def rename(owner, name):
    """DeepSpeed goes on using the attribute, whereas distcore no longer finds it, and assigns it to no effect."""
    kept = {name: getattr(owner, name)}
    vars(owner).pop(name, None)

    def is_distcore():
        return sys._getframe(2).f_globals["__name__"].startswith("distcore")

    def read(_):
        if is_distcore():
            raise AttributeError(name)
        return kept[name]

    def write(_, value):
        if not is_distcore():
            kept[name] = value

    kind = type(owner)
    owner.__class__ = type(kind.__name__, (kind,), {name: property(read, write), "__getattr__": no_such_attribute})


def no_such_attribute(owner, name):
    raise AttributeError(name)


@contextmanager
def changing_each_engine(change):
    initialize = deepspeed.initialize

    def initialize_and_change(**keywords):
        made = initialize(**keywords)
        change(made[0])
        return made

    with mock.patch.object(deepspeed, "initialize", initialize_and_change):
        yield


def without_a_name(config, owner, name):
    with changing_each_engine(lambda engine: rename(OWNERS[owner](engine), name)):
        scenarios.one_habit(config, "step")


def on_another_release(version, is_allowed=False):
    variables = {"DISTCORE_ALLOW_UNTESTED_DEEPSPEED": "1" if is_allowed else ""}
    with mock.patch.object(deepspeed, "__version__", version), mock.patch.dict(os.environ, variables):
        return scenarios.one_habit({"parallel": {"zero_stage": 2}}, "step")


#: Ways in which a release could undo a patch and keep every name, each with the function that then does nothing.
BREAKAGES = {
    "no parameter counts as used": "distcore_deepspeed.internals.backward_reduction.Stage2Reduction._complete",
    "gradients are not averaged": "deepspeed.runtime.engine.DeepSpeedEngine.buffered_allreduce_fallback",
    "weights are not gathered": "deepspeed.runtime.zero.stage_1_and_2.all_gather_dp_groups",
    "master weights are not copied back": (
        "deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3._reassign_or_swap_out_partitioned_parameters"
    ),
}


def with_a_breakage(config, kind):
    with mock.patch(BREAKAGES[kind]), scenarios.engine_for(config) as engine:
        for _ in range(4):
            scenarios.step(engine)
