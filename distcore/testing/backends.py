"""The contracts of a Strategy and a ParallelConfig."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest

import distcore
from distcore.config.mappings import merge, nest
from distcore.config.secret import secrets_in
from distcore.findings import errors_in
from distcore.testing.support import installed, python, touching_nothing

_AXES = {"replicate", "shard", "pipeline", "context", "model"}
_SETTINGS = {
    "parallel.model_parallel": 2,
    "parallel.pipeline_stage": 2,
    "parallel.context_parallel": 2,
    "parallel.expert_parallel": 2,
    "parallel.zero_stage": 1,
    "parallel.offload": "cpu",
    "batch.accumulation": 2,
    "precision": "bf16",
    "gradient_clipping": 0.5,
}
_IMPORTS = """
import json, sys, distcore
strategy = distcore.get_strategy()
strategy.describe()
print(json.dumps([name for name in strategy.frameworks if name in sys.modules]))
"""
_COLLECTIVES = """
import json, os, sys, distcore
strategy = distcore.get_strategy()
rank, before = strategy.environment.global_rank, dict(os.environ)
with strategy:
    assert strategy.native is not None
    strategy.barrier()
    results = [strategy.all_gather({"rank": rank}), strategy.broadcast(f"from {rank}"), strategy.should_stop()]
    results += [strategy.all_reduce(rank + 1.5, op) for op in ("sum", "mean", "min", "max")]
with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
    json.dump([*results, dict(os.environ) == before], file)
"""


class StrategySuite:
    """The contract of a backend."""

    name: ClassVar[str]
    #: Keys that every job of this backend needs, to run on a CPU. Give a value to each Secret option.
    config: ClassVar[Mapping[str, Any]] = {}
    #: Supported keys that take effect somewhere other than in ``native``, so that ``describe()`` cannot show them.
    applied_elsewhere: ClassVar[Collection[str]] = ()

    def _config(self, extra: Mapping[str, Any] = {}) -> dict[str, Any]:
        return merge(nest({"backend": self.name, **self.config}), nest(extra))

    def _strategy(self, extra: Mapping[str, Any] = {}) -> distcore.Strategy:
        return distcore.get_strategy(config=self._config(extra), environment=distcore.get_environment("local", {}))

    def test_is_found_through_its_entry_point(self) -> None:
        cls = installed("strategies", self.name)
        assert type(self._strategy()) is cls

    def test_imports_no_framework_until_native(self) -> None:
        assert json.loads(python("-c", _IMPORTS, env={"DISTCORE_CONFIG": json.dumps(self._config())})) == []

    def test_touches_nothing_until_setup(self) -> None:
        self._strategy()  # imports are not the concern here
        with touching_nothing():
            self._strategy({"resources.procs_per_node": 2}).describe()

    @pytest.mark.parametrize("key", _SETTINGS)
    def test_applies_or_refuses(self, key: str) -> None:
        world = {"resources.procs_per_node": 4}
        setting = world | {key: _SETTINGS[key]}
        if refusals := errors_in(distcore.check(self._config(setting))):
            assert all(refusal.key and refusal.hint for refusal in refusals), "a refusal names its key and a fix"
        elif key not in self.applied_elsewhere:
            assert self._strategy(setting).describe() != self._strategy(world).describe(), (
                f"{key} is accepted and dropped"
            )

    def test_refuses_an_unknown_option(self) -> None:
        findings = errors_in(distcore.check(self._config({f"{self.name}.no_such_option": 1})))
        assert [finding.key for finding in findings] == [f"{self.name}.no_such_option"]

    def test_describe_is_json_and_holds_no_secret(self) -> None:
        strategy = self._strategy()
        text = json.dumps(strategy.describe(), allow_nan=False)
        assert json.loads(text) == strategy.describe()
        for key, secret in secrets_in(self.name, strategy.plan.options):
            assert secret.is_reference or secret.reveal() not in text, f"describe() reveals {key}"

    @pytest.mark.framework
    def test_two_processes_run_the_collectives(self, tmp_path: Path) -> None:
        script = tmp_path / "collectives.py"
        script.write_text(_COLLECTIVES)
        launch = ("-m", "distcore", "run", "-n", "2", "--join-timeout", "120", str(script), str(tmp_path))
        python(*launch, env={"DISTCORE_CONFIG": json.dumps(self._config())})
        for rank in (0, 1):
            results = json.loads((tmp_path / f"{rank}.json").read_text())
            assert results == [[{"rank": 0}, {"rank": 1}], "from 0", False, 4.0, 2.0, 1.5, 2.5, True]


class ParallelConfigSuite:
    """The contract of a backend's rank order and limits."""

    backend: ClassVar[str]

    def test_is_found_through_its_entry_point(self) -> None:
        assert issubclass(installed("parallel_configs", self.backend), distcore.ParallelConfig)

    def test_orders_every_axis_once(self) -> None:
        order = " ".join(installed("parallel_configs", self.backend).axis_order).replace("data", "replicate shard")
        assert sorted(axis for axis in order.split() if axis != "repeat") == sorted(_AXES)

    @pytest.mark.parametrize("degrees", [{}, {"model_parallel": 2}, {"pipeline_stage": 2, "zero_stage": 1}])
    def test_check_gives_findings_and_touches_nothing(self, degrees: dict[str, int]) -> None:
        parallel = installed("parallel_configs", self.backend)(data_parallel=2, shard_size=1, **degrees)
        with touching_nothing():
            findings = list(parallel.check(2 * parallel.model_parallel * parallel.pipeline_stage))
        assert all(isinstance(finding, distcore.Finding) and finding.key and finding.hint for finding in findings)
