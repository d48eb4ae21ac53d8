import json

import pytest

import distcore

pytestmark = pytest.mark.usefixtures("toy")
BROKEN = {
    "raises on import": ("raise RuntimeError('no driver')", "no driver"),
    "exits on import": ("raise SystemExit('bye')", "bye"),
    "raises in a hook": ("distcore_strategies = distcore.hookimpl(lambda: 1 / 0)", "ZeroDivisionError"),
    "misspelt hook": ("distcore_strategys = distcore.hookimpl(lambda: [])", "did you mean 'distcore_strategies'"),
    "unmarked hook": ("def distcore_strategies(): return []", "@distcore.hookimpl"),
    "wrong argument": ("distcore_check = distcore.hookimpl(lambda config: [])", "config"),
    "wrong result": ("distcore_strategies = distcore.hookimpl(lambda: [int])", "not a subclass of distcore.Strategy"),
}


@pytest.mark.parametrize(("source", "cause"), BROKEN.values(), ids=BROKEN)
@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
def test_a_broken_plugin_is_remembered_and_the_rest_work(install, source, cause):
    install("bad", source)
    assert distcore.get_strategy("toy").name == "toy"
    with pytest.raises(distcore.PluginError, match=f"(?s)distcore-bad 1.0.*{cause}"):
        distcore.get_strategy("bad")
    with pytest.warns(distcore.DistcoreWarning, match="using the environment 'local', while the plugin 'bad'"):
        distcore.get_environment()


def test_a_failure_rolls_back_every_hook(install, cli):
    install(
        "bad",
        """
        distcore_check = distcore.hookimpl(lambda plan: [distcore.Finding.error("rule", "", "no")])
        distcore_strategies = distcore.hookimpl(lambda: 1 / 0)
        """,
    )
    assert distcore.check({}, "toy") == []
    entries = {entry["name"]: entry for entry in json.loads(cli("plugins", "--json").stdout)["plugins"]}
    assert entries["bad"]["provides"] == {}
    assert "ZeroDivisionError" in entries["bad"]["error"]
    assert entries["toy"]["error"] is None
    assert entries["toy"]["framework_installed"] is False


def test_a_name_that_is_claimed_twice_fails_only_when_used(install, monkeypatch):
    install(
        "rival",
        """
        from toy_plugin import ToyStrategy
        class Rival(ToyStrategy): pass
        distcore_strategies = distcore.hookimpl(lambda: [Rival])
        """,
    )
    assert distcore.check({"precision": "bf16"}) == []
    with pytest.raises(distcore.PluginError, match=r"distcore-rival.* and distcore-toy"):
        distcore.get_strategy("toy")
    monkeypatch.setenv("DISTCORE_DISABLE_PLUGINS", "other, rival")
    assert type(distcore.get_strategy("toy")).__name__ == "ToyStrategy"


def test_a_sites_own_rules(install):
    install(
        "site",
        """
        @distcore.hookimpl
        def distcore_check(plan):
            return [distcore.Finding.error("site-rule", "precision", "bf16 only")] if 1 / (plan.world_size - 2) > 0 else []
        """,
    )
    codes = {
        world: [finding.code for finding in distcore.check({"parallel": {"data_parallel": world}})]
        for world in (1, 2, 3)
    }
    assert codes == {1: [], 2: ["plugin-failed"], 3: ["site-rule"]}


def test_an_environment_that_crashes_is_skipped_with_a_warning(install):
    install(
        "crash",
        """
        class Crash(distcore.ClusterEnvironment):
            name = "crash"
            detect = classmethod(lambda cls, environ: environ["ABSENT"])
        distcore_environments = distcore.hookimpl(lambda: [Crash])
        """,
    )
    with pytest.warns(distcore.DistcoreWarning, match="'crash'.*KeyError"):
        assert distcore.get_environment().name == "local"
    with pytest.raises(distcore.PluginError, match="KeyError"):
        distcore.get_environment("crash")


def test_a_plain_pydantic_model_drops_no_key(install):
    install(
        "lax",
        """
        import pydantic
        from toy_plugin import ToyTarget
        class Lax(ToyTarget):
            name = "lax"
            Options = pydantic.create_model("Options", queue=(str, ...))
        distcore_targets = distcore.hookimpl(lambda: [Lax])
        """,
    )
    findings = distcore.check({"lax": {"quue": "a"}})
    assert [(finding.code, finding.key) for finding in findings] == [
        ("unknown-key", "lax.quue"),
        ("missing-key", "lax.queue"),
    ]
