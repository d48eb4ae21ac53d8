"""The contracts of a Strategy and a ParallelConfig."""

from __future__ import annotations

import inspect
import itertools
import json
import subprocess
import textwrap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import pytest

import distcore
from distcore.config.mappings import merge, nest
from distcore.config.secret import secrets_in
from distcore.findings import errors_in
from distcore.interfaces.registry import get_registry
from distcore.resolve.presets import BACKEND_SETTINGS, apply_preset, unsupported_settings
from distcore.testing.support import installed, python, run_python, touching_nothing

_AXES = {"replicate", "shard", "pipeline", "context", "model"}
_SETTINGS = {
    "parallel.model_parallel": 2,
    "parallel.pipeline_stage": 2,
    "parallel.context_parallel": 2,
    "parallel.expert_parallel": 2,
    "parallel.zero_stage": 1,
    "parallel.offload": "cpu",
    "batch.global_size": 24,
    "batch.micro_size": 3,
    "batch.accumulation": 2,
    "precision": "bf16",
    "gradient_clipping": 0.5,
    "collective_timeout": 77,
}
_DEGREES = {
    "data": "data_parallel",
    "model": "model_parallel",
    "pipeline": "pipeline_stage",
    "context": "context_parallel",
}
#: Layouts of four ranks, by their two axes. Together they fix the order of every axis.
_TWO_BY_TWO = {
    **{axes: {f"parallel.{_DEGREES[axis]}": 2 for axis in axes} for axes in itertools.combinations(_DEGREES, 2)},
    ("replicate", "shard"): {"parallel.data_parallel": 4, "parallel.shard_size": 2, "parallel.zero_stage": 3},
}
_IMPORTS = """
import json, sys, distcore
strategy = distcore.get_strategy()
strategy.describe()
print(json.dumps([name for name in strategy.frameworks if name in sys.modules]))
"""


class StrategySuite:
    """The contract of a backend.

    It checks that the framework is not imported before ``native``, each setting changes ``describe()`` or is refused,
    presets are valid and no secret shows. On real processes, it checks that collectives work, ``setup`` gives up after
    ``join_timeout``, a failing rank exits, and the ranks are in the order of ``plan.layout``.
    """

    #: The backend's name.
    name: ClassVar[str]
    #: Keys that every job of this backend needs, to run on a CPU. Give a value to each Secret option.
    config: ClassVar[Mapping[str, object]] = {}
    #: Supported keys that take effect somewhere other than in ``native``, so that ``describe()`` cannot show them.
    #: The suite cannot check these, so test them yourself.
    applied_elsewhere: ClassVar[Collection[str]] = ()
    #: The seconds that a rank may take to give up or to exit before it counts as hung.
    patience: ClassVar[float] = 60

    @staticmethod
    def framework_group(strategy: distcore.Strategy, axis: str) -> Sequence[int]:
        """The global ranks of this rank's group on ``axis``, according to the framework and not to ``plan.layout``.

        Override it if the backend splits the model. Its source is run on the ranks, so import what it needs inside it.
        """
        raise NotImplementedError

    def _config(self, extra: Mapping[str, object] = {}) -> dict[str, object]:
        return merge(nest({"backend": self.name, **self.config}), nest(extra))

    def _strategy(self, extra: Mapping[str, object] = {}) -> distcore.Strategy:
        return distcore.get_strategy(config=self._config(extra), environment=distcore.get_environment("local", {}))

    def _launch(self, extra: Mapping[str, object], *arguments: object) -> subprocess.CompletedProcess[str]:
        launch = (
            "-m",
            "distcore",
            "run",
            "--join-timeout",
            "200",
            "--grace",
            "1",
            "-m",
            "distcore.testing.backend_job",
        )
        return run_python(*launch, *map(str, arguments), env={"DISTCORE_CONFIG": json.dumps(self._config(extra))})

    def _stack_if_stuck(self, scenario: str, folder: Path, rank: int) -> str:
        done = self._launch({"resources.procs_per_node": 2}, scenario, folder, rank, self.patience)
        assert (folder / "stack").exists(), f"the job failed too early:\n{done.stdout}{done.stderr}"
        return (folder / "stack").read_text()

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
        refusals = errors_in(distcore.check(self._config(setting)))
        if refusals:
            assert all(refusal.key and refusal.hint for refusal in refusals), "a refusal names its key and a fix"
        elif key not in self.applied_elsewhere:
            assert self._strategy(setting).describe() != self._strategy(world).describe(), (
                f"{key} is accepted, but does not change describe(); apply it, remove it from supports, "
                "or name it in applied_elsewhere"
            )

    def test_applies_the_batch_term_that_is_solved(self) -> None:
        terms = {"batch.global_size": 48, "batch.micro_size": 3, "batch.accumulation": 4}
        world = {"resources.procs_per_node": 4}
        if errors_in(distcore.check(self._config(world | terms))):
            return
        for missing in terms:
            others = {key: value for key, value in terms.items() if key != missing}
            assert self._strategy(world | others).describe() == self._strategy(world | terms).describe(), (
                f"the result changes if {missing} is left to be solved; read plan.batch, not plan.config.batch"
            )

    def test_supports_and_presets_name_real_keys(self) -> None:
        cls = installed("strategies", self.name)
        empty = distcore.Config()
        keys = [section._prefix + name for section in (empty.parallel, empty.batch) for name in section._keys]
        assert set(cls.supports) <= {"parallel", "batch", *keys, *BACKEND_SETTINGS}
        for preset in cls.presets:
            config, findings = apply_preset(cls, empty.replace(strategy=preset), preset)
            findings += unsupported_settings(cls, config, empty)
            findings += [finding for finding in distcore.check(config, self.name) if finding.code == "unknown-key"]
            assert not findings, f"the preset {preset!r} is wrong: {findings[0]}"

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
        done = self._launch({"resources.procs_per_node": 2}, "collectives", tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        for rank in (0, 1):
            results = json.loads((tmp_path / f"{rank}.json").read_text())
            assert results == [[{"rank": 0}, {"rank": 1}], "from 0", False, 4.0, 2.0, 1.5, 2.5, True]

    @pytest.mark.framework
    @pytest.mark.parametrize("rank", [0, 1])
    def test_setup_gives_up_after_join_timeout(self, tmp_path: Path, rank: int) -> None:
        stack = self._stack_if_stuck("join_alone", tmp_path, rank)
        assert not stack, f"rank {rank} went on waiting for an absent rank; limit each wait to join_timeout:\n{stack}"
        assert not (tmp_path / "joined").exists(), "barrier() returned, although the other rank never joined"

    @pytest.mark.framework
    @pytest.mark.parametrize("rank", [0, 1])
    def test_a_failing_rank_exits_without_waiting(self, tmp_path: Path, rank: int) -> None:
        stack = self._stack_if_stuck("fail_alone", tmp_path, rank)
        assert not stack, f"rank {rank} raised, and then hung; teardown() must not wait when is_failing:\n{stack}"

    @pytest.mark.framework
    def test_rank_order_matches_the_layout(self, tmp_path: Path) -> None:
        layouts = {
            axes: keys for axes, keys in _TWO_BY_TWO.items() if not errors_in(distcore.check(self._config(keys)))
        }
        if not layouts:
            return  # there is only data parallelism, and so only one order
        framework_group = type(self).framework_group
        if framework_group is StrategySuite.framework_group:
            advice = "define framework_group in this suite, so that the order can be checked"
            assert get_registry().find("parallel_configs", self.name), (
                f"this backend splits the model, so give its rank order in a ParallelConfig's axis_order, or {advice}"
            )
            pytest.skip(advice)
        source = textwrap.dedent(inspect.getsource(framework_group))
        (tmp_path / "framework_group.py").write_text(f"from __future__ import annotations\nimport distcore\n{source}")
        for axes, keys in layouts.items():
            done = self._launch(keys, "groups", tmp_path, *axes)
            layout = self._strategy(keys).plan.layout
            assert done.returncode == 0, done.stdout + done.stderr
            for rank in range(4):
                groups = {axis: next(group for group in layout.groups(axis) if rank in group) for axis in axes}
                expected = {"groups": groups, "data_rank": layout.coordinates(rank)["data"], "order": [0, 1, 2, 3]}
                found = json.loads((tmp_path / f"{rank}.json").read_text())
                assert found == expected, f"on rank {rank}, the framework contradicts plan.layout; correct axis_order"


class ParallelConfigSuite:
    """The contract of a ParallelConfig: each axis is ordered once, and ``check`` has no side effects."""

    #: The backend's name.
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
