"""Switch off a Trainer's own handling of TERM, for which Lightning has no option.

Its handler starts a broadcast that the other ranks do not expect, and then ends the run without saving.
"""

from __future__ import annotations

import importlib
import signal
from typing import TYPE_CHECKING

from distcore_lightning.internals import do_nothing, replace, require

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def require_known_handler(package: str) -> None:
    """``release_stop_signals`` finds Lightning's handler by these names, and would otherwise leave it in place."""
    connectors = importlib.import_module(f"{package}.trainer.connectors.signal_connector")
    require(connectors._HandlersCompose([]), "signal_handlers")
    require(connectors._SignalConnector(None), "_original_handlers")


def release_stop_signals() -> None:
    """Remove a running Trainer's handling of TERM and USR1, so that distcore's works now and after ``fit()``."""
    for handler in getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", ()):
        originals = getattr(getattr(handler, "__self__", None), "_original_handlers", {})
        originals.pop(signal.SIGUSR1, None)
        if signal.SIGTERM in originals:
            signal.signal(signal.SIGTERM, originals.pop(signal.SIGTERM) or signal.SIG_DFL)


def use_lightnings_handlers(trainer: Trainer, enabled: bool) -> None:
    """Choose whether the Trainer's next run installs its handler."""
    connector = trainer._signal_connector
    epoch_loop = trainer.fit_loop.epoch_loop
    vars(connector).pop("register_signal_handlers", None)
    vars(epoch_loop).pop("_broadcast_sigterm_tensor", None)
    if enabled:
        return
    replace(connector, "register_signal_handlers", do_nothing)
    # Since 2.5.2, Lightning broadcasts the handler's flag before every batch. Leaving that on would only cost time.
    if hasattr(epoch_loop, "_broadcast_sigterm_tensor"):
        replace(epoch_loop, "_broadcast_sigterm_tensor", do_nothing)
