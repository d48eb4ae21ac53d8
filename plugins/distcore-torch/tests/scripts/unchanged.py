"""Plain DDP, with no word of our library. Its argument says what goes wrong."""

import os
import sys
import time

import torch
import torch.distributed as dist

fault = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
step = 0
if os.path.exists("saved.pt"):
    step, state = torch.load("saved.pt")
    optimizer.load_state_dict(state)


def read_shard():
    time.sleep(600)


class SlowLayer(torch.nn.Module):
    def forward(self):
        time.sleep(0.2)


class SlowToSave:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return int, ()


while step < (10**6 if fault == "slow rank" else 12):
    step += 1
    if fault == "hang" and step == 9 and rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        read_shard()
    time.sleep(0.15 if fault == "slow rank" and rank == 1 else 0.02)
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    if fault == "hang" and step == 7 and rank == 1:
        torch.save(SlowToSave(0.6), "other.pt")  # the hang that follows is no part of this save
    if fault == "hang" and step == 3 and rank == 0:
        torch.save((step, optimizer.state_dict()), "saved.pt")
    if fault == "slow work" and step == 4 and rank == 0:
        for _ in range(30):
            SlowLayer()()
    if fault == "slow work" and step == 8 and rank == 0:
        torch.save(SlowToSave(6), "other.pt")
dist.destroy_process_group()
print("finished")
