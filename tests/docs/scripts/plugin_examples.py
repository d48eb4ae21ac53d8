"""Installs the example backend and target of plugins.md, and runs their contract suites."""

import sys
from importlib.metadata import EntryPoint
from types import ModuleType
from unittest import mock

from page import run

import distcore
from distcore import testing
from distcore.interfaces import registry

examples = sys.modules["examples"] = ModuleType("examples")
run("plugins.md", 1)
vars(examples).update(run("plugins.md", 2))


class Backend(testing.StrategySuite):
    name = "mine"


class Target(testing.TargetSuite):
    name = "myqueue"


with mock.patch.object(registry, "entry_points", return_value=[EntryPoint("mine", "examples", "distcore")]):
    strategy = distcore.get_strategy(
        "mine", {"strategy": "sharded", "parallel": {"data_parallel": 2, "model_parallel": 2}}
    )
    assert (strategy.describe()["stage"], strategy.describe()["bucket_megabytes"]) == (3, 100)
    assert strategy.plan.layout.groups("model") == [[0, 2], [1, 3]]
    for key in ("batch.global_size", "batch.micro_size", "batch.accumulation", "parallel.zero_stage", "precision"):
        Backend().test_applies_or_refuses(key)
    Backend().test_supports_and_presets_name_real_keys()
    Target().test_an_argument_reaches_the_script_as_it_is()
    Target().test_the_config_reaches_the_nodes_as_it_is()
    Target().test_asks_for_the_jobs_nodes()
