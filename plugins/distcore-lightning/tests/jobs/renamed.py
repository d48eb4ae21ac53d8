"""A Lightning in which one of the names that distcore replaces or overrides is gone."""

import inspect
from contextlib import ExitStack, contextmanager
from functools import partial

import cases
import pytorch_lightning as pl
from pytorch_lightning.core import saving
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from pytorch_lightning.trainer.connectors import signal_connector

from distcore_lightning import build

#: Each name, what has it, and a preset that needs it.
NAMES = {
    "register_signal_handlers": (signal_connector._SignalConnector, None),
    "_load_combined_loader_states": (_FitLoop, None),
    "on_run_start": (_TrainingEpochLoop, None),
    "_get_monitor_value": (_TrainingEpochLoop, None),
    "_configure_launcher": (SingleDeviceStrategy, None),
    "configure_ddp": (DDPStrategy, "ddp"),
    "on_load_checkpoint": (pl.Callback, None),
    "pl_load": (saving, None),
}
#: The same for attributes that an object's constructor sets.
ATTRIBUTES = {
    "_original_handlers": (signal_connector._SignalConnector, None),
    "signal_handlers": (signal_connector._HandlersCompose, None),
}


@contextmanager
def removed(owner, name):
    with ExitStack() as stack:
        holders = inspect.getmro(owner) if inspect.isclass(owner) else [owner]
        for holder in holders:
            if name in vars(holder):
                stack.callback(setattr, holder, name, vars(holder)[name])
                delattr(holder, name)
        yield


@contextmanager
def never_set(owner, name):
    construct = owner.__init__

    def construct_without(self, *arguments, **keywords):
        construct(self, *arguments, **keywords)
        delattr(self, name)

    owner.__init__ = construct_without
    try:
        yield
    finally:
        owner.__init__ = construct


def fit_with(change, name, owner, preset):
    build._extended_class.cache_clear()
    with change(owner, name):
        return cases.fit(preset)


def all_cases():
    methods = {f"without {name}": partial(fit_with, removed, name, *rest) for name, rest in NAMES.items()}
    return methods | {f"without {name}": partial(fit_with, never_set, name, *rest) for name, rest in ATTRIBUTES.items()}
