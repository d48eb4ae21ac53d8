import torch
from page import run
from peft import PeftModel
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, default_data_collator

import distcore

name = "base"
collator = default_data_collator
dataset = [{"input_ids": [row, 3, 5, 7]} for row in range(8)]
sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}

with distcore.get_strategy() as strategy:
    if strategy.is_main:
        AutoModelForCausalLM.from_config(LlamaConfig(**sizes)).save_pretrained(name)
    strategy.barrier()
    run("huggingface.md", 0)
    run("huggingface.md", 1)
    query, key, value = torch.randn(3, 1, 2, 4, 8)
    rotate = torch.neg
    assert run("huggingface.md", 2)["output"].shape == value.shape
    base = AutoModelForCausalLM.from_pretrained(name)
    assert not torch.equal(AutoModelForCausalLM.from_pretrained("tuned").lm_head.weight, base.lm_head.weight)
    assert PeftModel.from_pretrained(base, "adapter").model.model.layers[0].mlp.up_proj.lora_B["default"].weight.any()

    arguments = TrainingArguments("trainer", max_steps=2, use_cpu=True, report_to="none")
    rows = [{**row, "labels": row["input_ids"]} for row in dataset]
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(name), arguments, train_dataset=rows)
    assert run("migrating.md", 0)["last_checkpoint"]("trainer") == "trainer/checkpoint-2"
