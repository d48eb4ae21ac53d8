"""The config has no resources, and the script asks Lightning for two devices, with two strategies made up front.

At the end, the process that started the ranks exits while the other rank waits for it in a collective. DeepSpeed's
engine still holds the process group, so destroying that frees nobody.
"""

import os
import sys

import cases
import pytorch_lightning as pl
import toy
import train

import distcore

strategies = [distcore.get_strategy("lightning", {"strategy": preset}) for preset in (None, "deepspeed_stage_3")]
results = {"fits": []}
for strategy in strategies:
    model = toy.module_class(pl)(4)
    trainer = toy.trainer_for(pl, strategy=strategy.native, devices=2)
    trainer.fit(model)
    seen = {"class": cases.lightning_class(trainer.strategy), "world": strategy.plan.world_size}
    seen["ranks"] = strategy.all_gather(distcore.get_environment().global_rank)
    results["fits"].append(toy.compare(model) | seen)
results |= {"launched": train.run(), "stop": cases.stop("SIGTERM"), "pid": os.getpid()}
toy.report(results)

strategy = cases.strategy_for()
model = cases.model_for(strategy)
trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
model.on_train_start = lambda: strategy.is_main and sys.exit(3)
trainer.fit(model)
