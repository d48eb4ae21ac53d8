"""Fine-tune a language model on Python's own reference manual. The config alone chooses FSDP2 or ZeRO-3.

distcore run -n 2 -c examples/huggingface/fsdp2.yaml examples/huggingface/finetune.py --output tuned
distcore run -n 2 -c examples/huggingface/zero3.yaml examples/huggingface/finetune.py --output tuned
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import distcore


def loss_fn(model, tokens, mask):
    """A sum and its number of tokens, so that short and long paragraphs are weighed rightly across ranks."""
    logits = model(tokens, attention_mask=mask).logits[:, :-1]
    labels = tokens[:, 1:].masked_fill(mask[:, 1:] == 0, -100)
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum"), mask[:, 1:].sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", required=True, help="a folder for from_pretrained()")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=64, help="tokens in a paragraph, at most")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n") if len(text) > 80]

    with distcore.get_strategy() as strategy:
        engine = strategy.prepare(
            lambda: AutoModelForCausalLM.from_pretrained(arguments.model).train(),
            lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5),
            loss_fn,
        )

        def share(number):
            """This data rank's part of the global batch of that number."""
            size, ranks = strategy.plan.batch.global_size, strategy.plan.parallel.data_parallel
            texts = [
                paragraphs[(number * size + row) % len(paragraphs)] for row in range(strategy.data_rank, size, ranks)
            ]
            batch = tokenizer(texts, max_length=arguments.length, truncation=True, padding=True, return_tensors="pt")
            return batch["input_ids"], batch["attention_mask"]

        before = engine.evaluate([share(-1)])
        for number in range(arguments.steps):
            loss = engine.step(*share(number))
            if strategy.is_main:
                print(f"step {engine.steps}: loss {loss:.4f}")
        after = engine.evaluate([share(-1)])

        engine.export(arguments.output)
        if strategy.is_main:
            engine.model.config.save_pretrained(arguments.output)
            tokenizer.save_pretrained(arguments.output)
            print(f"held-out loss: {before:.4f} before, {after:.4f} after")


if __name__ == "__main__":
    main()
