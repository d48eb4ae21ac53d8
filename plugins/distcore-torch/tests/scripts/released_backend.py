"""A backend that was written against the first release's Engine."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from small import against, descend, energy, mlp, rows, sgd, share, strategy_in
from torch import nn

import distcore_torch


class ReleasedEngine(distcore_torch.Engine):
    """A backend as the first release's documentation described one."""

    def _build(self, model):
        self.model = model if isinstance(model, nn.Module) else model()
        self._require_same(self.model)
        self._make_optimizer(self.model)

    def _backward(self, loss):
        loss.backward()

    def _update(self, scale):
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad.mul_(scale / dist.get_world_size()))
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self.model.parameters()])
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def _run(self, micro_batches, is_training):
        self.was_run = True
        super()._run(micro_batches, is_training)

    def _save_state(self, folder):
        if self.strategy.is_main:
            torch.save(self.model.state_dict(), folder / "model.pt")

    def _load_state(self, folder, manifest):
        self.model.load_state_dict(torch.load(folder / "model.pt"))

    def full_state(self):
        return self.model.state_dict() if self.strategy.is_main else {}


def released_backend():
    expected = mlp()
    folder = Path(sys.argv[1], "released")
    with strategy_in("ddp", batch={"global_size": 8, "micro_size": 2}) as strategy:
        strategy.engine_class = lambda: ReleasedEngine
        for step, count in enumerate([8, 3]):
            engine = strategy.prepare(mlp(step), sgd, energy)
            engine.load(folder, missing_ok=True)
            engine.step(share(strategy, rows(step, count)))
            engine.save(folder)
            descend(expected, energy(expected, rows(step, count)))
        return [against(engine, expected, mlp()), engine.steps, engine.was_run]
