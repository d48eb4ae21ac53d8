"""On a release of Paddle that lacks what a workaround replaces, the workaround raises."""

import pkgutil

import pytest

import distcore

pytestmark = pytest.mark.filterwarnings("ignore")

RUNTIME = "paddle.distributed.ps.the_one_ps"
#: What each mode's start-up replaces.
SERVER_PATCHES = [
    ("async", f"{RUNTIME}:TheOnePSRuntime", "_init_worker"),
    ("async", f"{RUNTIME}:CommonAccessor", "parse_by_optimizer"),
    ("async", f"{RUNTIME}:Accessor", "_set"),
    ("async", "paddle.base.core:DistFleetWrapper", "load_model"),
    ("async", "paddle.base.core:DistFleetWrapper", "load_sparse"),
    ("heter", "paddle.base.core:DistFleetWrapper", "load_one_table"),
    ("geo", "paddle.distributed.communicator:Communicator", "init_params"),
]


def lacks(name):
    return pytest.raises(distcore.PluginError, match=f"has no {name}, ")


@pytest.fixture
def undone_afterwards(monkeypatch):
    """Take the patches that a test makes off Paddle again, since other tests share this process."""
    from distcore_paddle import workarounds
    from distcore_paddle.parameter_server import sgd_tables, startup

    def replace(owner, name, value):
        workarounds.require(owner, name)
        monkeypatch.setattr(owner, name, value)

    for module in (sgd_tables, startup):
        monkeypatch.setattr(module, "replace", replace)


@pytest.mark.parameter_server
@pytest.mark.usefixtures("undone_afterwards")
@pytest.mark.parametrize(("mode", "owner", "name"), SERVER_PATCHES)
def test_the_repairs_of_the_servers(monkeypatch, mode, owner, name):
    from distcore_paddle.parameter_server import startup

    strategy = distcore.get_strategy("paddle", {"strategy": mode, "paddle.geo_step": 4})
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with lacks(name):
        startup.repair(strategy, [], lambda: True)


@pytest.mark.parameter_server
def test_the_role_makers_own_group(monkeypatch):
    from paddle.distributed import fleet

    from distcore_paddle.parameter_server import roles

    monkeypatch.delattr(fleet.PaddleCloudRoleMaker, "_gloo_init")
    with lacks("_gloo_init"):
        roles.join(distcore.get_environment("local", {}), 1, None)


@pytest.mark.parameter_server
def test_the_passes_of_heter(monkeypatch):
    from paddle.distributed.passes.ps_trainer_pass import SplitTrainerOpsPass

    from distcore_paddle.parameter_server.modes import heter

    monkeypatch.delattr(SplitTrainerOpsPass, "_remove_var_pair_by_grad")
    with pytest.raises(AttributeError, match="_remove_var_pair_by_grad"), heter._repaired_passes():
        pass


@pytest.mark.framework
@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        ("paddle.distributed.parallel", "_global_parallel_env", lambda groups: groups.reread_variables()),
        ("paddle.distributed.collective", "_new_process_group_impl", lambda groups: groups.separate_gloo_stores("", 1)),
        ("paddle.distributed.fleet.base.topology", "_HYBRID_PARALLEL_GROUP", lambda groups: groups.init(None, False)),
    ],
)
def test_the_process_groups(monkeypatch, owner, name, patch):
    from distcore_paddle.collective.workarounds import groups

    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with lacks(name):
        patch(groups)


@pytest.mark.framework
def test_a_sharded_optimizer_that_hides_its_shards():
    import paddle

    from distcore_paddle.collective.workarounds import wrappers

    with lacks("_rank2params"):
        wrappers.guard_sharded_state(paddle.optimizer.SGD(parameters=paddle.nn.Linear(1, 1).parameters()), 0)
