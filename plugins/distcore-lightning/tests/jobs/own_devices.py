"""The config has no resources, and the script asks Lightning for two devices, with two strategies made up front."""

import cases
import pytorch_lightning as pl
import toy

import distcore

strategies = [distcore.get_strategy("lightning", {"strategy": preset}) for preset in (None, "deepspeed_stage_3")]
results = []
for strategy in strategies:
    model, trainer = toy.module_class(pl)(4), toy.trainer_for(pl, strategy=strategy.native, devices=2)
    trainer.fit(model)
    seen = {"class": cases.lightning_class(trainer.strategy), "world": strategy.plan.world_size}
    results.append(toy.compare(model) | seen | {"ranks": strategy.all_gather(distcore.get_environment().global_rank)})
toy.report({"fits": results, "stop": cases.stop("SIGTERM")})
