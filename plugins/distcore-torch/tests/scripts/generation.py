"""generate() in predict, where the ranks have unequal work, against one plain process."""

from functools import partial

import torch
import torch.distributed as dist
import toy
import transformers
from peft import LoraConfig, get_peft_model

LAYOUTS = {
    "ddp": {},
    "zero2": {"zero_stage": 2},
    "zero3": {"zero_stage": 3},
    "tensor": {"model_parallel": 2},
}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, eos_token_id=None, pad_token_id=0, initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config)


def lora():
    adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return get_peft_model(llama(), adapter)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, eos_token_id=None, dropout_rate=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def whisper():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        vocab_size=32,
        d_model=8,
        max_source_positions=4,
        init_std=0.5,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    return transformers.WhisperForConditionalGeneration(config)


def inputs_for(make_model, number):
    """Batch ``number`` has that many rows, and one more."""
    generator = torch.Generator().manual_seed(number)
    if make_model is whisper:
        return {"input_features": torch.randn(number + 1, 80, 8, generator=generator)}
    return {"input_ids": torch.randint(3, 32, (number + 1, 3 + number), generator=generator)}


def answer(model, inputs, **options):
    """A longer batch gets longer answers."""
    (tensor,) = inputs.values()
    return model.generate(**inputs, max_new_tokens=1 + 2 * len(tensor), **options).tolist()


def answer_row_by_row(model, inputs):
    return [model.generate(input_ids=row[None], max_new_tokens=3, num_beams=2).tolist() for row in inputs["input_ids"]]


def answer_by_hand(model, inputs):
    ids = inputs["input_ids"]
    for _ in range(len(ids)):
        ids = torch.cat([ids, model(input_ids=ids).logits[:, -1:].argmax(-1)], dim=1)
    return ids.tolist()


def predicted(make_model, parallel, function=answer):
    """Of two data ranks, the second has one batch fewer."""
    plain = make_model().eval()
    with toy.strategy_for(parallel, batch={}) as strategy:
        numbers = range(3)[strategy.data_rank :: strategy.plan.parallel.data_parallel]
        batches = [inputs_for(make_model, number) for number in numbers]
        results = strategy.engine(make_model).predict(batches, function)
    plain_function = getattr(function, "func", function)
    return {"results": results, "expected": [plain_function(plain, batch) for batch in batches]}


def followed_by_a_collective():
    def count_tokens(model, inputs):
        lengths = [None, None]
        dist.all_gather_object(lengths, len(answer(model, inputs)[0]))
        return lengths

    with toy.strategy_for(LAYOUTS["zero3"], batch={}) as strategy:
        return strategy.engine(llama).predict([inputs_for(llama, strategy.data_rank)], count_tokens)


def between_steps(make_model):
    """The script calls generate() itself, first of all, and then trains, as a loop of reinforcement learning does."""

    def sgd(model):
        return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.02)

    def loss_fn(model, ids):
        return model(input_ids=ids, labels=ids).loss

    plain = make_model()
    inputs = inputs_for(make_model, 1)
    results = []
    expected = []
    with toy.strategy_for(LAYOUTS["zero3"], batch={}, gradient_clipping=None) as strategy:
        engine = strategy.engine(make_model, sgd, loss_fn)
        for _ in range(2):
            results += [answer(engine.model, inputs), *engine.predict([inputs], answer)]
            expected += [answer(plain, inputs)] * 2
            engine.step(inputs["input_ids"])
            plain.zero_grad()
            loss_fn(plain, inputs["input_ids"]).backward()
            sgd(plain).step()
        state = engine.full_state()
    return {"results": results, "expected": expected, "distance": toy.distance(state, plain) if state else 0.0}


def in_a_pipeline():
    with toy.strategy_for({"pipeline_stage": 2}, batch={}) as strategy:
        return toy.refusal(lambda: strategy.engine(llama).predict([inputs_for(llama, 0)], answer))


toy.report(
    {
        **{f"llama, {name}": partial(predicted, llama, parallel) for name, parallel in LAYOUTS.items()},
        **{f"{make.__name__}, zero3": partial(predicted, make, LAYOUTS["zero3"]) for make in (lora, t5, whisper)},
        "lora, zero2": partial(predicted, lora, LAYOUTS["zero2"]),
        "synced, ddp": partial(predicted, llama, LAYOUTS["ddp"], partial(answer, synced_gpus=True)),
        "row by row, zero3": partial(predicted, t5, LAYOUTS["zero3"], answer_row_by_row),
        "by hand, zero3": partial(predicted, llama, LAYOUTS["zero3"], answer_by_hand),
        **{f"between steps, {make.__name__}": partial(between_steps, make) for make in (lora, t5)},
        "collective": followed_by_a_collective,
        "pipeline": in_a_pipeline,
    }
)
