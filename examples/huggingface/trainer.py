"""An ordinary Hugging Face Trainer script, which knows nothing of distcore.

distcore run -n 2 -c examples/huggingface/ds_config.json --preload deepspeed examples/huggingface/trainer.py \\
    --deepspeed examples/huggingface/ds_config.json --output_dir tuned --max_steps 30

On a machine without a GPU, add --use_cpu, or the Trainer takes each rank for a job of its own.
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class ModelArguments:
    model: str = "distilbert/distilgpt2"
    length: int = 64


def main():
    arguments, training = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n") if len(text) > 80]
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(arguments.model),
        args=training,
        train_dataset=[tokenizer(text, max_length=arguments.length, truncation=True) for text in paragraphs],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"trained on {training.world_size} ranks with {type(trainer.model_wrapped).__name__}")


if __name__ == "__main__":
    main()
