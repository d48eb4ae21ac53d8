from pathlib import Path

from distcore.testing import EngineSuite


class TestEngine(EngineSuite):
    name = "lightning"
    adapter = Path(__file__).parent / "jobs" / "suite_adapter.py"
    flags = ("--preload", "pytorch_lightning,deepspeed,torch._dynamo")
    layouts = ({}, {"strategy": "fsdp"}, {"parallel.model_parallel": 2}, {"strategy": "deepspeed_stage_3"})
