"""Saves and exports of pretrained models, on two ranks. argv names the folder for results, and one to work in."""

import contextlib
import itertools
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import torch
import toy
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

import distcore
from distcore.cli import main
from distcore.testing import weight_difference
from distcore_torch.huggingface import causal_lm_loss, files, pretrained

ROOT = Path(sys.argv[2])
SIZES = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
Auto = transformers.AutoModelForCausalLM
transformers.logging.disable_progress_bar()


def strategy_at(zero_stage):
    return distcore.get_strategy("torch", {"parallel": {"zero_stage": zero_stage}})


def on_main(strategy, action):
    strategy.barrier()
    return strategy.broadcast(action() if strategy.is_main else None)


def write_model(folder, kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    Auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | changes)).save_pretrained(folder)


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1, momentum=0.9)


def tokens(step):
    return torch.randint(3, 512, (4, 6), generator=torch.Generator().manual_seed(step))


def tuned(strategy, make_model, until=1, resume=None):
    engine = strategy.engine(make_model, sgd, causal_lm_loss)
    if resume:
        engine.load(resume)
    while engine.steps < until:
        engine.step({"input_ids": tokens(engine.steps)[strategy.data_rank :: 2]})
    return engine


def difference_from_plain(engine, model):
    optimizer = sgd(model)
    for step in range(engine.steps):
        optimizer.zero_grad()
        model(input_ids=tokens(step), labels=tokens(step)).loss.backward()
        optimizer.step()
    state = engine.full_state()
    return engine.strategy.broadcast(state and weight_difference(state, model.state_dict()))


def stored_keys(path):
    (state,) = path.glob("save-*/state")
    return list(FileSystemReader(state).read_metadata().state_dict_metadata)


def lora(saved_stage, stage):
    root = ROOT / f"lora-{saved_stage}"

    def make_model(name="base"):
        return with_lora(pretrained(root / name)())

    with strategy_at(saved_stage) as strategy:
        on_main(strategy, lambda: write_model(root / "base"))
        engine = tuned(strategy, make_model, 2)
        engine.save(root / "run")
        result = {"stored": stored_keys(root / "run")}
        engine.save(root / "edited")
        edited = engine.model.get_base_model().lm_head.weight.data
        (edited.to_local() if saved_stage else edited).neg_()
        engine.save(root / "edited", keep=1)
        after_edit = engine.full_state()
    with strategy_at(stage) as strategy:
        on_main(strategy, lambda: shutil.copytree(root / "base", root / "copy"))
        on_main(strategy, lambda: write_model(root / "base", seed=5))
        result["refusal"] = toy.refusal(lambda: tuned(strategy, make_model, resume=root / "run"))
        engine = tuned(strategy, partial(make_model, "copy"), 4, resume=root / "run")
        result["difference"] = difference_from_plain(engine, with_lora(Auto.from_pretrained(root / "copy")))
        engine.load(root / "edited")
        state = engine.full_state()
        return result | {"edit_difference": state and weight_difference(state, after_edit)}


def contents(folder):
    def read(file):
        if file.suffix != ".safetensors":
            return sorted(file.read_text().splitlines())
        return {name: (str(tensor.dtype), tensor.tolist()) for name, tensor in load_file(file).items()}

    return {file.name: read(file) for file in folder.iterdir()}


def without_the_script(name, kind, wrap, dtype=None, **changes):
    """The files that differ between the command's export and the Engine's, and the types in them."""
    root = ROOT / name
    with strategy_at(3) as strategy:
        on_main(strategy, lambda: write_model(root / "base", kind, **changes))
        engine = tuned(strategy, lambda: wrap(pretrained(root / "base")()))
        engine.save(root / "run")
        engine.export(root / "by engine", dtype)

        def compare():
            flags = ["--dtype", dtype] if dtype else []
            done = CliRunner().invoke(
                main, ["checkpoint", "export", *flags, str(root / "run"), str(root / "by command")]
            )
            assert done.exit_code == 0, done.output
            expected = contents(root / "by engine")
            actual = contents(root / "by command")
            weights = next(content for file, content in actual.items() if file.endswith(".safetensors"))
            return {
                "differing": sorted(file for file in expected | actual if expected.get(file) != actual.get(file)),
                "types": sorted({tensor_type for tensor_type, _ in weights.values()}),
                "loaded_as": str(Auto.from_pretrained(root / "by command").dtype),
            }

        return on_main(strategy, compare)


def frozen_embeddings(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


def into_used_folders():
    root = ROOT / "used"
    with strategy_at(0) as strategy:
        on_main(strategy, lambda: write_model(root / "base"))
        base = on_main(strategy, lambda: contents(root / "base"))
        adapter = tuned(strategy, lambda: with_lora(pretrained(root / "base")()))
        full = tuned(strategy, Auto.from_pretrained(root / "base").train())
        places = [(adapter, "base"), (full, "base"), (full, "base/model.safetensors")]
        result = {"refusals": [toy.refusal(partial(engine.export, root / place)) for engine, place in places]}
        result["is_base_whole"] = on_main(strategy, lambda: contents(root / "base")) == base
        adapter.export(root / "out")
        full.export(root / "out")
        strategy.barrier()
        result["files"] = sorted(os.listdir(root / "out"))
        result["modes"] = sorted(
            {file.stat().st_mode == (root / "base/config.json").stat().st_mode for file in (root / "out").iterdir()}
        )
        return result


def interrupted_exports():
    """For a failure at each rename or deletion in turn, the model that the folder then loads as."""
    root = ROOT / "interrupted"
    found = []
    with strategy_at(0) as strategy, mock.patch.object(files, "SHARD_BYTES", 110_000):
        on_main(strategy, lambda: write_model(root / "base"))
        engines = {
            "old": tuned(strategy, pretrained(root / "base")),
            "new": tuned(strategy, pretrained(root / "base"), 2),
        }

        def loads_as():
            state = Auto.from_pretrained(root / "out").state_dict()
            same = [name for name, engine in engines.items() if not weight_difference(state, engine.model.state_dict())]
            return same[0] if same else "a mixture"

        for number in itertools.count():
            engines["old"].export(root / "out")
            calls = itertools.count()

            def failing(function, *arguments, calls=calls, number=number, **keywords):
                if Path(arguments[-1]).parent == root / "out" and next(calls) == number:
                    raise InterruptedError
                return function(*arguments, **keywords)

            with contextlib.ExitStack() as stack:
                for name in ("replace", "unlink"):
                    stack.enter_context(mock.patch.object(os, name, partial(failing, getattr(os, name))))
                refusal = toy.refusal(lambda: engines["new"].export(root / "out"))
            found.append(on_main(strategy, loads_as))
            if refusal is None:
                return {"found": found, "files": sorted(os.listdir(root / "out"))}


def copies_on_each_node():
    def write_copies():
        for node in (0, 1):
            write_model(ROOT / f"node-{node}/same")
            write_model(ROOT / f"node-{node}/other weights", seed=node)
            write_model(ROOT / f"node-{node}/other config", rms_norm_eps=0.1 + node)

    with strategy_at(3) as strategy:
        on_main(strategy, write_copies)
        own = ROOT / f"node-{strategy.data_rank}"
        names = ("same", "other weights", "other config")
        return {name: toy.refusal(partial(strategy.engine, pretrained(own / name))) for name in names}


def caches_of_different_ages():
    """Each node's cache has two commits, and says that another of them is main."""
    commits = ["a" * 40, "b" * 40]

    def write_caches():
        for node in (0, 1):
            repository = ROOT / f"cache-{node}/models--owner--model"
            for seed, commit in enumerate(commits):
                write_model(repository / "snapshots" / commit, seed=seed)
            (repository / "refs").mkdir()
            (repository / "refs/main").write_text(commits[node])

    with strategy_at(3) as strategy:
        on_main(strategy, write_caches)
        options = {"cache_dir": ROOT / f"cache-{strategy.data_rank}", "local_files_only": True}
        state = strategy.engine(pretrained("owner/model", **options)).full_state()
        return state and weight_difference(state, Auto.from_pretrained("owner/model", **options).state_dict())


def stored_in_bf16(zero_stage, **keywords):
    """Gemma scales its embeddings by a buffer, which is rounded in a model that is built in bf16."""
    folder = ROOT / "bf16"
    with strategy_at(zero_stage) as strategy:
        on_main(strategy, lambda: write_model(folder, "gemma3_text", dtype="bfloat16"))
        engine = strategy.engine(pretrained(folder, **keywords))
        (output,) = engine.predict([{"input_ids": tokens(0)}])
        expected = Auto.from_pretrained(folder, dtype=torch.float32)
        buffers = weight_difference(dict(engine.model.named_buffers()), dict(expected.named_buffers()))
        return max(buffers, (output.logits - expected(tokens(0)).logits).abs().max().item())


EXPORTS = {
    "tied": partial(without_the_script, "tied", "qwen3", frozen_embeddings, tie_word_embeddings=True),
    "experts": partial(without_the_script, "experts", "mixtral", lambda model: model, "bf16", num_local_experts=2),
    "adapter": partial(without_the_script, "adapter", "llama", with_lora),
}
CASES = (into_used_folders, interrupted_exports, copies_on_each_node, caches_of_different_ages)
toy.report(
    {
        "lora from ddp": partial(lora, 0, 3),
        "lora from fsdp": partial(lora, 3, 0),
        **EXPORTS,
        **{case.__name__: case for case in CASES},
        "bf16 under ddp": partial(stored_in_bf16, 0),
        "bf16 under fsdp": partial(stored_in_bf16, 3),
        "bf16 by from_pretrained": partial(stored_in_bf16, 0, weights_only=True),
    }
)
