from pathlib import Path

from distcore.testing import EngineSuite


class TestEngine(EngineSuite):
    name = "deepspeed"
    adapter = Path(__file__).parent / "scripts" / "suite_adapter.py"
    flags = ("--preload", "deepspeed,torch._dynamo")
    layouts = (
        {"strategy": "ddp"},
        {"strategy": "deepspeed_stage_2_offload"},
        {"strategy": "fsdp2"},
        {"parallel.pipeline_stage": 2, "parallel.zero_stage": 1},
    )
