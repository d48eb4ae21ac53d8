"""Fit a linear model with PyTorch's own DistributedDataParallel, on a laptop or on any cluster.

distcore run --nodes 1 -c examples/kubeflow/job.yaml examples/ddp/train.py
distcore submit --to kubeflow -c examples/kubeflow/job.yaml train.py
distcore submit --to sagemaker -c examples/sagemaker/job.yaml train.py
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import distcore

if __name__ == "__main__":
    with distcore.get_strategy() as strategy:
        batch = strategy.plan.batch
        inputs = torch.outer(torch.arange(batch.global_size), torch.arange(1, 4)).float().sin()
        targets = inputs @ torch.tensor([[0.5], [-0.25], [0.125]])
        share = slice(strategy.data_rank * batch.micro_size, (strategy.data_rank + 1) * batch.micro_size)

        layer = torch.nn.Linear(3, 1, bias=False)
        torch.nn.init.zeros_(layer.weight)
        model = DistributedDataParallel(layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs[share]), targets[share]).backward()
            optimizer.step()

        nodes = strategy.all_gather(strategy.environment.node_rank)
        if strategy.is_main:
            result = json.dumps({"weights": layer.weight[0].tolist(), "nodes": nodes, "arguments": sys.argv[1:]})
            print(result)
            folder = os.environ.get("SM_MODEL_DIR")
            if folder:  # SageMaker keeps only what is saved there
                Path(folder, "model.json").write_text(result)
