"""``distribution_hyperparameters`` beside the SDK's own ``Framework._distribution_configuration``."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distcore
from distcore_sagemaker import distribution_hyperparameters

pytestmark = pytest.mark.cluster

ABSENT = object()
ON = {"enabled": True}
OFF = {"enabled": False}
OPTIONS = {"custom_mpi_options": "-x A=b"}
CHOICES = {
    "mpi": [ABSENT, {}, OFF | {"processes_per_host": 0}, ON, ON | OPTIONS | {"processes_per_host": 2}],
    "parameter_server": [ABSENT, OFF, ON],
    "pytorchxla": [ABSENT, {}, ON],
    "multi_worker_mirrored_strategy": [ABSENT, OFF, ON],
    "torch_distributed": [ABSENT, OFF],  # the SDK's function has no answer for ON, which has a test of its own
    "smdistributed": [
        ABSENT,
        {},
        {"dataparallel": OFF | OPTIONS, "modelparallel": OFF | {"parameters": {"partitions": 0}}},
        {"dataparallel": ON},
        {"dataparallel": ON | OPTIONS, "modelparallel": ON},
        {"modelparallel": ON | {"parameters": {"partitions": 2, "tensor_parallel_degree": 4}}},
    ],
    "instance_groups": [ABSENT, None, [], ["train"]],
}


@pytest.fixture(scope="module")
def sdk():
    """None stands for a refusal. Only a TensorFlow estimator takes every strategy."""
    from sagemaker.tensorflow import TensorFlow

    def configure(distribution, instance_type=None, instance_groups=None, image_uri=None):
        estimator = TensorFlow.__new__(TensorFlow)  # its constructor would want an AWS session
        estimator.instance_type = instance_type
        estimator.instance_groups = instance_groups
        estimator.image_uri = image_uri
        estimator.framework_version = "2.11"
        try:
            return estimator._distribution_configuration(distribution)
        except (ValueError, KeyError, TypeError):
            return None

    return configure


def ours(distribution, **hardware):
    try:
        return distribution_hyperparameters(distribution, **hardware)
    except distcore.ConfigError:
        return None


def test_every_combination_agrees(sdk):
    from sagemaker.instance_group import InstanceGroup
    from sagemaker.workflow.parameters import ParameterString

    small = InstanceGroup("data", "ml.c5.xlarge", 1)
    large = InstanceGroup("train", "ml.p5.48xlarge", 2)
    machines = [
        {"instance_type": "ml.p4d.24xlarge", "image_uri": "pytorch-training:2.0.1-gpu-py310-cu118"},
        {"instance_type": "ml.p4d.24xlarge", "image_uri": "pytorch-training:2.0.1-gpu-py310-cu121"},
        {"instance_type": "ml.p5.48xlarge"},
        {"instance_type": ParameterString("type", default_value="ml.p5.48xlarge")},
        {"instance_groups": [small]},
        {"instance_groups": [small, large]},
    ]
    cases = 0
    refusals = 0
    for values, hardware in itertools.product(itertools.product(*CHOICES.values()), machines):
        distribution = {key: value for key, value in zip(CHOICES, values, strict=True) if value is not ABSENT}
        result = ours(distribution, **hardware)
        assert result == sdk(distribution, **hardware), (distribution, hardware)
        cases += 1
        if result is None:
            refusals += 1
    assert cases == 38_880
    assert cases / 4 < refusals < cases * 3 / 4


def test_torch_distributed_has_the_key_that_the_pytorch_estimator_gives_it():
    from sagemaker.pytorch import PyTorch

    estimator = PyTorch.__new__(PyTorch)
    estimator.instance_type = None
    distribution = {"torch_distributed": ON}
    assert ours(distribution) == estimator._pytorch_distribution_configuration(distribution)


@pytest.mark.parametrize("choice", CHOICES["smdistributed"][1:])
def test_torch_distributed_lifts_the_limits_of_smdistributed_as_in_the_sdk(sdk, choice):
    distribution = {"torch_distributed": ON, "smdistributed": choice}
    result = ours(distribution, instance_type="ml.p5.48xlarge")
    del result["sagemaker_torch_distributed_enabled"]
    assert result == sdk(distribution, instance_type="ml.p5.48xlarge")


NAMES = """pipeline placement_strategy optimize microbatches partitions active_microbatches auto_partition contiguous
    load_partition horovod ddp deterministic_server partition_file default_partition memory_weight ddp_port
    ddp_dist_backend tensor_parallel_degree""".split()  # noqa: SIM905
VALUES = [True, False, None, -1, 0, 1, 2, 0.5, 1.5, "simple", "_only_forward", "spread", "memory", "other"]


def assert_parameters_agree(sdk, parameters):
    distribution = {"smdistributed": {"modelparallel": {"enabled": True, "parameters": parameters}}}
    assert ours(distribution, instance_type="ml.p3.16xlarge") == sdk(distribution, "ml.p3.16xlarge"), parameters


def test_each_model_parallel_parameter_agrees(sdk):
    for name, value in itertools.product(NAMES, VALUES):
        assert_parameters_agree(sdk, {name: value})


def test_the_pairs_that_depend_on_each_other_agree(sdk):
    pairs = [("default_partition", "partitions"), ("auto_partition", "default_partition"), ("horovod", "ddp")]
    pairs += [("ddp_port", "ddp"), ("ddp_dist_backend", "ddp")]
    for names, values in itertools.product(pairs, itertools.product(VALUES, repeat=2)):
        assert_parameters_agree(sdk, dict(zip(names, values, strict=True)))


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(NAMES[4:]), st.sampled_from([True, False, 1, 2]), min_size=3))
def test_longer_sets_of_them_agree(sdk, parameters):
    assert_parameters_agree(sdk, parameters)
