"""One process that nothing launched, and that starts no script of its own."""

import os
import pickle
import sys
import warnings
from functools import partial
from unittest import mock

import cases
import lightning.pytorch
import lightning_fabric
import pytorch_lightning as pl
import renamed
import resumed
import torch
import toy
from cases import fabric_fit, fit
from pytorch_lightning.strategies import StrategyRegistry

import distcore
from distcore_lightning import LightningStrategy

TWO = {"resources": {"procs_per_node": 2}}


def plain():
    result = fit(env={"FROM_THE_CONFIG": "yes"})
    return result | {"has_group": torch.distributed.is_initialized(), "variable": os.environ.pop("FROM_THE_CONFIG")}


def in_notebook(case):
    flag = "pytorch_lightning.trainer.connectors.accelerator_connector._IS_INTERACTIVE"
    with mock.patch.object(sys, "ps1", ">>> ", create=True), mock.patch(flag, True):
        return case()


def forked(preset):
    strategy = cases.strategy_for(preset, **TWO)
    model = cases.model_for(strategy)

    def note():
        environment = distcore.get_environment()
        model.log("ranks", float(sum(strategy.all_gather(environment.global_rank + 1))))

    model.on_train_epoch_end = note
    with strategy:
        trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
        trainer.fit(model)
        afterwards = [strategy.all_gather("parent"), strategy.should_stop()]
    return toy.compare(model) | {"ranks": trainer.callback_metrics["ranks"].item(), "afterwards": afterwards}


def package_for(source):
    """Both copies are imported, so only the calling code can tell."""
    namespace = {"strategy": cases.strategy_for()}
    exec(source, namespace)
    return cases.lightning_class(namespace["native"]).partition(".strategies")[0]


def packages():
    return [
        package_for("import pytorch_lightning as pl; native = strategy.native"),
        package_for("import lightning as L; native = strategy.native"),
        package_for("from lightning.pytorch import Trainer; native = strategy.trainer_kwargs()['strategy']"),
        package_for("native = strategy.native; import lightning.pytorch"),
        package_for("import lightning; native = strategy.trainer_kwargs(package='pytorch_lightning')['strategy']"),
        package_for("from lightning import Fabric; native = strategy.fabric_kwargs()['strategy']"),
        package_for("from lightning_fabric import Fabric; native = strategy.fabric_kwargs()['strategy']"),
    ]


def keywords():
    bare = distcore.get_strategy("lightning", {})
    full = cases.strategy_for(precision="bf16", **TWO, **cases.ACCUMULATED)
    results = [bare.trainer_kwargs(), full.trainer_kwargs(), full.fabric_kwargs()]
    assert results[0]["strategy"] is bare.native
    return [{**given, "strategy": type(given["strategy"]).__name__} for given in results]


def unhandled_names():
    names = {*StrategyRegistry, *lightning.pytorch.strategies.StrategyRegistry}
    names |= set(lightning_fabric.strategies.STRATEGY_REGISTRY)
    return sorted(names - {*LightningStrategy.presets, *LightningStrategy.unsupported_presets})


def fp16_overflow():
    """The scaler's first scale is too large. A CPU has fp16 only through a plugin that the script makes."""
    strategy = cases.strategy_for()
    updates = []
    model = cases.model_for(strategy)
    optimizer = toy.optimizer_for(model.parameters())
    optimizer.register_step_post_hook(lambda *_: updates.append(None))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model.configure_optimizers = lambda: ([optimizer], [{"scheduler": scheduler, "interval": "step"}])
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**20, backoff_factor=2**-6))
    toy.trainer_for(pl, **strategy.trainer_kwargs(), plugins=[plugin]).fit(model)
    return {"updates": len(updates), "scheduler steps": scheduler.last_epoch}


def careless_loop():
    strategy = cases.strategy_for(**cases.ACCUMULATED)
    fabric = lightning_fabric.Fabric(**strategy.fabric_kwargs(package="lightning_fabric"))
    model = toy.network()
    model, optimizer = fabric.setup(model.eval(), toy.optimizer_for(model.parameters()))
    fabric.backward(toy.loss_of(model, toy.samples()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", distcore.DistcoreWarning)
        optimizer.step()
    return [str(warning.message).partition(",")[0] for warning in caught]


def pickled():
    trainer = toy.trainer_for(pl, **cases.strategy_for("ddp", **TWO).trainer_kwargs())
    copy = pickle.loads(pickle.dumps(trainer))
    return {"has_same_class": type(copy.strategy) is type(trainer.strategy), "world": copy.world_size}


def on_gpus(visible, **rank):
    """No GPU is touched: Lightning only counts them until it runs."""

    class Scheduler(distcore.ClusterEnvironment):
        name = "scheduler"

    environment = Scheduler(world_size=8, local_world_size=4, num_nodes=2, main_address="node0", main_port=1, **rank)
    strategy = distcore.get_strategy("lightning", {"resources": {"accelerator": "gpu"}}, environment=environment)
    with mock.patch("torch.cuda.device_count", return_value=visible):
        trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
    ranks = {name: getattr(trainer, name) for name in ("global_rank", "local_rank", "node_rank")}
    return {"device": str(trainer.strategy.root_device), **ranks, "sampler": trainer.distributed_sampler_kwargs}


def in_place(environ, **resources):
    place = distcore.get_environment(environ=environ)
    strategy = distcore.get_strategy("lightning", {"resources": resources}, environment=place)
    return toy.trainer_for(pl, **strategy.trainer_kwargs()).global_rank


POD = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_NPROC_PER_NODE": "2"}
POD |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": "29500", "KUBERNETES_PORT": "unused"}
CYCLIC = {"global_rank": 5, "local_rank": 2, "node_rank": 1}
toy.run_cases(
    {
        "plain": plain,
        **resumed.on_one_device(),
        **renamed.all_cases(),
        "plain fabric": partial(fabric_fit, **cases.ACCUMULATED),
        "packages": packages,
        "keywords": keywords,
        "unhandled names": unhandled_names,
        "careless loop": careless_loop,
        "fp16 overflow": fp16_overflow,
        "pickled": pickled,
        "all gpus visible": partial(on_gpus, 4, **CYCLIC),
        "one gpu visible": partial(on_gpus, 1, **CYCLIC, device_index=0),
        "second pod": partial(in_place, POD, nodes=2, procs_per_node=2),
        "pods apart": partial(in_place, POD, procs_per_node=2),
        "nodes unplaced": partial(in_place, {}, nodes=2),
        "other devices": partial(fit, "ddp", script={"devices": 3}, **TWO),
        "batch for one device": partial(fit, "ddp", script={"devices": 2}),
        "other precision": partial(fit, precision="bf16", script={"precision": "64-true"}),
        "other clipping": partial(fit, gradient_clipping=1, script={"gradient_clip_val": 2}),
        "other accumulation": partial(fit, script={"accumulate_grad_batches": 2}),
        "fp16": partial(fit, precision="fp16"),
        **{name: partial(fit, name) for name in ("ddp", "fsdp2")},
        "ddp_notebook": partial(forked, "ddp_notebook"),
        "forked fabric": partial(fabric_fit, "ddp_notebook", **TWO),
        "notebook without preset": partial(in_notebook, partial(forked, None)),
        "notebook with ddp": partial(in_notebook, cases.strategy_for("ddp", **TWO).setup),
        "deepspeed_stage_3_offload": partial(in_notebook, partial(fit, "deepspeed_stage_3_offload")),
        **{f"pickled under {preset}": partial(resumed.pickled_in_mid_epoch, preset) for preset in ("auto", "ddp")},
        **resumed.on_another_world_size(),
        "still alone": lambda: distcore.get_environment().name,
        "SIGTERM": partial(cases.stop, "SIGTERM"),
    }
)
