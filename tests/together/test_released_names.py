"""What programs and pickles of a release refer to is still there, wherever it has moved."""

import pickle
from dataclasses import replace
from pathlib import Path

import distcore


def test_a_plan_that_b3b8c6c_pickled_is_whole():
    stored = Path(__file__).parent / "released" / "plan.pickle"
    plan, environment, parallel, secret = pickle.loads(stored.read_bytes())
    config = {"parallel": {"model_parallel": 2, "zero_stage": 3}, "batch": {"global_size": 8}}
    config |= {"resources": {"procs_per_node": 4}, "torch": {"recompute": True}}
    today = distcore.get_strategy("torch", config)
    assert replace(plan, sections={}) == replace(today.plan, sections={})
    assert environment == today.environment
    # It keeps the default of its day, and gets today's for the options that it lacks.
    assert plan.options.model_dump() == today.plan.options.model_dump() | {"cast_parameters": False}
    assert plan.layout.groups("model") == [[0, 1], [2, 3]]
    assert plan.options.recompute is True
    assert parallel == distcore.ParallelConfig(zero_stage=2)
    assert secret.is_reference
