"""A script that works, and trains with Transformers' Trainer or, given ``plain``, with a loop of its own."""

import itertools
import sys

import torch

if sys.argv[1] == "plain":
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in itertools.count():
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()

import transformers

config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
arguments = transformers.TrainingArguments("out", max_steps=2, report_to="none", use_cpu=True)
transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows).train()
