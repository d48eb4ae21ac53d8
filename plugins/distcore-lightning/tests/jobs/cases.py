"""Trainings that several jobs share."""

import functools
import importlib
import os
import signal

import pytorch_lightning
import toy

import distcore

ACCUMULATED = {"batch": {"global_size": 8, "micro_size": 2}, "gradient_clipping": 0.5}
FAMILIES = ("ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2")
SPLIT = {"parallel": {"model_parallel": 2}}


def strategy_for(preset=None, **config):
    return distcore.get_strategy("lightning", {"strategy": preset, "batch": {"global_size": 8}, **config})


def model_for(strategy, pl=pytorch_lightning, **keywords):
    class Split(toy.module_class(pl)):
        def configure_model(self):
            toy.split_layers(self.layers, self.device_mesh)

    cls = Split if strategy.plan.parallel.model_parallel > 1 else toy.module_class(pl)
    return cls(strategy.plan.batch.micro_size, **keywords)


def lightning_class(native):
    return next(f"{c.__module__}.{c.__name__}" for c in type(native).__mro__ if "distcore" not in c.__module__)


def fit(preset=None, package="pytorch_lightning", width=16, script=None, only_native=False, **config):
    pl = importlib.import_module(package)
    strategy = strategy_for(preset, **config)
    keywords = {"strategy": strategy.native} if only_native else strategy.trainer_kwargs()
    model = model_for(strategy, pl, width=width)
    trainer = toy.trainer_for(pl, **keywords | (script or {}))
    seen = {}

    def look_at_the_wrapper():
        wrapper = trainer.strategy.model
        seen["find_unused"] = getattr(wrapper, "find_unused_parameters", None)
        if hasattr(wrapper, "zero_optimization_stage"):
            offloads = (wrapper.zero_offload_optimizer(), wrapper.zero_offload_param())
            seen["zero"] = [wrapper.zero_optimization_stage(), *(offload and offload.device for offload in offloads)]

    model.on_train_start = look_at_the_wrapper
    trainer.fit(model)
    seen |= {"class": lightning_class(trainer.strategy), "dtypes": sorted(model.dtypes), "world": trainer.world_size}
    return toy.compare(model, clipping=trainer.gradient_clip_val, width=width) | seen


def fit_with_short_last_window(preset=None, **config):
    """Each rank has 12 batches an epoch, so windows of 5 leave one of 2. Nothing is clipped."""
    strategy = distcore.get_strategy(
        "lightning", {"strategy": preset, "batch": {"micro_size": 2, "accumulation": 5}, **config}
    )
    model = model_for(strategy)
    trainer = toy.trainer_for(pytorch_lightning, **strategy.trainer_kwargs(), max_epochs=2)
    trainer.fit(model)
    return toy.compare(model, epochs=2, global_size=20) | {"steps": trainer.global_step}


def resume(preset, **config):
    """Also the second Trainer from one Strategy, and a validation on its own."""
    strategy = strategy_for(preset, **config)
    pl = pytorch_lightning
    path = toy.OUT / f"{preset}.ckpt"
    trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
    trainer.fit(model_for(strategy))
    trainer.save_checkpoint(path)
    strategy.barrier()
    model = model_for(strategy)
    trainer = toy.trainer_for(pl, **strategy.trainer_kwargs(), max_epochs=2)
    trainer.fit(model, ckpt_path=path)
    result = toy.compare(model, epochs=2)
    trainer.limit_val_batches = 1.0
    trainer.validate(model, toy.loader(4, **trainer.distributed_sampler_kwargs), verbose=False)
    plain = toy.network()
    plain.load_state_dict(dict(zip(plain.state_dict(), toy.reference(epochs=2), strict=True)))
    return result | {"losses": [trainer.callback_metrics["loss"].item(), toy.loss_of(plain, toy.samples()).item()]}


def fabric_fit(preset=None, package="lightning_fabric", **config):
    lightning_fabric = importlib.import_module(package)
    strategy = strategy_for(preset, **config)
    split = toy.split_layers if strategy.plan.parallel.model_parallel > 1 else None
    fabric = lightning_fabric.Fabric(**strategy.fabric_kwargs(parallelize_fn=split))
    return fabric.launch(fabric_loop, strategy)


def fabric_loop(fabric, strategy):
    model = toy.network()
    model, optimizer = fabric.setup(model, toy.optimizer_for(model.parameters()))
    sampling = getattr(fabric.strategy, "distributed_sampler_kwargs", {})
    for batch in toy.loader(strategy.plan.batch.micro_size, **sampling):
        strategy.fabric_step(fabric, model, optimizer, functools.partial(toy.loss_of, model, batch))
    seen = {"class": lightning_class(fabric.strategy), "world": fabric.world_size}
    return toy.compare(model, clipping=strategy.plan.gradient_clipping) | seen


def stop(name, **config):
    """The last rank alone is signalled, in its third step."""
    strategy = strategy_for(**config)
    model = model_for(strategy)
    trainer = toy.trainer_for(pytorch_lightning, **strategy.trainer_kwargs())

    def poll(*_):
        if trainer.global_step == 3 and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), getattr(signal, name))
        trainer.should_stop = strategy.should_stop()

    model.on_train_batch_end = poll
    trainer.fit(model)
    os.kill(os.getpid(), getattr(signal, name))  # fatal, if the trap went with the Trainer
    return {"steps": trainer.global_step, "afterwards": strategy.should_stop()}
