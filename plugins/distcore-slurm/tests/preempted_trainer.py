"""A Trainer's script that leaves preemption to distcore. It ends by comparing its weights with plain torch's."""

import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import torch

import distcore

EPOCHS = 2
GLOBAL_BATCH = 8
#: The steps that last until the test's signal has come, one in each epoch.
HELD_STEPS = (4, 13)
DATA = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))


def wait_for_a_signal(marker):
    """A wakeup descriptor shows the signal without a handler or a poll, either of which would change what is tested."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    torch.distributed.barrier()
    Path(marker).touch()
    while os.read(reader, 1)[0] not in (signal.SIGTERM, signal.SIGUSR1):
        pass
    time.sleep(0.5)  # a loader raises at once if one of its workers has died


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, batch):
        return (self.layer(batch) - 1).square().mean()

    def on_train_start(self):
        self.print(f"starting at step {self.global_step}")

    def training_step(self, batch):
        if self.global_step + 1 in HELD_STEPS:
            wait_for_a_signal(f"held-{self.global_step + 1}")
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)


module = Module()
plain = Module()
trainer = pl.Trainer(
    **distcore.get_strategy("lightning").trainer_kwargs(),
    max_epochs=EPOCHS,
    callbacks=[pl.callbacks.ModelCheckpoint("checkpoints")],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(module, torch.utils.data.DataLoader(DATA, GLOBAL_BATCH // 2, num_workers=2), ckpt_path="last")

optimizer = plain.configure_optimizers()
for epoch in range(EPOCHS):
    order = torch.randperm(len(DATA), generator=torch.Generator().manual_seed(epoch))  # as Lightning's sampler shuffles
    for batch in DATA[order].split(GLOBAL_BATCH):
        optimizer.zero_grad()
        plain(batch).backward()
        optimizer.step()
if trainer.is_global_zero:
    pairs = zip(module.parameters(), plain.parameters(), strict=True)
    print(f"difference {max((ours - theirs).abs().max().item() for ours, theirs in pairs)}")
