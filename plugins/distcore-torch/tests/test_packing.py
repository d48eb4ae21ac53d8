"""``causal_lm_loss`` on packed rows, against the same documents one at a time."""

from importlib.metadata import version

import pytest

pytestmark = pytest.mark.framework

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"initializer_range": 0.2}
#: The models whose masks follow from the positions, and which therefore get the rows as they are.
STAY_PACKED = {
    "llama": {},
    "mistral": {"sliding_window": 3},
    "gpt2": {},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "gemma2": {"head_dim": 8, "sliding_window": 3},
}
ARE_UNPACKED = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "mamba": {"state_size": 4},
}
#: The lengths of the documents in each row. A negative number is that much padding.
FULL_ROWS = [[5, 1, 4], [3, 7]]
PADDED_ROWS = [[4, 3, -3], [-2, 6, 2]]


def make(kind, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | (STAY_PACKED | ARE_UNPACKED).get(kind, {}) | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def packed(rows):
    """The documents, and every key with which a collator might describe their rows."""
    import torch

    generator = torch.Generator().manual_seed(0)
    documents = []
    columns = {"input_ids": [], "position_ids": [], "numbers": []}
    for row in rows:
        for number, length in enumerate(row, 1):
            tokens = torch.randint(3, 50, (abs(length),), generator=generator)
            if length > 0:
                documents.append(tokens)
            columns["input_ids"].append(tokens * (length > 0))
            columns["position_ids"].append(torch.arange(length) if length > 0 else torch.ones_like(tokens))
            columns["numbers"].append(torch.full_like(tokens, number if length > 0 else 0))
    keys = {key: torch.cat(parts).view(len(rows), -1) for key, parts in columns.items()}
    keys["attention_mask"] = (keys["numbers"] > 0).long()
    keys["labels"] = keys["input_ids"].masked_fill(keys["numbers"] == 0, -100)
    keys["cu_seq_lens_q"] = torch.tensor([0, *(abs(length) for row in rows for length in row)]).cumsum(0).int()
    return documents, keys


def assert_same_as_one_at_a_time(model, batch, documents):
    """Return the shape of the tokens that the model was given."""
    import torch

    from distcore_torch.huggingface import causal_lm_loss

    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        total, count = causal_lm_loss(model, batch)
    expected = sum(
        torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="sum")
        for tokens in documents
    )
    assert count == sum(len(tokens) - 1 for tokens in documents)
    torch.testing.assert_close(total, expected)
    gradients = [torch.autograd.grad(loss / count, list(model.parameters())) for loss in (total, expected)]
    torch.testing.assert_close(*gradients, atol=2e-6, rtol=1e-4)
    return shapes[0]


@pytest.mark.parametrize("kind", STAY_PACKED | ARE_UNPACKED)
@pytest.mark.parametrize("rows", [FULL_ROWS, PADDED_ROWS])
def test_every_model_keeps_documents_apart_despite_a_mask(kind, rows):
    documents, keys = packed(rows)
    batch = {key: keys[key] for key in ("input_ids", "position_ids", "attention_mask")}
    shape = assert_same_as_one_at_a_time(make(kind), batch, documents)
    stays_packed = kind in STAY_PACKED
    if kind == "opt" and version("transformers").startswith("5.17."):  # there, its mask ignores the positions
        stays_packed = False
    assert shape[0] == (len(rows) if stays_packed else len(documents))


@pytest.mark.parametrize(
    "names",
    [
        {"position_ids": "position_ids"},
        {"position_ids": "position_ids", "labels": "labels"},
        {"attention_mask": "numbers"},
        {"seq_idx": "numbers"},
        {"cu_seq_lens_q": "cu_seq_lens_q"},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_each_way_to_mark_documents(names, attention):
    documents, keys = packed(FULL_ROWS)
    batch = {"input_ids": keys["input_ids"], **{name: keys[key] for name, key in names.items()}}
    assert assert_same_as_one_at_a_time(make("llama", attn_implementation=attention), batch, documents) == (2, 10)


def test_transformers_own_collator_packs_without_padding():
    from transformers import DataCollatorWithFlattening

    documents, _ = packed(FULL_ROWS)
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": tokens} for tokens in documents])
    assert assert_same_as_one_at_a_time(make("llama"), batch, documents) == (1, 20)


def test_the_positions_of_padding_do_not_make_a_batch_packed():
    from distcore_torch.huggingface.packing import separate_documents

    _, keys = packed([[-3, 7], [6, -4]])
    batch = {key: keys[key] for key in ("input_ids", "position_ids", "attention_mask")}
    assert separate_documents(make("llama"), batch) is batch


def test_flash_attention_is_told_where_every_document_begins():
    from distcore_torch.huggingface.packing import separate_documents

    model = make("llama")
    model.config._attn_implementation = "flash_attention_2"
    _, keys = packed(PADDED_ROWS)
    batch = separate_documents(model, {key: keys[key] for key in ("input_ids", "position_ids", "attention_mask")})
    assert batch["cu_seq_lens_k"].tolist() == [0, 4, 7, 8, 9, 10, 11, 12, 18, 20]
    assert batch["max_length_q"] == 6
    assert "attention_mask" not in batch


@pytest.mark.parametrize("rows", [FULL_ROWS, PADDED_ROWS])
def test_the_balancing_loss_has_every_layer_and_no_padding(rows):
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from distcore_torch.huggingface import causal_lm_loss

    settings = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    model = make("mixtral", **settings)
    documents, keys = packed(rows)
    total, count = causal_lm_loss(model, {key: keys[key] for key in ("input_ids", "position_ids", "attention_mask")})
    tokens = pad_sequence(documents, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    expected = make("mixtral", **settings)(tokens, attention_mask=(tokens > 0).long(), labels=labels).loss
    torch.testing.assert_close(total / count, expected)
