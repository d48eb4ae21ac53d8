"""Every preset and setting, on two launched ranks."""

import json
import os
import warnings
from functools import partial

import cases
import pytorch_lightning as pl
import toy
import train
from cases import ACCUMULATED, FAMILIES, SPLIT, fabric_fit, fit, fit_with_short_last_window, resume
from torch.distributed.fsdp import fully_shard

import distcore
from distcore_lightning import LightningStrategy


def with_config_path():
    path = toy.OUT / f"stage1-{os.getpid()}.config"
    path.write_text(json.dumps({"zero_optimization": {"stage": 1}}))
    os.environ["PL_DEEPSPEED_CONFIG_PATH"] = str(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", distcore.DistcoreWarning)
        result = fit("deepspeed_stage_3")
    del os.environ["PL_DEEPSPEED_CONFIG_PATH"]
    return result | {"warnings": [str(warning.message) for warning in caught]}


def from_deepspeed_json():
    path = toy.OUT / f"team-{os.getpid()}.json"
    zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": "auto"}
    batch = {"train_batch_size": 8, "gradient_accumulation_steps": 2}
    path.write_text(json.dumps({**batch, "gradient_clipping": 0.5, "zero_optimization": zero}))
    strategy = distcore.get_strategy("lightning", str(path))
    model = cases.model_for(strategy)
    trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
    trainer.fit(model)
    return toy.compare(model, clipping=0.5) | {"bucket": trainer.strategy.model.zero_reduce_bucket_size()}


def with_own_hook(configure, **config):
    class Own(toy.module_class(pl)):
        def configure_model(self):
            configure(self)

    strategy = cases.strategy_for("fsdp2", **config)
    model = Own(strategy.plan.batch.micro_size)
    toy.trainer_for(pl, **strategy.trainer_kwargs()).fit(model)
    return toy.compare(model)


def built_late(preset):
    """How a model that fits on no one device is made."""

    class Late(toy.module_class(pl)):
        def configure_model(self):
            self.layers = toy.network()

    model = Late(4)
    del model.layers
    toy.trainer_for(pl, **cases.strategy_for(preset).trainer_kwargs()).fit(model)
    return toy.compare(model)


def shard(model, part):
    fully_shard(part(model), mesh=model.device_mesh["data_parallel"])


def entered():
    with cases.strategy_for("ddp") as strategy:
        model = cases.model_for(strategy)
        toy.trainer_for(pl, **strategy.trainer_kwargs()).fit(model)
        return toy.compare(model) | {"sum": strategy.all_reduce(1.5)}


OTHER_STAGES = ("deepspeed_stage_1", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload")
OVERLAP = {"config": {"zero_optimization": {"overlap_comm": True}}}
toy.run_cases(
    {
        "launched": train.run,
        "entered": entered,
        **{name: partial(fit, name) for name in LightningStrategy.presets if "nvme" not in name},
        "no preset": fit,
        "stage 1 offload": partial(fit, parallel={"zero_stage": 1, "offload": "cpu"}),
        "tensor parallel": partial(fit, **SPLIT, gradient_clipping=0.5),
        "nothing split": partial(with_own_hook, lambda model: None, **SPLIT),
        "script shards all": partial(with_own_hook, partial(shard, part=lambda model: model.layers)),
        "script shards one": partial(with_own_hook, partial(shard, part=lambda model: model.layers[2])),
        **{f"accumulated {name}": partial(fit, name, **ACCUMULATED) for name in FAMILIES},
        **{f"windows {name}": partial(fit_with_short_last_window, name) for name in (*FAMILIES, *OTHER_STAGES)},
        "windows stage 0": partial(fit_with_short_last_window, deepspeed={"config": {"steps_per_print": 100}}),
        "windows overlap_comm": partial(fit_with_short_last_window, "deepspeed_stage_1", deepspeed=OVERLAP),
        **{f"native {name}": partial(fit, name, only_native=True, **ACCUMULATED) for name in FAMILIES},
        **{f"bf16 {name}": partial(fit, name, precision="bf16", only_native=True) for name in FAMILIES},
        **{f"resume {name}": partial(resume, name) for name in FAMILIES},
        **{f"fabric {name}": partial(fabric_fit, name, **ACCUMULATED) for name in FAMILIES},
        **{f"unified {name}": partial(fit, name, "lightning.pytorch") for name in FAMILIES},
        **{f"unified fabric {name}": partial(fabric_fit, name, "lightning.fabric") for name in FAMILIES},
        **{f"fabric {name}": partial(fabric_fit, name, **ACCUMULATED) for name in OTHER_STAGES},
        **{f"late {name}": partial(built_late, name) for name in FAMILIES},
        "fabric tensor parallel": partial(fabric_fit, **SPLIT, **ACCUMULATED),
        "script clips": partial(fit, "deepspeed_stage_2", script={"gradient_clip_val": 0.5}),
        "three devices": partial(fit, "ddp", script={"devices": 3}),
        "config path": with_config_path,
        "json": from_deepspeed_json,
        "SIGTERM": partial(cases.stop, "SIGTERM"),
        "SIGUSR1": partial(cases.stop, "SIGUSR1"),
    }
)
