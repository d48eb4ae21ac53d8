"""Tune a Transformers model with ``causal_lm_loss``. argv holds the model's config as JSON, and the rows' length."""

import json
import sys

import torch
import transformers

import distcore
from distcore_torch.huggingface import causal_lm_loss

config = transformers.AutoConfig.for_model(**json.loads(sys.argv[1]))
torch.manual_seed(0)
dataset = [{"input_ids": tokens} for tokens in torch.randint(64, (64, int(sys.argv[2])))]
with distcore.get_strategy() as strategy:
    engine = strategy.engine(
        lambda: transformers.AutoModelForCausalLM.from_config(config).train(),
        lambda model: torch.optim.AdamW(model.parameters()),
        causal_lm_loss,
    )
    for _ in engine.train(dataset, epochs=100):
        pass
