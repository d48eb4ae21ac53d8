"""What it costs a rank to be watched by ``distcore run --backend torch``, for a script that does not import distcore.

The cost is far below the noise of a step's time, so its two parts are measured by themselves, in CPU time: the hook
after an optimizer's step, in turn with the same step without it, and the threads that sample the rank.
"""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path

from measure import DISTCORE, print_table

SCRIPT = """
import json, statistics, threading, time
import torch, torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

dist.init_process_group("gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
inputs = torch.randn(64, 256)

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

def sampling_seconds():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("distcore-")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)

train(20)
started, sampled_before = time.monotonic(), sampling_seconds()
train(1000)
seconds, sampling = time.monotonic() - started, sampling_seconds() - sampled_before

idle = torch.optim.SGD([torch.zeros(1)])
installed = dict(hooks)
costs = []
for _ in range(20):
    times = []
    for present in (installed, {}):
        hooks.clear()
        hooks.update(present)
        before = time.thread_time()
        for _ in range(200):
            idle.step()
        times.append((time.thread_time() - before) / 200)
    costs.append(times[0] - times[1])
if dist.get_rank() == 0:
    print(json.dumps({"step": seconds / 1000, "hook": statistics.median(costs), "sampling": sampling / seconds}))
dist.destroy_process_group()
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT)
        command = [DISTCORE, "run", "--backend=torch", "--no-prefix", "--hang-timeout=60", "-n2", str(script)]
        result = json.loads(subprocess.check_output(command))
    share = result["hook"] / result["step"] + result["sampling"]
    row = [
        f"{result['step'] * 1e3:.1f} ms",
        f"{result['hook'] * 1e6:.1f} µs",
        f"{result['sampling']:.2%}",
        f"{share:.2%}",
    ]
    print_table(["Step", "Hook", "Sampling", "In all", "Target"], [[*row, "under 0.5%"]])


if __name__ == "__main__":
    main()
