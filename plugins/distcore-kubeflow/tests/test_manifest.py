import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.api import examine
from distcore.testing import TargetSuite
from distcore_kubeflow.target import KubeflowTarget

KINDS = ["PyTorchJob", "PaddleJob", "TrainJob"]
TEMPLATE = "kubeflow.pod_template"


class TestContract(TargetSuite):
    name = "kubeflow"
    options = {"image": "trainer:1"}  # noqa: RUF012


def render(name="job", arguments=("train.py",), config="{}", resources=None, **options):
    resources = {"nodes": 3, "procs_per_node": 2, **(resources or {})}
    plan = examine([{"kubeflow": {"image": "trainer:1", **options}, "resources": resources}], {}).require_plan()
    sizes = {key: resources[key] for key in ("nodes", "procs_per_node")}
    job = distcore.Job(name=name, plan=plan, arguments=arguments, config=config, **sizes)
    return KubeflowTarget(plan.sections["kubeflow"]).render(job).text


def containers(*items):
    return {"pod_template": {"spec": {"containers": list(items)}}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("nodes", "procs"), [(1, 1), (3, 2), (3, None)])
def test_each_pod_finds_its_place(kind, nodes, procs, load, operator):
    manifest = load(render(kind=kind, resources={"nodes": nodes, "procs_per_node": procs}))
    pods = [distcore.get_environment(environ=variables) for _, _, variables in operator(manifest)]
    assert [(pod.node_rank, pod.num_nodes) for pod in pods] == [(n, nodes) for n in range(nodes)]
    assert {(pod.name, pod.job_id, pod.procs_per_node) for pod in pods} == {("kubeflow", "job", procs or "auto")}


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")) | st.text("$(){}HOSTNAME '\"\n#:")
WORDS = st.sampled_from(["no", "Y", "null", "1_0", "12:00", "0o7", "1e3", "~", "=", "<<", "$(HOSTNAME)", "a\n"])


@pytest.mark.slow
@given(kind=st.sampled_from(KINDS), texts=st.lists(TEXT | WORDS, min_size=1, max_size=4))
def test_any_text_arrives_as_typed(kind, texts, load, operator):
    config = json.dumps({"env": {"A": texts[0]}})
    _, command, variables = operator(load(render(kind=kind, arguments=texts, config=config)))[-1]
    assert command == ["python", *texts]
    assert variables["DISTCORE_CONFIG"] == config


def test_the_template_is_kept_and_added_to(load):
    sidecar = {"name": "logger", "image": "logger:1"}
    own = {"env": [{"name": "A", "value": "$(B)"}], "resources": {"limits": {"memory": "4Gi", "rdma/hca": 1}}}
    spec = {"restartPolicy": "OnFailure", "nodeSelector": {"pool": "a"}, "containers": [sidecar, own]}
    manifest = load(
        render(pod_template={"spec": spec}, resources={"accelerator": "gpu"}, run_policy={"backoffLimit": 2})
    )
    assert manifest["spec"]["runPolicy"] == {"backoffLimit": 2}
    for replica in manifest["spec"]["pytorchReplicaSpecs"].values():
        pod = replica["template"]["spec"]
        assert replica["restartPolicy"] == "OnFailure"
        assert pod["nodeSelector"] == {"pool": "a"}
        first, second = pod["containers"]
        assert first == sidecar
        assert second["name"] == "pytorch"
        assert second["env"][0] == own["env"][0]
        assert second["resources"]["limits"] == {"memory": "4Gi", "rdma/hca": 1, "nvidia.com/gpu": 2}


def test_another_vendors_gpus_are_not_added_to(load):
    resources = {"limits": {"amd.com/gpu": 2}}
    manifest = load(render(kind="trainjob", resources={"accelerator": "gpu"}, **containers({"resources": resources})))
    assert manifest["spec"]["trainer"]["resourcesPerNode"] == resources


@pytest.mark.parametrize("adapter", ["nvidia.com/hostdev", "nvidia.com/roce_gdr", "vpc.amazonaws.com/efa", "x.io/ib0"])
def test_a_network_adapter_is_not_taken_for_a_gpu(adapter, load):
    options = containers({"resources": {"limits": {adapter: 1}}})
    manifest = load(render(kind="TrainJob", resources={"accelerator": "gpu"}, **options))
    assert manifest["spec"]["trainer"]["resourcesPerNode"] == {"limits": {adapter: 1, "nvidia.com/gpu": 2}}


@pytest.mark.parametrize(
    ("resources", "codes"), [({"procs_per_node": 2}, ["idle-gpus"]), ({"procs_per_node": 8}, []), ({}, [])]
)
def test_idle_gpus_are_warned_of(resources, codes):
    section = containers({"resources": {"limits": {"nvidia.com/gpu": "8"}}})
    assert [finding.code for finding in distcore.check({"kubeflow": section, "resources": resources})] == codes


def pod_template_of(manifest):
    spec = manifest["spec"]
    if manifest["kind"] != "TrainJob":
        return (spec.get("pytorchReplicaSpecs") or spec["paddleReplicaSpecs"])["Worker"]["template"]
    (patch,) = spec["runtimePatches"]
    assert re.fullmatch(r"[a-z0-9]+(\.[a-z0-9]+)+/[a-z]+", patch["manager"])  # as Trainer's webhook requires
    return patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


@pytest.mark.parametrize("kind", KINDS)
def test_pods_get_shared_memory_and_no_istio_unless_the_template_says_otherwise(kind, load):
    pod = pod_template_of(load(render(kind=kind)))
    (mount,) = pod["spec"]["containers"][0]["volumeMounts"]
    (volume,) = pod["spec"]["volumes"]
    assert mount["mountPath"] == "/dev/shm"
    assert volume == {"name": mount["name"], "emptyDir": {"medium": "Memory"}}
    assert pod["metadata"] == {"annotations": {"sidecar.istio.io/inject": "false"}}

    spec = {"containers": [{"volumeMounts": [{"name": "a", "mountPath": "/dev/shm/"}]}], "volumes": [{"name": "a"}]}
    metadata = {"annotations": {"sidecar.istio.io/inject": "true"}}
    pod = pod_template_of(load(render(kind=kind, pod_template={"metadata": metadata, "spec": spec})))
    assert pod["metadata"] == metadata
    assert pod["spec"]["volumes"] == [{"name": "a"}]


def test_a_long_grace_is_given_to_the_kubelet_too(cli, load):
    done = cli("submit", "--to=kubeflow", "--dry-run", "--nodes=2", "--set=kubeflow.image=a", "--grace=90", "train.py")
    assert pod_template_of(load(done.stdout))["spec"]["terminationGracePeriodSeconds"] == 95


def test_a_snapshot_over_a_config_maps_limit_is_refused(cli, tmp_path):
    (tmp_path / "train.py").write_text("# text compresses well\n" * 100_000)
    submit = ("submit", "--to=kubeflow", "--dry-run", "--snapshot", "--set=kubeflow.image=a", "train.py")
    cli(*submit, cwd=tmp_path)
    (tmp_path / "weights.bin").write_bytes(random.Random(0).randbytes(2**20))
    assert re.search(r"limit is 1.0 MiB.* weights.bin \(1.0 MiB\)", cli(*submit, cwd=tmp_path, code=1).stderr)


def test_paddle_gets_a_paddle_job(cli, load):
    done = cli("submit", "--to=kubeflow", "--dry-run", "--backend=paddle", "--set=kubeflow.image=a", "train.py")
    assert load(done.stdout)["kind"] == "PaddleJob"


FIRST = f"{TEMPLATE}.spec.containers.0"


@pytest.mark.parametrize(
    ("options", "code", "key"),
    [
        ({"name": "1job"}, "invalid-name", ""),
        ({"name": "My_Job"}, "invalid-name", ""),
        ({"name": "job\n"}, "invalid-name", ""),
        ({"name": "j" * 55}, "invalid-name", ""),
        ({"name": "j" * 49, "kind": "TrainJob"}, "invalid-name", ""),
        ({"namespace": "a b"}, "invalid-name", "kubeflow.namespace"),
        ({"image": None}, "missing-key", "kubeflow.image"),
        ({"image": "a\nb"}, "invalid-value", "kubeflow.image"),
        ({"kind": "TFJob"}, "invalid-value", "kubeflow.kind"),
        ({"labels": {"queue": "a b"}}, "invalid-value", "kubeflow.labels.queue"),
        ({"runtime": "mine"}, "unsupported-setting", "kubeflow.runtime"),
        ({"kind": "TrainJob", "run_policy": {"backoffLimit": 1}}, "unsupported-setting", "kubeflow.run_policy"),
        ({"run_policy": {"managedBy": "me"}}, "invalid-value", "kubeflow.run_policy.managedBy"),
        ({"arguments": ["\udcff"]}, "invalid-value", ""),
        ({"config": "x" * 2**17}, "job-too-large", ""),
        ({"kind": "TrainJob", "arguments": ["x"] * 129}, "job-too-large", ""),
        ({"pod_template": {"nodeSelector": {}}}, "unknown-key", f"{TEMPLATE}.nodeSelector"),
        ({"pod_template": {"spec": {"restartPolicy": "Often"}}}, "invalid-value", f"{TEMPLATE}.spec.restartPolicy"),
        (
            {"kind": "TrainJob", "pod_template": {"spec": {"hostNetwork": True}}},
            "unsupported-setting",
            f"{TEMPLATE}.spec.hostNetwork",
        ),
        (containers({"name": "trainer"}), "container-name", f"{FIRST}.name"),
        (containers({}, {"image": "b"}), "invalid-name", f"{TEMPLATE}.spec.containers.1.name"),
        (containers({"name": "logger"}, {}), "missing-key", f"{FIRST}.image"),
        (containers({"command": ["sh"]}), "conflicting-keys", f"{FIRST}.command"),
        (containers({"image": "other:1"}), "conflicting-keys", f"{FIRST}.image"),
        (containers({"env": [{"name": "PET_NNODES", "value": "9"}]}), "reserved-variable", f"{FIRST}.env.0.name"),
        (containers({"env": [{"name": "A", "value": 1}]}), "invalid-value", f"{FIRST}.env.0.value"),
        (containers({"volumeMounts": [{"name": "data"}]}), "invalid-value", f"{FIRST}.volumeMounts.0.name"),
        (containers({"resources": {"limits": {"nvidia.com/gpu": 1}}}), "too-few-devices", TEMPLATE),
    ],
)
def test_what_a_webhook_or_a_pod_would_refuse_is_refused_first(options, code, key):
    with pytest.raises(distcore.ConfigError) as caught:
        render(**options)
    assert [(finding.code, finding.key) for finding in caught.value.findings] == [(code, key)]


def test_the_longest_name_still_names_every_pod(load, operator):
    assert {len(host) for host, _, _ in operator(load(render(name="j" * 54)))} == {63}


def test_check_reports_a_reserved_variable_and_a_likely_sidecar():
    section = {"image": "a", **containers({"name": "logger", "image": "b"})}
    findings = distcore.check({"env": {"PET_NODE_RANK": 0}, "kubeflow": section})
    assert [(finding.severity, finding.code) for finding in findings] == [
        ("error", "reserved-variable"),
        ("warning", "container-name"),
    ]


FIELDS = st.sampled_from(["spec", "metadata", "labels", "containers", "name", "env", "resources", "limits", "a/gpu"])
DATA = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "pytorch", "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
)


@given(st.sampled_from(KINDS), DATA.map(lambda data: {"pod_template": data}) | DATA.map(containers))
def test_any_template_is_rendered_or_refused(kind, options):
    try:
        codes = set() if render(kind=kind, **options) else {"nothing"}
    except distcore.ConfigError as error:
        codes = {finding.code for finding in error.findings}
    assert not codes & {"plugin-failed", "nothing"}


def test_the_launcher_is_told_the_kubelets_time(cli, load, operator):
    setting = "--set=kubeflow.pod_template.spec.terminationGracePeriodSeconds=300"
    done = cli("submit", "--to=kubeflow", "--dry-run", "--set=kubeflow.image=a", setting, "train.py")
    ((_, _, variables),) = operator(load(done.stdout))
    assert variables["DISTCORE_CLUSTER_GRACE"] == "300"


@pytest.mark.parametrize("nodes", [1, 3, 64])
def test_restarts_are_counted_for_the_job_and_not_for_its_pods(cli, load, nodes):
    flags = ("--set=kubeflow.image=a", "--set=kubeflow.restarts=2", f"--nodes={nodes}")
    spec = load(cli("submit", "--to=kubeflow", "--dry-run", *flags, "train.py").stdout)["spec"]
    assert {replica["restartPolicy"] for replica in spec["pytorchReplicaSpecs"].values()} == {"OnFailure"}
    # The operator fails a job whose pods' restarts add up to the limit or more.
    survived = [failures for failures in range(1, 9) if failures * nodes < spec["runPolicy"]["backoffLimit"]]
    assert survived == [1, 2]


@pytest.mark.parametrize(
    "section",
    [
        {"run_policy": {"backoffLimit": 6}, "pod_template": {"spec": {"restartPolicy": "OnFailure"}}},
        {"kind": "TrainJob"},
    ],
)
def test_a_limit_that_the_first_restart_would_reach_is_named(section):
    (finding,) = distcore.check({"resources": {"nodes": 6}, "kubeflow": section})
    assert finding.code == "never-restarts"
    assert distcore.check({"resources": {"nodes": 5}, "kubeflow": section}) == []


def test_a_secret_in_the_pod_template_is_refused_but_a_reference_to_one_is_not(cli, tmp_path):
    def submit(variable, code):
        template = {"spec": {"containers": [{"env": [{"name": "HF_TOKEN", **variable}]}]}}
        (tmp_path / "job.json").write_text(json.dumps({"kubeflow": {"image": "a", "pod_template": template}}))
        return cli("submit", "--to=kubeflow", "--dry-run", "-c", tmp_path / "job.json", "train.py", code=code)

    refused = submit({"value": "hunter2"}, code=1)
    assert "kubectl create secret" in refused.stderr
    assert "hunter2" not in refused.stdout + refused.stderr
    assert submit({"valueFrom": {"secretKeyRef": {"name": "hub", "key": "HF_TOKEN"}}}, code=0).stderr == ""
