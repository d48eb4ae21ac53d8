"""EngineSuite's adapter for this backend."""

import runpy
from pathlib import Path

globals().update(runpy.run_path(str(Path(__file__).parents[4] / "tests/helpers/suite_network.py")))


def check_layout(engine):
    plan = engine.strategy.plan
    first = engine.model[0].weight
    assert engine.native.zero_optimization_stage() == plan.parallel.zero_stage
    if plan.parallel.zero_stage == 3:
        assert first.ds_tensor.numel() * plan.world_size == first.ds_numel
    assert first.is_meta == (plan.parallel.pipeline_stage > 1 and not engine.strategy.is_main)
