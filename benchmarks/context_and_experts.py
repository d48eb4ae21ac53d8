"""Context and expert parallelism: a step on two ranks beside the same layout written by hand, and rehearsed memory.

python benchmarks/context_and_experts.py [steps | memory]
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import DISTCORE, difference, print_table

ROUNDS = 40
WARM_UP_ROUNDS = 4
TOKENS = 512
SIZES = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 2, "vocab_size": 1000, "use_cache": False}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}
LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_8B |= {"num_key_value_heads": 8}
REHEARSED_SCRIPT = Path(__file__).parents[1] / "plugins/distcore-torch/tests/scripts/long_rows.py"


def make_model(kind):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES)).train()


def make_optimizer(model):
    import torch

    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def stepping(model, loss_of):
    """A step by hand, which like the Engine's returns the global loss. ``loss_of`` gives this rank's part of it."""
    import torch.distributed as dist

    optimizer = make_optimizer(model)

    def step():
        loss = loss_of()
        (loss * dist.get_world_size()).backward()  # FSDP2 averages
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        return total.item()

    return step


def summed_loss(logits, targets):
    from torch.nn import functional

    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def context_by_hand(tokens):
    """The inputs are cut outside the model, which is the least work, and is right only for full rows."""
    import torch
    import torch.distributed as dist
    from torch.distributed._functional_collectives import all_to_all_single_autograd
    from torch.distributed.fsdp import fully_shard
    from torch.nn import functional
    from transformers import AttentionInterface

    def swap(tensor, split, join):
        sent = torch.stack(tensor.chunk(2, split))
        return torch.cat(all_to_all_single_autograd(sent, None, None, dist.group.WORLD).unbind(), join)

    def attention(module, query, key, value, mask, **_):
        inputs = [swap(tensor, 1, 2) for tensor in (query, key, value)]
        output = functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        return swap(output.transpose(1, 2), 1, 2), None

    AttentionInterface.register("by_hand", attention)
    model = make_model("llama")
    model.set_attn_implementation("by_hand")
    for unit in (*model.model.layers, model):
        fully_shard(unit)
    whole = (tokens, torch.arange(TOKENS)[None], functional.pad(tokens[:, 1:], (0, 1), value=-100))
    inputs, positions, targets = (tensor.chunk(2, 1)[dist.get_rank()] for tensor in whole)
    count = tokens[:, 1:].numel()
    return stepping(model, lambda: summed_loss(model(inputs, position_ids=positions).logits, targets) / count)


def experts_by_hand(tokens):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    mesh = init_device_mesh("cpu", (1, 2, 1), mesh_dim_names=("copies", "expert", "model"))
    model = make_model("mixtral")
    apply_expert_parallelism(model, mesh["expert"], mesh["model"], model._expand_parallel_plan(model.ep_plan))
    for layer in model.model.layers:
        fully_shard(layer.mlp.experts, mesh=mesh["copies"]).set_gradient_divide_factor(2)
        fully_shard(layer)
    fully_shard(model)
    count = 2 * tokens[:, 1:].numel()
    return stepping(model, lambda: summed_loss(model(tokens).logits[:, :-1], tokens[:, 1:]) / count)


def compare(kind, key, by_hand):
    """A row of the table. The sides take turns, so that the machine's load hits them alike."""
    import torch

    import distcore
    from distcore_torch.huggingface import causal_lm_loss

    with distcore.get_strategy("torch", {"parallel": {key: 2, "zero_stage": 3}}) as strategy:
        tokens = torch.randint(1000, (2, TOKENS), generator=torch.Generator().manual_seed(strategy.data_rank))
        engine = strategy.engine(make_model(kind), make_optimizer, causal_lm_loss)
        sides = {"by hand": by_hand(tokens), "Engine": lambda: engine.step({"input_ids": tokens})}
        wall = {name: [] for name in sides}
        cpu = {name: [] for name in sides}
        for number in range(WARM_UP_ROUNDS + ROUNDS):
            losses = []
            for name in sorted(sides, reverse=number % 2 == 1):
                wall_start = time.perf_counter()
                cpu_start = time.process_time()
                losses.append(sides[name]())
                if number >= WARM_UP_ROUNDS:
                    wall[name].append(time.perf_counter() - wall_start)
                    cpu[name].append(time.process_time() - cpu_start)
            assert max(losses) - min(losses) < 1e-3, "the sides do not train alike"
    medians = [f"{statistics.median(times) * 1000:.0f}" for times in wall.values()]
    return [key, *medians, *(difference(times["Engine"], times["by hand"]) for times in (wall, cpu))]


def on_rank():
    import distcore

    with distcore.get_strategy("torch", {}) as strategy:
        rows = [
            compare("llama", "context_parallel", context_by_hand),
            compare("mixtral", "expert_parallel", experts_by_hand),
        ]
        if strategy.is_main:
            print_table(["Layout", "By hand, ms", "Engine, ms", "Wall time (target: +5%)", "CPU time"], rows)


def rehearsed_gib(config, length, parts, settings):
    settings = {"precision": "bf16", "batch.micro_size": 1, **settings}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    script = [REHEARSED_SCRIPT, json.dumps(config), str(length)]
    command = [DISTCORE, "rehearse", "--json", "--backend", "torch", "-n", "4", *flags, *script]
    report = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return sum(report["parts"][part] for part in parts) / 2**30


def memory():
    activations = ("activations", "communication")
    state = ("parameters", "gradients", "optimizer")
    cases = [
        ("Llama 8B, 128K tokens: activations", LLAMA_8B, 2**17, activations, "context_parallel"),
        ("Mixtral 8x7B: the whole state", {"model_type": "mixtral"}, 128, state, "expert_parallel"),
    ]
    rows = []
    for name, config, length, parts, key in cases:
        one, four = (rehearsed_gib(config, length, parts, {f"parallel.{key}": degree}) for degree in (1, 4))
        rows.append([name, key, f"{one:.1f}", f"{four:.1f}", f"{four / one:.3f}"])
    print_table(["On each of 4 ranks", "Key", "At 1, GiB", "At 4, GiB", "Ratio (target: 0.3)"], rows)


def steps():
    subprocess.run([DISTCORE, "run", "-n", "2", __file__, "rank"], check=True, timeout=1800)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["steps", "memory"]:
        {"rank": on_rank, "steps": steps, "memory": memory}[name]()
