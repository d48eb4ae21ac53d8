from pathlib import Path

from distcore.testing import EngineSuite


class TestEngine(EngineSuite):
    name = "torch"
    adapter = Path(__file__).parent / "scripts" / "suite_adapter.py"
    flags = ("--preload", "torch._dynamo,torch.distributed.fsdp,torch.distributed.checkpoint")
    layouts = (
        {"strategy": "ddp"},
        {"strategy": "zero1"},
        {"strategy": "fsdp"},
        {"parallel.model_parallel": 2},
        {"parallel.pipeline_stage": 2},
    )
