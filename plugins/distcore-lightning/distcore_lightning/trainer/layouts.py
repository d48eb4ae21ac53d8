"""A Trainer's strategies for one device, DDP and FSDP2."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from distcore_lightning.internals import do_nothing, overrides
from distcore_lightning.layouts.ddp import Replicas
from distcore_lightning.layouts.devices import OneDevice
from distcore_lightning.layouts.fsdp import Sharding, saved_keys
from distcore_lightning.layouts.sharding import units_of
from distcore_lightning.trainer.loop import NEEDS_WHOLE_MODEL, TrainerLoop

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

    from distcore_torch.guards import FullySharded

#: The key in a sharded checkpoint for the optimizers whose state is made up.
_UNSTEPPED = "distcore_unstepped_optimizers"


class TrainerAlone(TrainerLoop, OneDevice):
    """One device, with no process group."""


class TrainerReplicas(Replicas, TrainerLoop):
    @overrides
    def configure_ddp(self) -> None:
        super().configure_ddp()
        self.watch(self.model)  # now, since configure_optimizers() comes next and may freeze or thaw parameters

    @overrides
    def on_train_start(self) -> None:
        super().on_train_start()
        # Only now, since a script's own hook for the gradients comes first.
        if self.world_size > 1 and self.job.computes_on_gloo:
            for reduction in self.reductions:
                reduction.average_few_gradients_quickly()

    @overrides
    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        super().pre_backward(closure_loss)
        if not self.lightning_module.automatic_optimization:  # Lightning has just prepared the reducer itself
            for reduction in self.reductions:
                reduction.is_prepared = reduction.wrapper.require_backward_grad_sync

    @overrides
    def teardown(self) -> None:
        self.stop_watching()
        super().teardown()


class TrainerSharding(Sharding, TrainerLoop):
    loads_folders = True
    #: Within a ``training_step``, how many backward passes and updates it has made; otherwise None.
    _interruptions: int | None = None
    #: Where batches are accumulated, the guard that compares the ranks' calls once for all of an update's batches.
    _window_guard: FullySharded | None = None
    _is_in_window = False

    def unsuited_callbacks(self) -> dict[str, str]:
        return {"StochasticWeightAveraging": NEEDS_WHOLE_MODEL, "WeightAveraging": NEEDS_WHOLE_MODEL}

    @property
    def gathers_weights(self) -> bool:
        """The model's own unit stays gathered after the first batch."""
        return any(unit is not self.lightning_module for unit in units_of(self.lightning_module))

    def lay_out(self, trainer: Trainer) -> None:
        model = self.lightning_module
        self.reshard()
        self.shard(model)
        # Lightning refuses a module without this hook, since it assumes that nothing has sharded it.
        model.configure_model = do_nothing
        try:
            super().lay_out(trainer)
        finally:
            del model.configure_model
        self.watch(model, is_trained=self.is_fitting)
        self._window_guard = None
        self._is_in_window = False
        if self._unit_guards and trainer.accumulate_grad_batches > 1:
            self._window_guard = self._unit_guards[0]
            self._window_guard.compare_once_a_step(replicas=None)

    def _checking_window(self) -> AbstractContextManager[None]:
        guard = self._window_guard
        if guard is None:
            return nullcontext()
        if not self._is_in_window:
            self._is_in_window = True
            guard.begin_step(self.lightning_module.trainer.accumulate_grad_batches)
        return guard.checking_step()

    def complete_gradients(self, optimizer: Optimizer) -> None:
        if self._window_guard is not None and self._is_in_window:  # before clipping makes a collective of its own
            self._is_in_window = False
            self._window_guard.sum_step((), reached=())
        super().complete_gradients(optimizer)

    @overrides
    def training_step(self, *arguments: Any, **keywords: Any) -> object:
        self._interruptions = 0
        try:
            with self._checking_window(), self.running_forward(self._interruptions):
                return super().training_step(*arguments, **keywords)
        finally:
            self._interruptions = None

    @overrides
    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        with self._checking_window():
            loss = super().backward(*arguments, **keywords)
        self._continue_step()
        return loss

    @overrides
    def optimizer_step(self, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> object:
        interruptions = self._interruptions
        self._interruptions = None  # a closure's backward pass is followed by the update, not by more forward code
        result = super().optimizer_step(optimizer, *arguments, **keywords)
        self._interruptions = interruptions
        self._continue_step()
        return result

    def _continue_step(self) -> None:
        """With manual optimization, more forward code may follow a backward pass or an update."""
        if self._interruptions is not None:
            self._interruptions += 1
            self.begin_forward(self._interruptions)

    @overrides
    def validation_step(self, *arguments: Any, **keywords: Any) -> object:
        with self.running_forward("evaluating"):
            return super().validation_step(*arguments, **keywords)

    @overrides
    def test_step(self, *arguments: Any, **keywords: Any) -> object:
        with self.running_forward("evaluating"):
            return super().test_step(*arguments, **keywords)

    @overrides
    def predict_step(self, *arguments: Any, **keywords: Any) -> object:
        with self.running_forward("evaluating"):
            return super().predict_step(*arguments, **keywords)

    @overrides
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """torch makes up the state of an optimizer that has none by stepping it, and Adam would count that step."""
        is_unstepped = not optimizer.state
        state: dict[str, Any] = super().optimizer_state(optimizer)
        if is_unstepped:
            optimizer.state.clear()
        return state

    @overrides
    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        checkpoint[_UNSTEPPED] = [index for index, optimizer in enumerate(self.optimizers) if not optimizer.state]
        super().save_checkpoint(checkpoint, *arguments, **keywords)

    @overrides
    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        # torch demands every setting that a group has now, such as the initial_lr that lr_find() has added.
        saved = set(saved_keys(Path(self.broadcast(path))))
        for number, optimizer in enumerate(self.optimizers):
            for place, group in enumerate(optimizer.param_groups):
                prefix = (f"optimizer_{number}", "param_groups", place)
                known = {key[3] for key in saved if key[:3] == prefix}
                if known:
                    for setting in group.keys() - known - optimizer.defaults.keys() - {"params"}:
                        del group[setting]
        checkpoint = super().load_checkpoint(path, *arguments, **keywords)
        for index in checkpoint.pop(_UNSTEPPED, ()):
            if index < len(self.optimizers):
                self.optimizers[index].state.clear()
        return checkpoint

    @overrides
    def on_validation_end(self) -> None:
        self.reshard()  # the script may now thaw or edit parameters

    on_test_end = on_validation_end
    on_predict_end = on_validation_end

    @overrides
    def teardown(self) -> None:
        self.stop_watching()
        super().teardown()
