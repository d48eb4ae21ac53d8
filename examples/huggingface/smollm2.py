"""distcore run -n 2 -c examples/huggingface/fsdp2.yaml examples/huggingface/smollm2.py"""

import torch
from datasets import load_dataset
from torch.utils.tensorboard import SummaryWriter
from transformers import AutoTokenizer, DataCollatorWithPadding, get_cosine_schedule_with_warmup

import distcore
from distcore_torch.huggingface import causal_lm_loss, pretrained


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    return optimizer, get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=6, num_training_steps=60)


tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
collator = DataCollatorWithPadding(tokenizer)
texts = load_dataset("text", data_files="docs/*.md", sample_by="paragraph", split="train", streaming=True)
rows = texts.map(lambda row: tokenizer(row["text"], truncation=True, max_length=128), remove_columns="text")
held_out = list(rows.take(16))
stream = rows.skip(16).shuffle(seed=0, buffer_size=500)

with distcore.get_strategy() as strategy, SummaryWriter("runs") as board:
    engine = strategy.engine(pretrained(tokenizer.name_or_path), make_optimizer, causal_lm_loss)
    log = lambda values, step: [board.add_scalar(tag, value, step) for tag, value in values.items()]  # noqa: E731
    for step in engine.train(stream, steps=60, checkpoints="ckpt", log=log, collate_fn=collator, split_stream=True):
        if step.number % 20 == 0:
            engine.log(validation_loss=engine.evaluate(engine.batches(held_out, collate_fn=collator)))
    engine.export("tuned")
