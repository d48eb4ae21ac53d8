"""Offload to NVMe, with layers above the size at which DeepSpeed starts to swap."""

import cases
import toy

PRESET = "deepspeed_stage_3_offload_nvme"
SWAP = toy.OUT / "swap"
CONFIG = {"deepspeed": {"nvme_path": "${env:SWAP_FOLDER}"}, "env": {"SWAP_FOLDER": str(SWAP)}}


def fit():
    strategy = cases.strategy_for(PRESET, **CONFIG)
    model = cases.model_for(strategy, width=1024)
    trainer = toy.trainer_for(cases.pytorch_lightning, **strategy.trainer_kwargs())
    trainer.fit(model)
    swapped = {path.parent.parent.name for path in SWAP.rglob("*.swp") if path.stat().st_size >= 2**20}
    return toy.compare(model, width=1024) | {"swapped": sorted(swapped)}


toy.run_cases({"fit": fit, "resume": lambda: cases.resume(PRESET, **CONFIG)})
