"""Tune tiny Hugging Face models in the cases that argv gives as JSON, and measure them against one plain process.

The DeepSpeed plugin's tests run it too.
"""

import functools
import json
import os
import sys
import traceback
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors import safe_open

import distcore
from distcore.testing import weight_difference
from distcore_torch.huggingface import causal_lm_loss, files, pretrained

FOLDER = Path(sys.argv[1])
SIZES = {"vocab_size": 62, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"initializer_range": 0.1}
#: For each name: the architecture, and what its config changes.
MODELS = {
    "llama": ("llama", {}),
    "bf16": ("llama", {"dtype": "bfloat16"}),
    "deep": ("qwen3", {"head_dim": 8, "num_hidden_layers": 4, "tie_word_embeddings": True}),
    "one head": ("llama", {"num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "gemma2": ("gemma2", {"head_dim": 8, "sliding_window": 3, "final_logit_softcapping": 1.5}),
    "granite": ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "vocab_size": 63}),
    "phi": ("phi", {}),
    "phi with norms": ("phi", {"qk_layernorm": True}),
    "phi3": ("phi3", {}),
    "gpt_neox": ("gpt_neox", {}),  # its checkpoints have another name for the head
    "gpt2": ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
}


@functools.cache
def saved(name):
    folder = FOLDER / name
    (kind, changes) = MODELS[name]
    if OUTER.is_main:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SIZES | changes)
        )
        model.generation_config.max_new_tokens = 7
        model.save_pretrained(folder, max_shard_size="30kB")
    OUTER.barrier()
    return folder


def global_batch(number):
    """Rows of uneven lengths, padded on either side. The last batch has one row, which leaves some ranks none."""
    rows = 1 if number == 2 else 8
    generator = torch.Generator().manual_seed(number)
    length = 9 + number % 2
    tokens = torch.randint(3, 62, (rows, length), generator=generator)
    mask = (torch.arange(length) < torch.randint(5, length + 1, (rows, 1), generator=generator)).long()
    mask[1::3] = mask[1::3].flip(1)
    labels = tokens.masked_fill(mask.cumsum(1) * mask < 3, -100)
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}


def rows_of(*numbers):
    batches = map(global_batch, numbers)
    return [dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)]


def changed(model, change):
    """What a script's factory may do to the model that it has loaded."""
    torch.manual_seed(1)
    if change == "lora":
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    if change == "edit":
        model.resize_token_embeddings(66, mean_resizing=False)
        model.model.layers[0].mlp.up_proj.weight.data[3:].mul_(0.5)
    return model


def sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@functools.cache
def plain(name, change):
    model = changed(load(saved(name)), change).float().train()
    initial = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    optimizer = sgd(model)
    losses = []
    for number in range(3):
        loss = model(**global_batch(number)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return initial, model.state_dict(), [*losses, model(**global_batch(3)).loss.item()]


def keys_in(folder):
    return sorted(key for path in folder.glob("*.safetensors") for key in safe_open(path, "pt").keys())  # noqa: SIM118


def count_reads(counts):
    def read(checkpoint, pieces, wanted):
        for place, block in READ(checkpoint, pieces, wanted):
            counts.append(block.numel())
            yield place, block

    files.Checkpoint.read = read


def start_compiling_afresh():
    import torch._inductor.metrics

    torch.compiler.reset()
    torch._inductor.metrics.reset()
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or the rest would run uncompiled


@functools.cache
def strategy_for(config):
    """Cases share a strategy, since each DeepSpeed strategy makes process groups of its own."""
    defaults = {"backend": BACKEND, "batch": {"global_size": 8, "micro_size": 2}}
    return STRATEGIES.enter_context(distcore.get_strategy(config=defaults | json.loads(config)))


def tune(label, model, config, change=None, keywords=(), compiler="inductor"):
    folder = saved(model)
    output = FOLDER / "tuned" / label
    job = strategy_for(json.dumps(config))
    make_model = pretrained(folder, **dict(keywords))
    counts = []
    loaded = None
    count_reads(counts)
    is_compiled = "compile" in config.get("torch", ())
    if is_compiled:
        start_compiling_afresh()
    try:
        compiling = mock.patch("torch.compile", functools.partial(torch.compile, backend=compiler))
        with warnings.catch_warnings(record=True) as caught, compiling:
            warnings.simplefilter("always", distcore.DistcoreWarning)
            engine = job.engine(lambda: changed(make_model(), change), sgd, causal_lm_loss)
    except distcore.ConfigError as error:
        return {"refusal": str(error)}
    if job.plan.precision != "fp32":
        state = engine.full_state()
        loaded = weight_difference(state, plain(model, change)[0]) if job.is_main else None
    losses = [engine.step(batch) for batch in engine.batches(rows_of(0, 1, 2), shuffle=False)]
    losses.append(engine.evaluate(engine.batches(rows_of(3), shuffle=False)))
    engine.export(output)
    result = {"losses": losses, "read": sum(counts) / load(folder).num_parameters()}
    if is_compiled:
        result["kernels"] = torch._inductor.metrics.generated_kernel_count
    if not OUTER.is_main:
        return result
    initial, expected, result["expected"] = plain(model, change)
    if change == "lora":
        from peft import PeftModel

        tuned = PeftModel.from_pretrained(load(folder).float(), output)
    else:
        tuned = load(output)
        assert tuned.generation_config.max_new_tokens == 7
        assert keys_in(output) == keys_in(folder)
    return result | {
        "loaded": loaded,
        "difference": weight_difference(tuned.state_dict(), expected, initial),
        "files": sorted(path.name for path in output.iterdir()),
        "warnings": [str(warning.message) for warning in caught if warning.category is distcore.DistcoreWarning],
    }


BACKEND = sys.argv[3]
READ = files.Checkpoint.read
files.SHARD_BYTES = 40_000
transformers.logging.disable_progress_bar()
results = {}
with distcore.get_strategy(BACKEND, {}) as OUTER, ExitStack() as STRATEGIES:
    for label, case in json.loads(sys.argv[2]).items():
        try:
            results[label] = tune(label, **case)
        except Exception:
            sys.exit(f"in the case {label}:\n{traceback.format_exc()}")
(FOLDER / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
