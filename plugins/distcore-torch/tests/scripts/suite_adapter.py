"""EngineSuite's adapter for this backend."""

import runpy
from pathlib import Path

globals().update(runpy.run_path(str(Path(__file__).parents[4] / "tests/helpers/suite_network.py")))
KEYWORDS = {"tensor_plan": {"0": "colwise", "2": "rowwise"}}


def check_layout(engine):
    parallel = engine.strategy.plan.parallel
    first = engine.model[0].weight
    if engine.strategy.plan.world_size > 1 and (parallel.zero_stage > 1 or parallel.model_parallel > 1):
        assert first.to_local().numel() * 2 == first.numel()
    if parallel.zero_stage == 1 and engine.strategy.plan.world_size > 1:
        assert 0 < len(engine.optimizer.param_groups[0]["params"]) < 4
    assert first.is_meta == (parallel.pipeline_stage > 1 and not engine.strategy.is_main)
