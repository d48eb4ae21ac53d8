"""Train a classifier on scikit-learn's handwritten digits, on the processes and strategy that the config gives.

    distcore run -c examples/lightning/digits.yaml examples/lightning/digits.py

Add `--strategy fsdp2`, `--strategy deepspeed_stage_3` or `-n 4` after `run`; the script stays as it is.
"""

import logging
import warnings

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import distcore

EPOCHS = 10


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        # A line for each epoch reads as well in a cluster's log as on a terminal. self.print() is for rank 0 alone.
        metrics = self.trainer.callback_metrics
        epoch = self.current_epoch + 1
        self.print(f"epoch {epoch:2}/{EPOCHS}  loss {metrics['loss']:.4f}  held-out {metrics['accuracy']:.1%}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main() -> None:
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(does not have many workers|`srun` command is available|LeafSpec)")
    pl.seed_everything(0, verbose=False)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, test_size=360, random_state=0)
    train_images, test_images, train_labels, test_labels = map(torch.from_numpy, parts)

    strategy = distcore.get_strategy("lightning")
    batch_size = strategy.plan.batch.micro_size or 32
    trainer = pl.Trainer(
        **strategy.trainer_kwargs(),
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Classifier(),
        DataLoader(TensorDataset(train_images, train_labels), batch_size, shuffle=True),
        DataLoader(TensorDataset(test_images, test_labels), batch_size),
    )
    accuracy = trainer.callback_metrics["accuracy"]
    processes = trainer.world_size
    if strategy.is_main:
        print(f"accuracy on {len(test_labels)} held-out digits: {accuracy:.1%} ({processes} processes)")


if __name__ == "__main__":
    main()
