"""A small regression, and the weights that one process of plain PyTorch reaches on it."""

import gc
import json
import logging
import os
import sys
import traceback
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from distcore.testing import weight_difference

GLOBAL_SIZE = 8
STEPS = 6
OUT = Path(sys.argv[1])


def network(width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4))


def samples():
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(GLOBAL_SIZE * STEPS, 8, generator=generator)
    return inputs, 10 * torch.randn(len(inputs), 4, generator=generator)


def optimizer_for(parameters):
    """Adam would hide a gradient that was scaled or clipped by mistake."""
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1].float())


def loader(micro_size, num_replicas=1, rank=0):
    data = TensorDataset(*samples())
    return DataLoader(data, micro_size, sampler=DistributedSampler(data, num_replicas, rank, shuffle=False))


def reference(clipping=None, epochs=1, width=16, global_size=GLOBAL_SIZE):
    model = network(width)
    optimizer = optimizer_for(model.parameters())
    for batch in [*zip(*(tensor.split(global_size) for tensor in samples()), strict=True)] * epochs:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clipping or float("inf"))
        assert norm > 1, "DeepSpeed's default clipping would go unseen"
        optimizer.step()
    return list(model.parameters())


def whole(parameter):
    if hasattr(parameter, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()
    return (parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter).detach()


def local_size(parameter):
    if hasattr(parameter, "ds_id"):
        return parameter.ds_tensor.ds_numel
    return (parameter.to_local() if hasattr(parameter, "to_local") else parameter).numel()


def compare(model, **keywords):
    """The largest difference from the reference, and the share of the first layer that this rank holds."""
    weights = [whole(parameter) for parameter in model.parameters()]
    expected = reference(**keywords)
    initial = network(keywords.get("width", 16)).parameters()
    difference = weight_difference(*(dict(enumerate(tensors)) for tensors in (weights, expected, initial)))
    return {"difference": difference, "share": local_size(next(model.parameters())) / expected[0].numel()}


def split_layers(layers, mesh):
    """The last layer stays whole, so that the gradients lie on different meshes."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(layers, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def module_class(pl):
    class Regression(pl.LightningModule):
        def __init__(self, micro_size, width=16):
            super().__init__()
            self.layers = network(width)
            self.micro_size = micro_size
            self.dtypes = set()

        def forward(self, inputs):
            outputs = self.layers(inputs)
            self.dtypes.add(str(outputs.dtype))
            return outputs

        def training_step(self, batch):
            return loss_of(self, batch)

        def validation_step(self, batch):
            self.log("loss", loss_of(self, batch), sync_dist=True)

        def train_dataloader(self):
            return loader(self.micro_size, **self.trainer.distributed_sampler_kwargs or {})

        def configure_optimizers(self):
            return optimizer_for(self.parameters())

    return Regression


def trainer_for(pl, **keywords):
    logging.getLogger(pl.__name__).setLevel(logging.WARNING)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(**{"max_epochs": 1, "limit_val_batches": 0, **quiet, **keywords})


def report(results):
    (OUT / f"result-{os.getpid()}.json").write_text(json.dumps(results))


def run_cases(cases):
    """Many cases share a launch, since importing Lightning costs more than any of them. argv may select by name."""
    results = {}
    for name, case in cases.items():
        if sys.argv[2:] and not any(word in name for word in sys.argv[2:]):
            continue
        try:
            results[name] = case()
        except (Exception, CheckpointException) as error:
            results[name] = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        gc.freeze()  # DeepSpeed collects garbage many times for each engine
    report(results)
