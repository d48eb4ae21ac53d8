"""The Engine on real models in bf16, beside a hand-written loop and Accelerate.

    python benchmarks/engine_gpu.py                 # the four cases that need one GPU
    python benchmarks/engine_gpu.py llama-8b        # peak memory on 8 GPUs

Every side clips and steps a fused AdamW. Their steps alternate in blocks within one job, and the hand-written loop
never reads its loss. Without a GPU the models are tiny, and only the cases that compile nothing run by default.
"""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from measure import DISTCORE, print_table
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import distcore
from distcore_torch.huggingface import causal_lm_loss

HAS_GPU = torch.cuda.is_available()
STEPS_IN_A_BLOCK = 6
Batch = dict[str, torch.Tensor]
Step = Callable[[], object]
#: Hidden size, intermediate size, layers, heads, key-value heads, vocabulary, and whether the embeddings are tied.
LLAMAS = {
    "135m": (576, 1536, 30, 9, 3, 49152, True),
    "1b": (2048, 8192, 16, 32, 8, 128256, True),
    "8b": (4096, 14336, 32, 32, 8, 128256, False),
    "tiny": (32, 64, 2, 2, 2, 64, True),
}


@dataclass(frozen=True)
class Case:
    model: str
    #: One rank's samples, and their length or the side of their images.
    shape: tuple[int, int]
    is_sharded: bool = False
    compiles_blocks: bool = False
    compiles_loss: bool = False
    #: A case on several ranks recomputes its activations, and measures only memory.
    ranks: int = 1


CASES = {
    "resnet-18": Case("resnet", (128, 224)),
    "llama-1b": Case("1b", (4, 2048), is_sharded=True),
    "llama-135m-compiled": Case("135m", (8, 1024), compiles_blocks=True),
    "llama-1b-compiled": Case("1b", (4, 2048), is_sharded=True, compiles_blocks=True, compiles_loss=True),
    "llama-8b": Case("8b", (1, 8192), is_sharded=True, ranks=8),
}


def make_model(case: Case, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    with device:
        if case.model == "resnet":
            widths = [64, 128, 256, 512] if HAS_GPU else [8] * 4
            config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=widths, num_labels=1000)
            return transformers.ResNetForImageClassification(config)
        names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
        sizes = dict(
            zip([*names.split(), "tie_word_embeddings"], LLAMAS[case.model if HAS_GPU else "tiny"], strict=True)
        )
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))


def make_batch(case: Case) -> Batch:
    rows, size = case.shape if HAS_GPU else (2, 32)
    torch.manual_seed(1)
    if case.model == "resnet":
        batch = {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.randint(1000, (rows,))}
    else:
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(64, (rows, size)))
    return {name: tensor.pin_memory() if HAS_GPU else tensor for name, tensor in batch.items()}


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def tuned_by_hand(case: Case, device: torch.device) -> nn.Module:
    model = make_model(case, device)
    if case.ranks > 1:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.compiles_blocks:
        for layer in model.model.layers:
            layer.compile()
    if case.compiles_loss:
        model.loss_function = torch.compile(model.loss_function)
    return model


def by_hand(case: Case, batch: Batch, strategy: distcore.Strategy) -> Step:
    device = strategy.device
    model = tuned_by_hand(case, device)
    if case.is_sharded:
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=strategy.native["shard"], mp_policy=policy)
    optimizer = make_optimizer(model)

    def step() -> object:
        with torch.autocast(device.type, torch.bfloat16, enabled=not case.is_sharded):
            loss = model(**{name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_accelerate(case: Case, batch: Batch, strategy: distcore.Strategy) -> Step:
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    plugin = None
    if case.is_sharded:
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", mixed_precision_policy=policy
        )
    accelerator = Accelerator(mixed_precision="bf16", fsdp_plugin=plugin, cpu=not HAS_GPU)
    model = tuned_by_hand(case, strategy.device)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))

    def step() -> object:
        loss = model(**{name: tensor.to(strategy.device, non_blocking=True) for name, tensor in batch.items()}).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def models_own_loss(model: nn.Module, batch: Batch) -> object:
    return model(**batch).loss


def with_engine(case: Case, batch: Batch, strategy: distcore.Strategy, loss_fn: Callable[..., object]) -> Step:
    engine = strategy.engine(make_model(case, strategy.device), make_optimizer, loss_fn, recompute=case.ranks > 1)
    return lambda: engine.step(batch)


def synchronize() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()


def seconds_per_step(step: Step) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(STEPS_IN_A_BLOCK):
        step()
    synchronize()
    return (time.perf_counter() - start) / STEPS_IN_A_BLOCK


def warmed_up(make_step: Callable[[], Step]) -> tuple[Step, float, float]:
    """A side's step, its first loss, and the most GiB that it holds in a step, beyond what the other sides hold."""
    gc.collect()
    others = torch.cuda.memory_allocated() if HAS_GPU else 0
    step = make_step()
    first_loss, *_ = [float(step()) for _ in range(4)]
    if not HAS_GPU:
        return step, first_loss, float("nan")
    torch.cuda.reset_peak_memory_stats()
    step()
    return step, first_loss, (torch.cuda.max_memory_allocated() - others) / 2**30


def measure(name: str, blocks: int) -> None:
    if not HAS_GPU:
        torch.set_num_threads(1)
    case = CASES[name]
    batch = make_batch(CASES[name])
    config = {"strategy": "fsdp2" if case.is_sharded else "ddp", "precision": "bf16", "gradient_clipping": 1.0}
    sides = {"Hand-written": by_hand, "Engine": partial(with_engine, loss_fn=models_own_loss)}
    if case.model != "resnet":
        sides["Engine, causal_lm_loss"] = partial(with_engine, loss_fn=causal_lm_loss)
    if HAS_GPU or not case.is_sharded:  # Accelerate shards only on an accelerator
        sides["Accelerate"] = with_accelerate
    with distcore.get_strategy("torch", {**config, "torch": {"compile": case.compiles_blocks}}) as strategy:
        steps = {}
        losses = {}
        peaks = {}
        for side, make in sides.items():
            steps[side], losses[side], peaks[side] = warmed_up(lambda make=make: make(case, batch, strategy))
            if case.ranks > 1:
                del steps[side]
        assert max(losses.values()) < 1.02 * min(losses.values()), f"the sides train differently: {losses}"
        names = list(steps)
        seconds: dict[str, list[float]] = {side: [] for side in names}
        for block in range(blocks if names else 0):
            first = block % len(names)  # a side's place in the turn changes its time by a few percent
            for side in names[first:] + names[:first]:
                seconds[side].append(seconds_per_step(steps[side]))
        times = {side: statistics.median(own) for side, own in seconds.items()}
        if strategy.is_main:
            print(
                f"\n{name} on {torch.cuda.get_device_name() if HAS_GPU else 'a CPU, tiny'}; the target is +2% in time"
            )
            rows = [
                [
                    side,
                    f"{times[side] * 1000:.1f} ms ({times[side] / times['Hand-written'] - 1:+.1%})" if times else "-",
                    f"{peaks[side]:.1f} GiB ({peaks[side] / peaks['Hand-written'] - 1:+.1%})" if HAS_GPU else "-",
                ]
                for side in sides
            ]
            print_table(["Loop", "Step", "Peak memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    unknown = set(arguments.cases) - CASES.keys()
    if unknown:
        parser.error(f"there is no case {min(unknown)}")
    if arguments.as_rank:
        measure(arguments.cases[0], arguments.blocks)
        return
    usual = [name for name, case in CASES.items() if case.ranks == 1 and (HAS_GPU or not case.compiles_blocks)]
    for name in arguments.cases or usual:  # a job for each, since Accelerate can be configured once in a process
        ranks = CASES[name].ranks if HAS_GPU else min(CASES[name].ranks, 2)
        script = [os.path.abspath(__file__), name, "--as-rank", f"--blocks={arguments.blocks}"]
        subprocess.run([DISTCORE, "run", "-n", str(ranks), *script], check=True)


if __name__ == "__main__":
    main()
