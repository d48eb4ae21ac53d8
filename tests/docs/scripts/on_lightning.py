import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric  # noqa: F401
from page import run
from pytorch_lightning.cli import LightningCLI  # noqa: F401
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # noqa: F401
from torch.utils.data import DataLoader, TensorDataset

import distcore

dataset = TensorDataset(torch.linspace(-1, 1, 64).view(16, 4), torch.ones(16, 4))
criterion = nn.MSELoss()


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential()
        self.block.up = nn.Linear(4, 8)
        self.block.down = nn.Linear(8, 4)

    def training_step(self, batch):
        return criterion(self.block(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return DataLoader(dataset, 2)


model = Module()
assert run("backends/lightning.md", 0)["trainer"].global_step == 10 * 16 // 8

strategy = distcore.get_strategy()
model = nn.Linear(4, 4)
before = model.weight.clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(dataset, 2)
run("backends/lightning.md", 2)
assert not torch.equal(model.weight, before)


class Split(run("backends/lightning.md", 3)["Model"], Module):
    pass


split = Split()
keywords = distcore.get_strategy("lightning", {"parallel": {"model_parallel": 2}}).trainer_kwargs()
pl.Trainer(**keywords, max_steps=1, enable_checkpointing=False).fit(split)
assert split.block.up.weight.to_local().shape == (4, 4)

strategy = distcore.get_strategy()
arguments = ["fit", "--trainer.max_steps=1", "--trainer.logger=false", "--trainer.enable_checkpointing=false"]
assert run("backends/lightning.md", 1)["CLI"](Module, args=arguments, save_config_callback=None).trainer.world_size == 2
