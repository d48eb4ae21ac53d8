"""The contracts of a ClusterEnvironment and a Target."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar

import distcore
from distcore.api import examine
from distcore.testing.rendered import strings_in
from distcore.testing.support import installed, python, touching_nothing

_AWKWARD_TEXT = """two words; $HOME $(date) `date` it's "quoted" & back\\slash #x *"""


class EnvironmentSuite:
    """The contract of a launcher or a cluster.

    It checks that ``detect`` has no side effects and finds nothing in empty variables, the ranks cover the job once and
    agree on the address, and a malformed variable is named.
    """

    #: The environment's name.
    name: ClassVar[str]
    #: The variables of every worker of one job with several workers, in rank order.
    ranks: ClassVar[Sequence[Mapping[str, str]]] = ()
    #: For a cluster that leaves starting the ranks to distcore: the variables of each node, in node order.
    nodes: ClassVar[Sequence[Mapping[str, str]]] = ()

    def _environments(self, job: Sequence[Mapping[str, str]]) -> list[distcore.ClusterEnvironment]:
        assert len(self.ranks) > 1 or len(self.nodes) > 1, "set ranks or nodes to the variables of a job with several"
        return [distcore.get_environment(environ=environ) for environ in job]

    def test_is_found_through_its_entry_point(self) -> None:
        cls = installed("environments", self.name)
        assert {type(environment) for environment in self._environments([*self.ranks, *self.nodes])} == {cls}

    def test_is_absent_from_empty_variables(self) -> None:
        assert installed("environments", self.name).detect({}) is None

    def test_detect_touches_nothing(self) -> None:
        cls = installed("environments", self.name)
        with touching_nothing():
            for environ in ({}, *self.ranks, *self.nodes):
                assert cls.detect(MappingProxyType(environ)) == cls.detect(dict(environ))

    def test_positions_cover_the_job_once(self) -> None:
        ranks = self._environments(self.ranks)
        nodes = self._environments(self.nodes)
        assert [(rank.global_rank, rank.world_size) for rank in ranks] == [(n, len(ranks)) for n in range(len(ranks))]
        assert all(rank.creates_processes_externally for rank in ranks)
        assert [(node.node_rank, node.num_nodes) for node in nodes] == [(n, len(nodes)) for n in range(len(nodes))]

    def test_all_agree_on_the_address(self) -> None:
        for job in filter(None, (self.ranks, self.nodes)):
            endpoints = {(environment.main_address, environment.main_port) for environment in self._environments(job)}
            assert len(endpoints) == 1
            assert all(endpoints.pop()), "the address or the port is unknown"

    def test_a_malformed_number_is_an_error_that_names_its_variable(self) -> None:
        environ = (self.ranks or self.nodes)[-1]
        sources = self._environments([environ])[0].sources
        assert sources, "fill in sources, which distcore.Variables does"
        for variable in {sources.get(name, "") for name in ("global_rank", "world_size", "node_rank")} & set(environ):
            try:
                distcore.get_environment(environ={**environ, variable: "not a number"})
                message = "no error"
            except distcore.DetectionError as error:
                message = str(error)
            assert variable in message


class TargetSuite:
    """The contract of a cluster that takes jobs. Nothing is submitted.

    It checks that the job has its script and config, quoted, and asks for every node, and that ``render`` has no side
    effects.
    """

    #: The target's name.
    name: ClassVar[str]
    #: The keys of the target's section that a job needs.
    options: ClassVar[Mapping[str, object]] = {}

    def strings_in(self, text: str) -> Iterable[str]:
        """The strings that the cluster reads from ``text``. Override it for a syntax other than shell, JSON or YAML."""
        return strings_in(text)

    def _job(self, nodes: int = 2, arguments: Sequence[str] = (), config: str = "{}") -> distcore.Job:
        keys = {self.name: dict(self.options), "resources": {"nodes": nodes, "procs_per_node": 2}}
        plan = examine([keys], {}).require_plan()
        arguments = ("-m", "distcore", "run", "train.py", *arguments)
        return distcore.Job(name="job", plan=plan, nodes=nodes, procs_per_node=2, arguments=arguments, config=config)

    def _render(self, job: distcore.Job) -> distcore.Rendered:
        target: distcore.Target = installed("targets", self.name)(job.plan.sections[self.name])
        return target.render(job)

    def _dry_run(self, *arguments: str, **config: object) -> str:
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

    def test_an_argument_reaches_the_script_as_it_is(self) -> None:
        text = self._render(self._job(arguments=[_AWKWARD_TEXT])).text
        assert _AWKWARD_TEXT in set(self.strings_in(text)), f"quote each argument, such as with shlex.join:\n{text}"

    def test_the_config_reaches_the_nodes_as_it_is(self) -> None:
        config = distcore.Config(env={"TEXT": _AWKWARD_TEXT}).to_json()
        text = self._render(self._job(config=config)).text
        assignment = re.compile(r"([\w,=-]*=)?" + re.escape(config))
        assert any(map(assignment.fullmatch, self.strings_in(text))), f"quote the config:\n{text}"

    def test_asks_for_the_jobs_nodes(self) -> None:
        few, many = (self._render(self._job(nodes)).text for nodes in (2, 13))
        # A cluster may be asked for 13 nodes, for 12 workers beside a master, for 26 processes, or node by node.
        counts = [len(re.findall(r"(?<![\w.])(12|13|26)(?![\w.])", text)) for text in (few, many)]
        lists_each_node = many.count("\n") >= few.count("\n") + 11
        assert counts[1] > counts[0] or lists_each_node, f"this does not ask for job.nodes, which is 13:\n{many}"

    def test_render_touches_nothing(self) -> None:
        job = self._job()
        with touching_nothing():
            assert isinstance(self._render(job), distcore.Rendered)
