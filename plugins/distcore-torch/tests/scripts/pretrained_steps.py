"""An ordinary script that tunes the model in the folder that argv names, on sequences of 2,048 tokens."""

import sys

import torch

import distcore
from distcore_torch.huggingface import causal_lm_loss, pretrained

with distcore.get_strategy() as strategy:
    engine = strategy.engine(
        pretrained(sys.argv[1]), lambda model: torch.optim.AdamW(model.parameters()), causal_lm_loss
    )
    for batch in engine.batches([{"input_ids": torch.arange(2048)}] * 1000):
        engine.step(batch)
