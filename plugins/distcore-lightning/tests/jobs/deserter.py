"""The process that started the ranks exits, while the other one waits for it in a collective."""

import sys

import cases
import pytorch_lightning as pl
import toy

strategy = cases.strategy_for(resources={"procs_per_node": 2})
trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
model = cases.model_for(strategy)
model.on_train_start = lambda: strategy.is_main and sys.exit(3)
try:
    trainer.fit(model)
except RuntimeError:
    toy.report("released")
