"""Fit a small network, and carry on where it stopped when the cluster starts the job again.

distcore submit --to slurm --wait -c examples/slurm/job.yaml examples/slurm/resumable.py runs/demo

Where the nodes share no disk, the folder is a bucket, and the image also needs distcore[buckets] and s3fs:

distcore submit --to kubeflow -c examples/kubeflow/job.yaml --set kubeflow.restarts=3 resumable.py s3://example-bucket/demo
distcore submit --to sagemaker -c examples/sagemaker/job.yaml resumable.py s3://example-bucket/demo
"""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

import distcore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="for the checkpoint and the weights: a folder that every node sees, or a URL")
parser.add_argument("--steps", type=int, default=2000)
arguments = parser.parse_args()
checkpoint = f"{arguments.folder}/checkpoint"

torch.manual_seed(0)
points = torch.randn(4096, 8)
dataset = TensorDataset(points, points.sum(1, keepdim=True).sin())

with distcore.get_strategy() as strategy:
    engine = strategy.engine(
        nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)),
        lambda model: torch.optim.Adam(model.parameters(), lr=1e-2),
        lambda model, inputs, targets: nn.functional.mse_loss(model(inputs), targets),
    )
    report = print if strategy.is_main else lambda text: None
    # A checkpoint holds the position in the data, so the job sees the same batches however often it is stopped. On a
    # stop signal, the loop saves and ends the script.
    for step in engine.train(dataset, steps=arguments.steps, checkpoints=checkpoint, save_every=500, num_workers=2):
        if step.number % 20 == 0:
            report(f"step {step.number}: loss {step.loss:.4f}")
    report(f"wrote {engine.export(arguments.folder)}")
