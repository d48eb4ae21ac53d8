"""An ordinary Engine script for a Transformers model. argv holds the model's config as JSON, and the length."""

import json
import sys

import torch
import transformers

import distcore

config = transformers.AutoConfig.for_model(**json.loads(sys.argv[1]), use_cache=False)
length = int(sys.argv[2])
with distcore.get_strategy() as strategy:
    engine = strategy.engine(
        lambda: transformers.AutoModelForCausalLM.from_config(config).train(),
        lambda model: torch.optim.AdamW(model.parameters()),
        lambda model, tokens: model(input_ids=tokens, labels=tokens).loss,
    )
    for _ in range(1000):
        engine.step(torch.randint(64, (strategy.plan.batch.micro_size * strategy.plan.batch.accumulation, length)))
