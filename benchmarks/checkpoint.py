"""What the torch backend's saves, loads and exports cost, beside torch.distributed.checkpoint and save_pretrained.

Run it with ``python`` for one process, or with ``distcore run -n 2`` for FSDP2. The sides take turns, and the medians
of their wall-clock times are printed. Every side flushes what it writes. Arguments choose among the cases.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)

import distcore

ROUNDS = 7


def medians(strategy, sides, rounds=ROUNDS, between=lambda: None):
    """The first round is not counted."""
    times = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, action in sides.items():
            strategy.barrier()
            start = time.perf_counter()
            action()
            strategy.barrier()
            times[name].append(time.perf_counter() - start)
            between()
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def report(strategy, title, times, target):
    ours, peer = times.values()
    peer_name = list(times)[1]
    if strategy.is_main:
        print(f"{title:36}{ours:7.3f} s; {peer_name} {peer:.3f} s; ratio {ours / peer:.2f} (target: {target})")


def trained(strategy, layers, width, make_optimizer=torch.optim.AdamW):
    def make_model():
        return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))

    engine = strategy.engine(make_model, lambda model: make_optimizer(model.parameters()), lambda m, x: m(x).mean())
    engine.step(torch.randn(2, width))
    return engine


def saving_sides(engine, folder):
    """Both keep one save. torch's side gets its state ready-made, and overwrites its files."""
    weights, moments = get_state_dict(engine.model, engine.optimizer)
    return {
        "distcore": lambda: engine.save(folder / "ours", keep=1),
        "dcp.save": lambda: dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "torch"),
    }


def loading_sides(engine, folder):
    def load_with_torch():
        weights, moments = get_state_dict(engine.model, engine.optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / "torch")
        set_state_dict(engine.model, engine.optimizer, model_state_dict=weights, optim_state_dict=moments)

    return {"distcore": lambda: engine.load(folder / "ours"), "dcp.load": load_with_torch}


def large(strategy, folder):
    engine = trained(strategy, 24, 1024)
    report(strategy, "save 300 MB", medians(strategy, saving_sides(engine, folder)), "at most 1.2")
    report(strategy, "load 300 MB", medians(strategy, loading_sides(engine, folder)), "at most 1.3")
    moments = [value for state in engine.optimizer.state.values() for value in state.values()]
    tensors = [value.detach() for value in (*engine.model.parameters(), *moments)]
    sides = {
        "distcore": lambda: engine.save(folder / "ours", wait=False),
        "a copy in memory": lambda: [tensor.clone() for tensor in tensors],
    }
    report(
        strategy, "pause of a background save", medians(strategy, sides, between=engine._checkpoints.wait), "at most 2"
    )


def small(strategy, folder):
    engine = trained(strategy, 75, 16)
    report(
        strategy, "repeated save of 600 small tensors", medians(strategy, saving_sides(engine, folder)), "at most 0.5"
    )


def many(strategy, folder):
    engines = {count: trained(strategy, count // 8, 4) for count in (5000, 1000)}
    for count, engine in engines.items():
        engine.save(folder / str(count))
    sides = {f"{count} tensors": lambda count=count: engines[count].load(folder / str(count)) for count in engines}
    report(strategy, "load 5000 tensors", medians(strategy, sides, rounds=3), "5, which is linear")


def export(strategy, folder):
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"vocab_size": 8000, "hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 6}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8)
    engine = strategy.engine(lambda: transformers.LlamaForCausalLM(config))
    whole = transformers.LlamaForCausalLM(config)

    def save_and_flush(state=None):
        whole.save_pretrained(folder / "theirs", state_dict=state)
        if strategy.is_main:
            for file in (folder / "theirs").iterdir():
                with open(file, "rb") as stream:
                    os.fsync(stream.fileno())

    sides = {"distcore": lambda: engine.export(folder / "ours"), "save_pretrained": save_and_flush}
    report(strategy, "export a Llama of 108 MB", medians(strategy, sides), "at most 1.25 in one process")
    if strategy.is_distributed:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        del sides["save_pretrained"]
        sides["gathered, save_pretrained"] = lambda: save_and_flush(get_model_state_dict(engine.model, options=options))
        report(strategy, "the same, beside a peer that gathers", medians(strategy, sides), "at most 1.25")


def main():
    cases = {case.__name__: case for case in (large, small, many, export)}
    config = {"parallel": {"zero_stage": 3}} if distcore.get_environment().world_size > 1 else {}
    with distcore.get_strategy("torch", config) as strategy:
        for name in sys.argv[1:] or cases:
            # Not in /tmp, which may be in memory.
            folder = Path(strategy.broadcast(tempfile.mkdtemp(dir=".") if strategy.is_main else None))
            try:
                cases[name](strategy, folder)
            finally:
                if strategy.is_main:
                    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
