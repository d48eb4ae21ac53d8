"""Check a job, have a target render it, send it, and record it. This serves ``distcore.submit`` and the command."""

from __future__ import annotations

import numbers
import os
import posixpath
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from datetime import datetime

from distcore.api import examine
from distcore.config.job import Config, Resources
from distcore.errors import ConfigError, DistcoreWarning
from distcore.findings import Finding, errors_in
from distcore.interfaces.first_party import first_party
from distcore.interfaces.registry import get_registry
from distcore.interfaces.target import Job, Rendered, Target
from distcore.jobs import records
from distcore.jobs.credentials import redact
from distcore.jobs.flags import FlagValue, LauncherFlags, read_keywords
from distcore.jobs.freeze import freeze, project_folder
from distcore.jobs.handle import SubmittedJob, find_target
from distcore.jobs.project import git_state
from distcore.jobs.secret_checks import SecretChecks
from distcore.plan.resolved import Plan
from distcore.resolve.planning import check_script
from distcore.resolve.read import ConfigLike, job_config

_LONGEST_NAME = 255


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked to submit."""

    target: str
    script: str
    arguments: Sequence[str]
    #: Files and mappings, in the order of merging. If there are none, DISTCORE_CONFIG is read.
    configs: Sequence[ConfigLike]
    #: The keys that flags set, which are merged last.
    overrides: Mapping[str, object]
    #: The kind of device, if each node is to start one worker for each of its own.
    device_kind: str | None = None
    flags: LauncherFlags
    name: str | None
    snapshot: bool
    dry_run: bool = False
    allow_secrets: bool = False

    @property
    def script_file(self) -> str | None:
        is_on_path = self.flags.is_program and os.sep not in self.script
        return None if self.flags.is_module or is_on_path else self.script


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A job that is ready to send."""

    request: Request
    target: Target
    job: Job
    rendered: Rendered
    warnings: Sequence[Finding]

    @property
    def snapshot_summary(self) -> dict[str, str] | None:
        snapshot = self.job.snapshot
        if snapshot is None:
            return None
        return {"id": snapshot.id, "root": str(snapshot.root), "folder": self.target.snapshot_folder(snapshot)}


def submit(
    script: str | os.PathLike[str],
    *arguments: str | os.PathLike[str] | float,
    to: str,
    config: ConfigLike | Sequence[ConfigLike] | None = None,
    name: str | None = None,
    snapshot: bool = False,
    allow_secrets: bool = False,
    **launcher_flags: FlagValue,
) -> SubmittedJob:
    """Check a job, send it to a cluster, and return its handle.

    It raises ConfigError or SubmitError, and then no job has been created.

    Args:
        script: The file to run. Without ``snapshot``, it is a path on the nodes.
        arguments: The script's arguments.
        to: The cluster's plugin.
        config: A Config, a mapping, a path, or a list of those in which later ones win. None means the one in
            ``DISTCORE_CONFIG``.
        name: The job's name. By default it is the script's.
        snapshot: Freeze the code as it is now, and deliver it to the nodes.
        allow_secrets: Only warn of what looks like a secret, for a false alarm.
        launcher_flags: The flags of ``distcore run``, such as ``grace=60`` or ``module=True``.
    """
    for argument in arguments:
        if not isinstance(argument, str | os.PathLike | numbers.Number):  # NumPy's numbers too
            raise TypeError(f"the script's arguments must be text, paths or numbers, not {type(argument).__name__}")
    configs = [config] if isinstance(config, Config | Mapping | str | os.PathLike) else config or []
    request = Request(
        target=to,
        script=os.fspath(script),
        arguments=[os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in arguments],
        configs=configs,
        overrides={},
        flags=read_keywords(launcher_flags),
        name=name,
        snapshot=snapshot,
        allow_secrets=allow_secrets,
    )
    submission = prepare(request)
    for finding in submission.warnings:
        warnings.warn(str(finding), DistcoreWarning, stacklevel=2)
    return send(submission, lambda message: warnings.warn(message, DistcoreWarning, stacklevel=4))


def prepare(request: Request) -> Submission:
    """Check and render the job, without sending or writing anything. Raises ConfigError with every finding."""
    target_class = find_target(request.target)
    result = examine(request.configs or job_config(), request.overrides, target=request.target)
    result.findings += _check_request(request, target_class)
    secrets = SecretChecks(target_class, request.allow_secrets)
    result.findings += secrets.in_arguments(request.arguments)
    if result.plan is not None:
        result.findings += secrets.in_config(result.plan, _target_names(result.plan))
        script = request.script_file
        if script:
            result.findings += check_script(get_registry(), result.plan, script, request.arguments, request.overrides)
    plan = result.require_plan()
    target = target_class(plan.sections[request.target])
    findings = list(plan.warnings)
    try:
        job, snapshot_findings = _build_job(request, plan, target, secrets)
        findings += snapshot_findings
        rendered = target.render(job)
    except ConfigError as error:
        raise ConfigError([*findings, *error.findings]) from None
    findings += rendered.warnings
    for finding in target.check_submission(job):
        # A dry run's output may be sent from another machine.
        findings.append(replace(finding, severity="warning") if request.dry_run else finding)
    if errors_in(findings):
        raise ConfigError(findings)
    return Submission(request=request, target=target, job=job, rendered=rendered, warnings=findings)


def send(submission: Submission, warn: Callable[[str], None]) -> SubmittedJob:
    request = submission.request
    target = submission.target
    job = submission.job
    config = job.plan.config.replace(resources=_resources(request, job.plan)).to_dict()
    with ThreadPoolExecutor(1) as pool:  # git takes about as long as the cluster does, so run both at once
        asking_git = pool.submit(git_state, project_folder(request.script_file))
        job_id = target.submit(submission.rendered)
    git = asking_git.result()
    command = ["distcore", *_run_arguments(request, request.flags, request.script, request.arguments)]
    record = records.Record(
        id=job_id,
        target=request.target,
        name=job.name,
        submitted_at=datetime.now().astimezone().isoformat(timespec="seconds"),
        directory=os.getcwd(),
        command=redact(command),
        config={key: redact(value) for key, value in config.items()},
        git=asdict(git) if git else None,
        snapshot=submission.snapshot_summary,
        details=dict(target.details(job_id)),
    )
    path = records.new_record_path(job_id)
    try:
        records.save(path, record)
    except OSError as error:
        warn(f"job {job_id} was submitted, but `distcore jobs` will not list it: {error}; set XDG_STATE_HOME")
    return SubmittedJob(path, record, target)


def _check_request(request: Request, target_class: type[Target]) -> Iterator[Finding]:
    name = request.name
    if name and not (name.isprintable() and name.strip() and name[0] != "-" and len(name) <= _LONGEST_NAME):
        hint = f"use one line of up to {_LONGEST_NAME} printable characters that does not start with a dash"
        yield Finding.error("invalid-name", "--name", f"{name[:80]!r} cannot name a job", hint)
    if any("\0" in word for word in (request.script, *request.arguments)):
        yield Finding.error("invalid-value", "", "an argument holds a NUL, which no program can be given", "remove it")
    if request.snapshot and not target_class.max_snapshot_bytes:
        message = f"the target {request.target!r} cannot deliver a snapshot"
        yield Finding.error("unsupported-setting", "--snapshot", message, "remove it, and put the code on the nodes")


def _target_names(plan: Plan) -> set[str]:
    """The sections that the job does not carry. The nodes need neither them nor their plugins."""
    names = {target.name for target in get_registry().classes("targets")}
    return (names | {name for name, facts in first_party().items() if facts["kind"] == "cluster"}) - {plan.backend}


def _resources(request: Request, plan: Plan) -> Resources:
    if request.device_kind and plan.world_source != "smallest":
        message = (
            f"-n {request.device_kind} leaves the count to each node, "
            f"but the {plan.world_source} fix a world of {plan.world_size}"
        )
        raise ConfigError(Finding.error("world-mismatch", "resources.procs_per_node", message, "remove -n"))
    is_left_to_nodes = plan.world_source == "smallest" and plan.world_size == plan.resources.nodes
    workers = None if request.device_kind or is_left_to_nodes else plan.resources.procs_per_node
    return plan.config.resources.replace(nodes=plan.resources.nodes, procs_per_node=workers)


def _build_job(request: Request, plan: Plan, target: Target, secrets: SecretChecks) -> tuple[Job, list[Finding]]:
    resources = _resources(request, plan)
    targets = _target_names(plan)
    values = {name: value for name, value in plan.config.to_dict().items() if name not in targets}
    flags = request.flags
    script = request.script
    arguments = request.arguments
    frozen = None
    if request.snapshot:
        python_path = plan.env.get("PYTHONPATH") or ""
        frozen = freeze(
            request.script_file,
            request.script if flags.is_module else None,
            limit=target.max_snapshot_bytes,
            output_files=target.output_files,
            python_path=python_path,
        )
        folder = target.snapshot_folder(frozen.snapshot)
        if frozen.script is not None:
            script = posixpath.normpath(f"{folder}/{frozen.script}")
        if flags.is_module:  # the snapshot's runner takes the module's name
            flags = flags.without("module")
            arguments = [request.script, *arguments]
        if python_path:  # the config's value replaces the one that the target sets
            folders = [posixpath.normpath(f"{folder}/{inner}") for inner in frozen.snapshot.python_path]
            values["env"] = {**plan.env, "PYTHONPATH": os.pathsep.join([*folders, python_path])}
    job = Job(
        name=request.name or _name_from_script(request),
        is_named=bool(request.name),
        plan=plan,
        nodes=plan.resources.nodes or 1,
        procs_per_node=resources.procs_per_node,
        arguments=("-m", "distcore", *_run_arguments(request, flags, script, arguments)),
        config=Config(**values | {"resources": resources}).to_json(),
        script=None if frozen else request.script_file,
        grace=flags.grace,
        snapshot=frozen.snapshot if frozen else None,
    )
    if frozen is None:
        return job, []
    return job, [*frozen.warnings, *secrets.in_files(frozen.secrets)]


def _run_arguments(request: Request, flags: LauncherFlags, script: str, arguments: Sequence[str]) -> list[str]:
    devices = [f"--procs-per-node={request.device_kind}"] if request.device_kind else []
    return ["run", *devices, *flags.words(), *(["--"] if script.startswith("-") else []), script, *arguments]


def _name_from_script(request: Request) -> str:
    stem = request.script if request.flags.is_module else os.path.splitext(os.path.basename(request.script))[0]
    return re.sub(r"^[^a-z]+|-$", "", re.sub(r"[^a-z0-9]+", "-", stem.lower())[:30]) or "job"
