"""Fine-tune a language model on Python's own reference manual. The config alone chooses the layout.

distcore run -n 2 -c examples/huggingface/fsdp2.yaml examples/huggingface/finetune.py --output tuned
distcore run -n 2 -c examples/huggingface/zero3.yaml examples/huggingface/finetune.py --output tuned

With a --model that has plans of its own, as Llama and Qwen3 do, the torch backend also takes
--set parallel.model_parallel=2 or --set parallel.pipeline_stage=2.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, DataCollatorWithPadding

import distcore
from distcore_torch.huggingface import causal_lm_loss, pretrained


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", required=True, help="a folder for from_pretrained()")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=64, help="tokens in a paragraph, at most")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n") if len(text) > 80]
    paragraphs = [tokenizer(text, max_length=arguments.length, truncation=True) for text in texts]
    held_out = paragraphs[:4]
    training_set = paragraphs[4:]
    collator = DataCollatorWithPadding(tokenizer)

    with distcore.get_strategy() as strategy:
        engine = strategy.engine(
            pretrained(arguments.model), lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5), causal_lm_loss
        )
        before = engine.evaluate(engine.batches(held_out, collate_fn=collator))
        options = {"checkpoints": f"{arguments.output}-checkpoint", "collate_fn": collator, "progress": False}
        for step in engine.train(training_set, steps=arguments.steps, **options):
            if strategy.is_main:
                print(f"step {step.number}: loss {step.loss:.4f}")
        after = engine.evaluate(engine.batches(held_out, collate_fn=collator))

        engine.export(arguments.output)
        if strategy.is_main:
            tokenizer.save_pretrained(arguments.output)
            print(f"held-out loss: {before:.4f} before, {after:.4f} after")


if __name__ == "__main__":
    main()
