from pathlib import Path
from typing import ClassVar

from distcore.testing import EngineSuite


class TestEngine(EngineSuite):
    name = "mindspore"
    adapter = Path(__file__).parent / "scripts" / "suite_adapter.py"
    flags = ("--preload", "mindspore")
    config: ClassVar = {"env": {"GLOG_v": "3"}}
    runs_bf16 = False  # MindSpore cannot on a CPU
    layouts = ({"strategy": "ddp"}, {"mindspore.mode": "graph"})
