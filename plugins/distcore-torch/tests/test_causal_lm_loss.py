"""``causal_lm_loss`` and ``pretrained`` in one process, against the model's own loss and ``from_pretrained``."""

import pytest

import distcore

pytestmark = pytest.mark.framework

SIZES = {"vocab_size": 500, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
CHANGES = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 0.2},
    "cohere": {"logit_scale": 3.0},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "gpt2": {},
    "bert": {"is_decoder": True},  # its head has several layers
}


def make(kind, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | CHANGES[kind] | changes)).eval()


@pytest.fixture
def batch():
    import torch

    tokens = torch.randint(3, 500, (3, 40), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(40) < torch.tensor([[40], [7], [22]])).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def assert_same_loss_and_gradients(model, batch):
    import torch

    from distcore_torch.huggingface import causal_lm_loss

    total, count = causal_lm_loss(model, batch)
    results = []
    for loss in (total / count, model(**batch).loss):
        loss.backward()
        results.append({"loss": loss, **{name: parameter.grad for name, parameter in model.named_parameters()}})
        model.zero_grad()
    torch.testing.assert_close(*results, atol=1e-7, rtol=1e-5)
    assert count == 66


@pytest.mark.parametrize("kind", CHANGES)
def test_it_is_the_models_own_loss(kind, batch):
    assert_same_loss_and_gradients(make(kind), batch)


def test_lora_on_the_head(batch):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(target_modules=["lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    assert_same_loss_and_gradients(get_peft_model(make("llama", tie_word_embeddings=False), lora), batch)


def test_without_labels_the_mask_decides(batch):
    from distcore_torch.huggingface import causal_lm_loss

    model = make("llama")
    unlabelled = {key: batch[key] for key in ("input_ids", "attention_mask")}
    assert causal_lm_loss(model, unlabelled) == causal_lm_loss(model, batch)
    assert causal_lm_loss(model, {key: rows.flip(1) for key, rows in unlabelled.items()})[1] == 66


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_it_never_holds_all_of_the_logits(kind):
    import torch
    from torch.profiler import profile

    from distcore_torch.huggingface import causal_lm_loss

    model = make(kind, vocab_size=4000)
    tokens = torch.randint(3, 500, (64, 32))
    with profile(profile_memory=True) as recording:
        causal_lm_loss(model, {"input_ids": tokens})[0].backward()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    in_use = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    assert 0.05 < in_use.max() / (tokens.numel() * 4000 * 4) < 0.6


def test_bad_arguments_are_named(batch):
    import torch

    from distcore_torch.huggingface import causal_lm_loss, pretrained

    with pytest.raises(distcore.DistcoreError, match="but got Linear"):
        causal_lm_loss(torch.nn.Linear(1, 1), batch)
    with pytest.raises(distcore.DistcoreError, match="one mapping with input_ids"):
        causal_lm_loss(make("llama"), batch["input_ids"])
    with pytest.raises(distcore.DistcoreError, match="remove device_map="):
        pretrained("any", device_map="auto")


def test_what_a_factory_keeps_of_unread_weights_has_their_values(tmp_path):
    import torch

    from distcore_torch.huggingface import pretrained
    from distcore_torch.stored import DeferredReads

    expected = make("mixtral")
    expected.save_pretrained(tmp_path)
    reads = DeferredReads()
    with reads.watching():
        model = pretrained(tmp_path, rms_norm_eps=0.5, attn_implementation="eager")().half().float()
        kept = model.lm_head.weight.detach()
        total = model.model.embed_tokens.weight.sum()
    unread = reads.references(model)
    reads.read_remaining()
    rounded = {name: tensor.half().float() for name, tensor in expected.state_dict().items()}
    assert rounded.keys() - unread.keys() == {"model.embed_tokens.weight"}
    assert torch.equal(kept, rounded["lm_head.weight"])
    assert total == rounded["model.embed_tokens.weight"].sum()
    assert all(torch.equal(reads.resolve(reference).read(), rounded[name]) for name, reference in unread.items())
    assert (model.training, model.config.rms_norm_eps, model.config._attn_implementation) == (True, 0.5, "eager")


def test_a_truncated_file_is_named(tmp_path):
    from distcore_torch.huggingface import pretrained
    from distcore_torch.stored import DeferredReads

    make("llama").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(distcore.DistcoreError, match=r"cannot read .*model\.safetensors"), DeferredReads().watching():
        pretrained(tmp_path)()
