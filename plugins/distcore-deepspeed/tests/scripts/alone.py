"""One process with no launcher: two jobs in a row, and what becomes of DeepSpeed's ops and swap folder."""

import json
import os
import sys
from pathlib import Path

import torch

import distcore

cache = Path(os.environ["TORCH_EXTENSIONS_DIR"])
swap = sys.argv[1]
results = {"losses": []}
for stage in (2, 3):
    with distcore.get_strategy("deepspeed", {"parallel": {"zero_stage": stage}}) as strategy:
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        engine = strategy.prepare(model, lambda m: torch.optim.SGD(m.parameters(), 0.1), lambda m, x: m(x).mean() ** 2)
        results["losses"].append([engine.step(torch.ones(4, 2)) for _ in range(2)])
results["compiled"] = os.listdir(cache)

from deepspeed.ops.op_builder.builder import OpBuilder  # noqa: E402


class Tiny(OpBuilder):
    """A real op that compiles in a second, since it leaves torch's headers out."""

    def absolute_name(self):
        return "tiny"

    def sources(self):
        return [str(cache / "tiny.cpp")]


(cache / "tiny.cpp").write_text("""#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny", "built", -1};
PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&module); }
""")
(cache / "tiny").mkdir()
(cache / "tiny" / "lock").touch()
with distcore.get_strategy("deepspeed", {}):
    results["past the lock"] = Tiny("tiny").load().__doc__

for name, path in (("taken", swap), ("unwritable", f"{os.devnull}/swap")):
    config = {"strategy": "deepspeed_stage_3_offload_nvme", "deepspeed": {"nvme_path": path}}
    try:
        distcore.get_strategy("deepspeed", config).setup()
    except distcore.ConfigError as error:
        results[name] = str(error)
results["is left joined"] = torch.distributed.is_initialized()
print(json.dumps(results))
