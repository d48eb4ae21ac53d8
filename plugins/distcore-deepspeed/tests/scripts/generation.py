"""generate() in predict at stage 3, where the ranks have unequal work."""

import json
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

import distcore

#: DeepSpeed keeps small parameters whole, which would be all of these models'.
CONFIG = {
    "parallel": {"zero_stage": 3},
    "deepspeed": {"config": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}},
}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, eos_token_id=None, pad_token_id=0, initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config)


def lora():
    adapter = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return get_peft_model(llama(), adapter)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, eos_token_id=None, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def answer(model, tokens):
    """A longer prompt gets a longer answer."""
    return model.generate(input_ids=tokens, max_new_tokens=tokens.shape[1]).tolist()


results = {}
with distcore.get_strategy("deepspeed", CONFIG) as strategy:
    lengths = [2, 3] if strategy.is_main else [4]
    prompts = [torch.arange(3, 3 + length)[None] for length in lengths]
    for make_model in (llama, lora, t5):
        engine = strategy.engine(make_model, lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
        plain = make_model().eval()
        expected = [answer(plain, prompt) for prompt in prompts]
        results[make_model.__name__] = {"tokens": engine.predict(prompts, answer), "expected": expected}
    Path(sys.argv[1], f"{strategy.data_rank}.json").write_text(json.dumps(results))
