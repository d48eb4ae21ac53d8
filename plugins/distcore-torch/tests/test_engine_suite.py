from pathlib import Path

import pytest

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


class Careless(EngineSuite):
    name = "torch"
    adapter = TestEngine.adapter.with_name("careless_adapter.py")
    flags = TestEngine.flags


@pytest.mark.framework
def test_the_suite_fails_a_backend_that_describes_settings_and_drops_them(tmp_path):
    suite = Careless()
    results = Careless.run_jobs(tmp_path)
    suite.test_accumulates_and_averages_like_one_process(results)
    for check in (
        suite.test_clips_like_one_process,
        suite.test_splits_a_step_into_micro_batches,
        suite.test_applies_or_refuses_bf16,
    ):
        with pytest.raises(AssertionError):
            check(results)
