"""A language model on long packed rows, which saves itself in every usual way and reads that back."""

import json
import os
import resource
import shutil

import safetensors.torch
import torch
import transformers

import distcore
from distcore_torch.huggingface import causal_lm_loss

LENGTH = 32768
config = transformers.LlamaConfig(
    vocab_size=1024,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
)
row = {"input_ids": torch.ones(LENGTH, dtype=torch.long), "position_ids": torch.arange(LENGTH) % 1024}


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


with distcore.get_strategy() as strategy:
    engine = strategy.engine(
        lambda: transformers.LlamaForCausalLM(config),
        lambda model: torch.optim.AdamW(model.parameters()),
        causal_lm_loss,
    )
    os.remove("best.pt")
    before = peak_bytes()
    for batch in engine.batches([row] * 16):
        engine.step(batch)  # line: step
        assert peak_bytes() - before < LENGTH**2 / 4

        state = engine.full_state()
        torch.save({"model": state, "optimizer": engine.optimizer.state_dict(), "step": torch.tensor(7)}, "best.pt")
        loaded = torch.load("best.pt")
        assert loaded["step"] == 7
        assert loaded["model"]["lm_head.weight"].shape == (1024, 64)

        safetensors.torch.save_file({"head": state["lm_head.weight"], "ids": torch.arange(3)}, "best.safetensors")
        assert safetensors.torch.load_file("best.safetensors")["ids"].tolist() == [0, 1, 2]
        engine.model.save_pretrained("tuned", state_dict=state)
        with open("tuned/config.json") as file:
            assert json.load(file)["vocab_size"] == 1024
        assert os.path.getsize("tuned/model.safetensors") > 1024 * 64 * 4

        engine.save("checkpoint", extra="mine")
        assert engine.load("checkpoint") == "mine"
        shutil.move(engine.export("draft"), "final")
