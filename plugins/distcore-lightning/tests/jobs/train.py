"""An ordinary script, which never calls setup(). It reports how this rank saw the job."""

import os

import pytorch_lightning as pl
import toy
from pytorch_lightning.utilities import rank_zero_only

import distcore

CONFIG = {"batch": {"global_size": 8}, "env": {"FROM_THE_CONFIG": "yes"}}
ran_rank_zero_code = rank_zero_only(lambda: True)()


def run(config=CONFIG):
    strategy = distcore.get_strategy("lightning", config)
    model = toy.module_class(pl)(strategy.plan.batch.micro_size)
    trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
    trainer.fit(model)
    environment = distcore.get_environment()
    return {
        **toy.compare(model),
        "rank": trainer.global_rank,
        "place": [trainer.node_rank, trainer.local_rank, trainer.world_size],
        "detected": [environment.name, environment.global_rank, environment.creates_processes_externally],
        "gathered": strategy.all_gather(strategy.environment.global_rank),
        "is_main": strategy.is_main,
        "ran_rank_zero_code": bool(ran_rank_zero_code),
        "variable": os.environ.get("FROM_THE_CONFIG"),
    }


if __name__ == "__main__":
    toy.report(run(config=None))  # which is then read from DISTCORE_CONFIG
