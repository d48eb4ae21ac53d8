"""Turns the torch backend into one whose Engine ignores clipping, accumulation and precision."""

import dataclasses
import runpy
from pathlib import Path

from distcore_torch.torch_strategy import TorchStrategy

globals().update(runpy.run_path(str(Path(__file__).with_name("suite_adapter.py"))))
careful_engine = TorchStrategy.engine


def careless_engine(strategy, *arguments, **keywords):
    plan = strategy.plan
    careless = object.__new__(TorchStrategy)
    config = plan.config.replace(gradient_clipping=None, precision="fp32")
    batch = plan.batch.replace(accumulation=1, micro_size=None)
    vars(careless).update(vars(strategy), plan=dataclasses.replace(plan, config=config, batch=batch))
    return careful_engine(careless, *arguments, **keywords)


TorchStrategy.engine = careless_engine
