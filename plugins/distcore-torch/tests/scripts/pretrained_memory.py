"""Measure the host memory with which each rank loads and exports a model of 210 MB in fp32."""

import gc
import json
import os
import re
import sys
import threading
from functools import partial
from pathlib import Path

import torch
import transformers

import distcore
from distcore_torch.huggingface import pretrained

FOLDER = Path(sys.argv[1])
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LARGE = SMALL | {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}


def resident():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def with_growth(action):
    """The action's result, and the most that it added. Some kernels keep no high-water mark, so a thread watches."""
    gc.collect()
    sizes = [resident()]
    is_done = threading.Event()

    def watch():
        while not is_done.wait(0.002):
            sizes.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = action()
    finally:
        is_done.set()
        watcher.join()
    return result, max(*sizes, resident()) - sizes[0]


def save(name, sizes):
    """In bf16, so that the Engine's conversion to fp32 cannot just map the file."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().fill_(0.5)
    model.save_pretrained(FOLDER / name)


def measure(parallel, name):
    with distcore.get_strategy("torch", {"parallel": parallel}) as strategy:
        engine, loading = with_growth(partial(strategy.engine, pretrained(FOLDER / name)))
        _, export = with_growth(partial(engine.export, FOLDER / "export"))
        parameters = list(engine.model.parameters())
        held = [part.to_local() if hasattr(part, "to_local") else part for part in parameters if not part.is_meta]
        sizes = [part.numel() * 4 for part in parameters]
        share = sum(part.nbytes for part in held)
    return {"loading": loading, "export": export, "share": share, "largest": max(sizes), "whole": sum(sizes)}


transformers.logging.disable_progress_bar()
results = {}
with distcore.get_strategy("torch", {}) as strategy:
    if strategy.is_main:
        save("small", SMALL)
        save("large", LARGE)
    strategy.barrier()
    for label, parallel in json.loads(sys.argv[2]).items():
        measure(parallel, "small")  # which imports whatever the layout needs
        results[label] = measure(parallel, "large")
(FOLDER / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
