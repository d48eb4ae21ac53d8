from pathlib import Path

from distcore.testing import EngineSuite


class TestEngine(EngineSuite):
    name = "paddle"
    adapter = Path(__file__).parent / "scripts" / "suite_adapter.py"
    flags = ("--preload", "paddle")
    runs_bf16 = False
    layouts = ({"strategy": "ddp"}, {"parallel.zero_stage": 1}, {"parallel.pipeline_stage": 2})
