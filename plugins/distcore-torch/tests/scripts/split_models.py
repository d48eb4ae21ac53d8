"""Train with context or expert parallelism in the cases that argv gives as JSON, beside one plain process."""

import functools
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import toy
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import distcore
import distcore_torch
from distcore.testing import weight_difference
from distcore_torch.huggingface import causal_lm_loss, files, pretrained

FOLDER = Path(sys.argv[1])
GLOBAL_SIZE = 8
MICRO_SIZE = 2
#: The last step has one micro-batch, which leaves some data ranks none.
TRAINING_SAMPLES = 2 * GLOBAL_SIZE + MICRO_SIZE
SIZES = {"vocab_size": 62, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"initializer_range": 0.1, "head_dim": 8}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.3, "num_experts_per_tok": 2}
#: For each name: the architecture, and what its config changes.
MODELS = {
    "llama": ("llama", {}),
    "one key head": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "three heads": ("llama", {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 24}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 4}),
    "gemma2": ("gemma2", {"sliding_window": 3, "final_logit_softcapping": 1.5}),
    "gpt2": ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", {"state_size": 4}),
    "mixtral": ("mixtral", {"num_local_experts": 4, **BALANCED}),
    "unbalanced": ("mixtral", {"num_local_experts": 4}),
    "three experts": ("mixtral", {"num_local_experts": 3}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0], **BALANCED}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "sliding_window": 4, **BALANCED}),
}


@functools.cache
def saved(name):
    kind, changes = MODELS[name]
    if torch.distributed.get_rank() == 0:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(FOLDER / name)
    torch.distributed.barrier()
    return FOLDER / name


def documents(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 14, (count,), generator=generator)
    return [{"input_ids": torch.randint(3, 62, (length,), generator=generator)} for length in lengths.tolist()]


def padded(samples):
    """On the left or on the right, as the first token decides."""
    side = "left" if samples[0]["input_ids"][0] % 2 else "right"
    tokens = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True, padding_side=side)
    mask = (tokens > 0).long()
    labels = tokens.masked_fill(mask.cumsum(1) * mask < 2, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def models_own_loss(model, batch):
    count = (batch["labels"][:, 1:] != -100).sum()
    return model(**batch).loss * count, count


def two_calls(model, batch):
    """Two passes of different lengths come before one backward pass, and the loss uses recorded states."""
    total, count = models_own_loss(model, batch)
    states = model(batch["input_ids"][:, 1:], output_hidden_states=True).hidden_states
    return total + states[1].square().sum() / 10, count


def hooked(model, batch, loss_fn=causal_lm_loss):
    """A penalty on whole rows of the last states, which a hook takes from the decoder."""
    outputs = []
    with model.model.register_forward_hook(lambda _, __, output: outputs.append(output[0])):
        total, count = loss_fn(model, batch)
    return total + outputs[0].mean(1).square().sum(), count


LOSSES = {"chunked": causal_lm_loss, "hooked": hooked, "own": models_own_loss, "two calls": two_calls}
PLAIN_LOSSES = {"hooked": functools.partial(hooked, loss_fn=models_own_loss), "two calls": two_calls}
COLLATORS = {"padded": padded, "packed": transformers.DataCollatorWithFlattening()}


def changed(model, change):
    torch.manual_seed(1)
    if change == "lora":
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    if change == "checkpointing":
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if change == "lopsided":  # every token chooses the first two experts
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(lambda _, __, out: (*out[:2], torch.arange(2).expand_as(out[2])))
    return model


class Block(nn.Module):
    """A layer of a user's own model, with grouped queries and a turn of each query by its place."""

    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake
        self.project = nn.Linear(16, 32)
        self.out = nn.Linear(16, 16)

    def forward(self, x):
        query, key, value = self.project(x).unflatten(2, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        if self.mistake == "positions":
            query = turned(query)
        if self.mistake == "own attention":
            mixed = attention(query, key, value)
        else:
            mixed = distcore_torch.attend(attention, query, key, value)
        return x + self.out(mixed.transpose(1, 2).flatten(2)).tanh()


def turned(query):
    return query * torch.arange(query.shape[2], device=query.device).cos()[:, None]


def attention(query, key, value):
    return functional.scaled_dot_product_attention(turned(query), key, value, is_causal=True, enable_gqa=True)


class OwnModel(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self, mistake):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(62, 16)
        self.blocks = nn.Sequential(Block(mistake), Block(mistake))
        self.head = nn.Linear(16, 62)

    def forward(self, input_ids, labels, attention_mask):
        logits = self.head(self.blocks(self.embed(input_ids)))
        loss = functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return transformers.modeling_outputs.CausalLMOutput(loss=loss)


def make_model(name, change, keywords):
    return OwnModel(change) if name == "own" else changed(pretrained(saved(name), **keywords)(), change)


def sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.1, 0.5)


def plain(model, loss_fn, clipping):
    """One process that accumulates the same micro-batches, always padded. Returns its losses and its norms."""

    def mean_loss(samples):
        starts = range(0, len(samples), MICRO_SIZE)
        pairs = [loss_fn(model, padded(samples[start : start + MICRO_SIZE])) for start in starts]
        return sum(total for total, _ in pairs) / sum(count for _, count in pairs)

    optimizer = sgd(model)
    samples = documents(TRAINING_SAMPLES, 0)
    figures = []
    for start in range(0, len(samples), GLOBAL_SIZE):
        loss = mean_loss(samples[start : start + GLOBAL_SIZE])
        loss.backward()
        figures += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), clipping or torch.inf).item()]
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    return [*figures, mean_loss(documents(6, 1)).item()]


def strategy_for(parallel, config):
    batch = {"global_size": GLOBAL_SIZE, "micro_size": MICRO_SIZE}
    return distcore.get_strategy("torch", {"parallel": parallel, "batch": batch, **config})


def count_reads(counts):
    real_read = files.Checkpoint.read

    def read(checkpoint, pieces, wanted):
        for place, block in real_read(checkpoint, pieces, wanted):
            if "experts" in pieces[0].key:
                counts.append(block.numel())
            yield place, block

    return mock.patch.object(files.Checkpoint, "read", read)


def train(label, model, parallel, config=(), change=None, loss="chunked", form="padded", keywords=(), **options):
    """``resume_in`` is the layout of the steps after the first, and ``recompute`` is the Engine's keyword."""
    config = dict(config)
    if model != "own":
        saved(model)
    factory = functools.partial(make_model, model, change, dict(keywords))
    folder = FOLDER / "runs" / label
    figures = []
    shapes = set()
    reads = []
    legs = [(parallel, 1), (options["resume_in"], 3)] if "resume_in" in options else [(parallel, 3)]
    for layout, steps in legs:
        with strategy_for(layout, config) as strategy:
            with count_reads(reads):
                engine = strategy.engine(factory, sgd, LOSSES[loss], recompute=options.get("recompute", False))
            if figures:
                engine.load(folder / "saves")
            for name, module in engine.model.named_modules():
                if name.endswith(("o_proj", "attn.c_proj", ".out")) and "torch" not in config:
                    module.register_forward_hook(lambda _, __, output: shapes.add(output.shape[1]))
            samples = documents(TRAINING_SAMPLES, 0)
            for step in engine.train(samples, steps=steps, shuffle=False, progress=False, collate_fn=COLLATORS[form]):
                figures += [step.loss, engine.grad_norm]
            if steps == 1:
                engine.save(folder / "saves")
                continue
            figures.append(engine.evaluate(engine.batches(documents(6, 1), shuffle=False, collate_fn=COLLATORS[form])))
            result = {"figures": figures, "most tokens": max(shapes, default=0), "expert numbers read": sum(reads)}
            state = engine.full_state()
            if model != "own" and change != "lora":
                engine.export(folder / "export")
            if options.get("generates"):
                result["generated"] = generated(engine.model)
            if not strategy.is_main:
                return result

    reference = factory()
    initial = {name: value.clone() for name, value in reference.state_dict().items()}
    result["expected"] = plain(reference, PLAIN_LOSSES.get(loss, models_own_loss), strategy.plan.gradient_clipping)
    if options.get("generates"):
        result["expected generated"] = generated(reference)
    if model != "own" and change != "lora":
        state = transformers.AutoModelForCausalLM.from_pretrained(folder / "export").state_dict()
    return result | {"difference": weight_difference(state, reference.state_dict(), initial)}


def generated(model):
    return model.generate(torch.arange(3, 12)[None], max_new_tokens=4, do_sample=False).tolist()


def flash_kernels(*_, **__):
    """What Transformers takes from the flash-attn package, which needs a GPU."""
    from transformers import modeling_flash_attention_utils as flash

    def one_document(*inputs):
        heads_first = [tensor.transpose(-3, -2) for tensor in inputs]
        return functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(-3, -2)

    def documents_in_a_row(*inputs, cu_seqlens_q, cu_seqlens_k):
        lengths = cu_seqlens_q.diff().tolist()
        return torch.cat(list(map(one_document, *(tensor.split(lengths) for tensor in inputs))))

    def no_keywords(**_):
        return {}

    kernels = (one_document, documents_in_a_row, None, flash._pad_input, flash._unpad_input)
    if hasattr(flash, "_process_with_kvcache_kwargs_fn"):  # Transformers 5.17 has only the first of the two
        return kernels, (no_keywords, no_keywords)
    return kernels, no_keywords


def with_attention(implementation):
    """Losses under context parallelism, and then with SDPA in one process. A CPU has no backward pass for flex."""

    def make():
        model = pretrained(saved("llama"), use_cache=False)()
        model.config._attn_implementation = implementation
        return model

    reference = pretrained(saved("llama"))()
    batches = [collate(documents(3, 2)) for collate in COLLATORS.values()]
    with (
        distcore.get_strategy("torch", {"parallel": {"context_parallel": 2}}) as strategy,
        mock.patch("transformers.modeling_flash_attention_utils.lazy_import_flash_attention", flash_kernels),
        torch.compiler.set_stance("force_eager"),
    ):
        engines = [strategy.engine(make, None, loss_fn) for loss_fn in (causal_lm_loss, models_own_loss)]
        found = [engine.evaluate([batch]) for engine in engines for batch in batches]
    total, count = causal_lm_loss(reference, batches[0])
    return {"found": found, "expected": (total / count).item()}


def with_dropout():
    """The losses without and with recomputation, and which of its first layer's outputs this rank has dropped."""
    make = pretrained(saved("gpt2"), attn_pdrop=0.3, embd_pdrop=0.3, resid_pdrop=0.3)
    losses = {}
    masks = []
    with distcore.get_strategy("torch", {"parallel": {"context_parallel": 2}}) as strategy:
        for name, recompute in {"kept": False, "recomputed": True}.items():
            torch.manual_seed(0)
            engine = strategy.engine(make, sgd, causal_lm_loss, recompute=recompute)
            engine.model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: masks.append(output == 0))
            losses[name] = [engine.step(padded(documents(3, 2))) for _ in range(3)]
    return {**losses, "dropped": masks[0].tolist()}


def run(label, case):
    if "attention" in case:
        return with_attention(case["attention"])
    if "dropout" in case:
        return with_dropout()
    torch.compiler.reset()
    try:
        with mock.patch("torch.compile", functools.partial(torch.compile, backend="eager")):
            return train(label, **case)
    except distcore.ConfigError as error:
        return {"refusal": str(error)}


transformers.logging.disable_progress_bar()
torch._dynamo.config.fail_on_recompile_limit_hit = True
toy.report({label: functools.partial(run, label, case) for label, case in json.loads(sys.argv[2]).items()})
