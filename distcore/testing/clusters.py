"""The contracts of a ClusterEnvironment and a Target."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import distcore
from distcore.api import examine
from distcore.testing.support import installed, python, touching_nothing


class EnvironmentSuite:
    """The contract of a launcher or a cluster."""

    name: ClassVar[str]
    #: The variables of every worker of one job of several, in rank order.
    ranks: ClassVar[Sequence[Mapping[str, str]]] = ()
    #: For a cluster whose processes are places rather than ranks: the variables of each node, in node order.
    nodes: ClassVar[Sequence[Mapping[str, str]]] = ()

    def _readings(self, job: Sequence[Mapping[str, str]]) -> list[distcore.ClusterEnvironment]:
        assert len(self.ranks) > 1 or len(self.nodes) > 1, "set ranks or nodes to the variables of a job of several"
        return [distcore.get_environment(environ=environ) for environ in job]

    def test_is_found_through_its_entry_point(self) -> None:
        cls = installed("environments", self.name)
        assert {type(reading) for reading in self._readings([*self.ranks, *self.nodes])} == {cls}

    def test_is_absent_from_empty_variables(self) -> None:
        assert installed("environments", self.name).detect({}) is None

    def test_detect_touches_nothing(self) -> None:
        cls = installed("environments", self.name)
        with touching_nothing():
            for environ in ({}, *self.ranks, *self.nodes):
                assert cls.detect(MappingProxyType(environ)) == cls.detect(dict(environ))

    def test_positions_cover_the_job_once(self) -> None:
        ranks, nodes = self._readings(self.ranks), self._readings(self.nodes)
        assert [(each.global_rank, each.world_size) for each in ranks] == [(n, len(ranks)) for n in range(len(ranks))]
        assert all(each.creates_processes_externally for each in ranks)
        assert [(each.node_rank, each.num_nodes) for each in nodes] == [(n, len(nodes)) for n in range(len(nodes))]

    def test_all_agree_on_the_address(self) -> None:
        for job in filter(None, (self.ranks, self.nodes)):
            endpoints = {(each.main_address, each.main_port) for each in self._readings(job)}
            assert len(endpoints) == 1
            assert all(endpoints.pop()), "the address or the port is unknown"

    def test_a_malformed_number_is_an_error_that_names_its_variable(self) -> None:
        environ = (self.ranks or self.nodes)[-1]
        sources = self._readings([environ])[0].sources
        assert sources, "fill in sources, which distcore.Variables does"
        for variable in {sources.get(name, "") for name in ("global_rank", "world_size", "node_rank")} & set(environ):
            try:
                distcore.get_environment(environ={**environ, variable: "not a number"})
                message = "no error"
            except distcore.DetectionError as error:
                message = str(error)
            assert variable in message


class TargetSuite:
    """The contract of a cluster that takes jobs. Nothing is submitted."""

    name: ClassVar[str]
    #: The keys of the target's section that a job needs.
    options: ClassVar[Mapping[str, Any]] = {}

    def _dry_run(self, *arguments: str, **config: Any) -> str:
        inline = json.dumps({self.name: dict(self.options), "resources": {"nodes": 2, "procs_per_node": 2}, **config})
        return python(
            "-m", "distcore", "submit", "--to", self.name, "--dry-run", *arguments, env={"DISTCORE_CONFIG": inline}
        )

    def test_is_found_through_its_entry_point(self) -> None:
        assert issubclass(installed("targets", self.name), distcore.Target)

    def test_refuses_an_unknown_option(self) -> None:
        findings = distcore.check({self.name: {**self.options, "no_such_option": 1}})
        assert [finding.key for finding in findings if finding.severity == "error"] == [f"{self.name}.no_such_option"]

    def test_the_job_carries_its_script_and_config(self) -> None:
        text = self._dry_run("--name", "job", "the_script.py", "the_argument", gradient_clipping=0.123456)
        assert [word for word in ("the_script.py", "the_argument", "0.123456") if word not in text] == []

    def test_render_touches_nothing(self) -> None:
        plan = examine(
            [{self.name: dict(self.options), "resources": {"nodes": 2, "procs_per_node": 2}}], {}
        ).require_plan()
        arguments = ("-m", "distcore", "run", "train.py")
        job = distcore.Job(name="job", plan=plan, nodes=2, procs_per_node=2, arguments=arguments, config="{}")
        target = installed("targets", self.name)(plan.sections[self.name])
        with touching_nothing():
            assert isinstance(target.render(job), distcore.Rendered)
