"""Train a classifier on scikit-learn's handwritten digits.

distcore run -c examples/lightning/digits.yaml examples/lightning/digits.py
"""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import distcore


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    pl.seed_everything(0, verbose=False)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, test_size=360, random_state=0)
    train_images, test_images, train_labels, test_labels = map(torch.from_numpy, parts)

    strategy = distcore.get_strategy()
    model = Classifier()
    trainer = pl.Trainer(**strategy.trainer_kwargs(), max_epochs=10, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(TensorDataset(train_images, train_labels), strategy.plan.batch.micro_size, True))
    accuracy = (model.layers(test_images).argmax(1) == test_labels).float().mean()
    if strategy.is_main:
        print(f"accuracy on {len(test_labels)} held-out digits: {accuracy:.1%} ({trainer.world_size} processes)")
