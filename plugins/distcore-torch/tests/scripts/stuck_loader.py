"""A rank whose two loader workers are stuck in a read, where torch's own watch on their parent does not run."""

import os
import time
from pathlib import Path

import torch


class Stuck(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        Path(f"worker-{os.getpid()}").touch()
        time.sleep(600)


batches = iter(torch.utils.data.DataLoader(Stuck(), num_workers=2))
while not (os.environ["RANK"] == "1" and Path("fail").exists()):
    time.sleep(0.01)
os._exit(7)
