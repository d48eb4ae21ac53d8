"""A lone process enters its strategy twice, and the rank that it started then fails."""

import os
import sys

import cases
import pytorch_lightning as pl
import toy

results = []
for preset in ("deepspeed_stage_2", "deepspeed_stage_3"):
    strategy = cases.strategy_for(preset, resources={"procs_per_node": 2}, env={"FROM_THE_CONFIG": "yes"})
    before = dict(os.environ)
    with strategy:
        variables = strategy.all_gather(os.environ["FROM_THE_CONFIG"])
        model = cases.model_for(strategy)
        toy.trainer_for(pl, **strategy.trainer_kwargs()).fit(model)
        result = toy.compare(model) | {"variables": variables}
    results.append(result | {"is_restored": dict(os.environ) == before})
toy.report(results)
sys.exit(0 if strategy.is_main else 7)
