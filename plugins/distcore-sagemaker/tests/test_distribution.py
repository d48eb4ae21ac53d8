import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import FormatSuite
from distcore_sagemaker import distribution_hyperparameters

ON = {"enabled": True}
DATA_PARALLEL = {"smdistributed": {"dataparallel": ON}}


class TestContract(FormatSuite):
    name = "sagemaker"
    sample = {  # noqa: RUF012
        "mpi": {"enabled": True, "processes_per_host": 8, "custom_mpi_options": "-verbose"},
        "smdistributed": {"modelparallel": {"enabled": True, "parameters": {"partitions": 2, "default_partition": 1}}},
        "instance_groups": ["train"],
    }
    expected = {"resources.procs_per_node": 8, "sagemaker.distribution": sample}  # noqa: RUF012


def refusal(distribution, **hardware):
    with pytest.raises(distcore.ConfigError) as caught:
        distribution_hyperparameters(distribution, **hardware)
    (finding,) = caught.value.findings
    return finding


def test_mpi_gives_the_toolkits_hyperparameters():
    assert distribution_hyperparameters({"mpi": {"enabled": True, "processes_per_host": 2}}) == {
        "sagemaker_mpi_enabled": True,
        "sagemaker_mpi_num_of_processes_per_host": 2,
        "sagemaker_mpi_custom_mpi_options": "",
    }


def test_torch_distributed_has_its_own_flag_and_may_have_groups():
    assert distribution_hyperparameters({"torch_distributed": ON, "instance_groups": ["train"]}) == {
        "sagemaker_torch_distributed_enabled": True,
        "sagemaker_distribution_instance_groups": ["train"],
    }


@pytest.mark.parametrize(
    ("distribution", "code", "key", "hint"),
    [
        ({"mpi": True}, "invalid-value", "mpi", '{"mpi": {"enabled": true}}'),
        ({"smdistributed": True}, "invalid-value", "smdistributed", '{"dataparallel": {"enabled": true}}'),
        ("mpi", "invalid-value", "", '{"mpi": {"enabled": true}}'),
        ({"torch_distribute": ON}, "unknown-key", "torch_distribute", "'torch_distributed'"),
        ({"mpi": {"enable": True}}, "unknown-key", "mpi.enable", "'enabled'"),
        ({"pytorchddp": ON}, "unknown-key", "pytorchddp", "torch_distributed"),
        ({"mpi": {"processes_per_host": -1}}, "invalid-value", "mpi.processes_per_host", ""),
        ({"mpi": ON, "instance_groups": "train"}, "invalid-value", "instance_groups", ""),
        ({"parameter_server": ON, "instance_groups": ["a"]}, "groups-without-strategy", "instance_groups", "mpi"),
    ],
)
def test_a_mistake_is_named_with_its_fix(distribution, code, key, hint):
    finding = refusal(distribution)
    assert finding.code == code
    assert finding.key == key
    assert hint in finding.hint


@pytest.mark.parametrize(
    ("hardware", "code"),
    [
        ({"instance_type": "ml.p5.48xlarge"}, "unsupported-instance"),
        ({"instance_groups": [{"InstanceType": "ml.p5.48xlarge"}]}, "unsupported-instance"),
        ({"instance_groups": [{"instance_type": "ml.p5.48xlarge"}]}, "unsupported-instance"),
        ({"image_uri": "pytorch-training:2.0.1-gpu-py310-cu121"}, "unsupported-image"),
    ],
)
def test_some_hardware_needs_torch_distributed(hardware, code):
    assert refusal(DATA_PARALLEL, **hardware).code == code
    assert distribution_hyperparameters(DATA_PARALLEL | {"torch_distributed": ON}, **hardware)


def test_model_parallel_parameters_may_be_a_file(tmp_path):
    path = tmp_path / "parameters.json"
    distribution = {"smdistributed": {"modelparallel": {"enabled": True, "parameters": str(path)}}}
    assert refusal(distribution).key == "smdistributed.modelparallel.parameters"
    path.write_text('{"partitions": 2}')
    assert distribution_hyperparameters(distribution)["mp_parameters"] == {"partitions": 2}


def test_a_files_text_is_read_as_people_mean_it(cli, tmp_path):
    (tmp_path / "distribution").write_text('mpi:\n  enabled: no\n  processes_per_host: "4"\n')
    assert json.loads(cli("check", "--json", tmp_path / "distribution").stdout)["world_size"] == 1
    assert distribution_hyperparameters({"mpi": {"enabled": "no"}})["sagemaker_mpi_enabled"] is False


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("torch_distributed: {enabled: true}\nmpi: true\n", "mpi"),
        ("sagemaker:\n  distribution: {mpi: true}\n", "sagemaker.distribution.mpi"),
    ],
)
def test_a_finding_has_the_files_key_and_line(text, key, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    assert [(finding.key, finding.line) for finding in distcore.check(tmp_path / "job.yaml")] == [(key, 2)]


KEYS = st.sampled_from(
    "mpi enabled smdistributed modelparallel parameters partitions default_partition instance_groups".split()  # noqa: SIM905
)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(DATA | DATA.map(lambda data: {"smdistributed": {"modelparallel": {"enabled": True, "parameters": data}}}))
def test_any_data_gives_hyperparameters_or_a_config_error(data):
    try:
        names = distribution_hyperparameters(data)
    except distcore.ConfigError:
        return
    assert all(name.startswith(("sagemaker_", "mp_")) for name in names)
