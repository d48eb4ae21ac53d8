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
from distcore.config.secret import secrets_in
from distcore.errors import ConfigError, DistcoreWarning, PluginError
from distcore.findings import Finding, errors_in
from distcore.interfaces.first_party import first_party
from distcore.interfaces.registry import get_registry
from distcore.interfaces.target import Job, Rendered, Target
from distcore.jobs import records
from distcore.jobs.credentials import literal_credentials, redact, redact_words
from distcore.jobs.flags import FlagValue, LauncherFlags, read_keywords
from distcore.jobs.freeze import freeze, project_folder
from distcore.jobs.handle import SubmittedJob, find_target
from distcore.jobs.project import git_state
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
        if (snapshot := self.job.snapshot) is None:
            return None
        return {"id": snapshot.id, "root": str(snapshot.root), "folder": self.target.snapshot_folder(snapshot)}


def submit(
    script: str | os.PathLike[str],
    *arguments: str | os.PathLike[str] | float,
    to: str,
    config: ConfigLike | Sequence[ConfigLike] | None = None,
    name: str | None = None,
    snapshot: bool = False,
    **launcher_flags: FlagValue,
) -> SubmittedJob:
    """Check a job, send it to the cluster ``to``, and return its handle.

    ``config`` is a Config, a mapping, a path, or a list of those in which later ones win; None means the one in
    ``DISTCORE_CONFIG``. ``snapshot`` freezes the code as it is now. Other keywords are the launcher's flags, such as
    ``grace=60`` or ``module=True``. Raises ConfigError or SubmitError, and then no job has been created.
    """
    for argument in arguments:
        if not isinstance(argument, str | os.PathLike | numbers.Number):  # NumPy's numbers too
            raise TypeError(f"the script's arguments must be text, paths or numbers, not {type(argument).__name__}")
    configs = [config] if isinstance(config, Config | Mapping | str | os.PathLike) else config or []
    request = Request(
        target=to,
        script=os.fspath(script),
        arguments=[os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in arguments],
        configs=configs,
        overrides={},
        flags=read_keywords(launcher_flags),
        name=name,
        snapshot=snapshot,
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
    if result.plan is not None:
        result.findings += _literal_secrets(result.plan)
        if script := request.script_file:
            result.findings += check_script(get_registry(), result.plan, script, request.arguments, request.overrides)
    plan = result.require_plan()
    target = target_class(plan.sections[request.target])
    findings = list(plan.warnings)
    try:
        job, snapshot_warnings = _build_job(request, plan, target)
        findings += snapshot_warnings
        rendered = target.render(job)
    except ConfigError as error:
        raise ConfigError([*findings, *error.findings]) from None
    findings += rendered.warnings
    # A dry run's output may be sent from another machine.
    findings += [
        replace(each, severity="warning") if request.dry_run else each for each in target.check_submission(job)
    ]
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
    record = records.Record(
        id=job_id,
        target=request.target,
        name=job.name,
        submitted_at=datetime.now().astimezone().isoformat(timespec="seconds"),
        directory=os.getcwd(),
        command=redact_words(["distcore", *_run_arguments(request, request.flags, request.script, request.arguments)]),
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


def _literal_secrets(plan: Plan) -> Iterator[Finding]:
    """Find secrets in every backend's section. The job carries them all, even if unused or without their plugin."""
    keys: list[str] = []
    options: dict[str, object] = {name: plan.sections[name] for name in plan.sections if name in plan.config.sections}
    targets = _target_names(plan)
    for name, values in plan.config.sections.items():
        if name not in targets:
            keys += literal_credentials(name, values)
            if name not in options:
                options[name] = _validate_unused(name, values)
    for name, section in options.items():
        keys += [key for key, secret in secrets_in(name, section) if not secret.is_reference]
    message = "a secret that is written into a job can be read by whoever can see the job"
    for key in literal_credentials("env", plan.env):  # only a warning, since env takes no ${env:NAME}
        yield Finding.warning("literal-secret", key, message, "remove it, and have the cluster set this variable")
    for key in dict.fromkeys(keys):
        hint = "write ${env:NAME}, and set NAME where the ranks run"
        is_used = key.partition(".")[0] in plan.sections
        yield Finding.error("literal-secret", key, message, hint if is_used else f"remove this section, or {hint}")


def _validate_unused(name: str, values: object) -> object:
    """The section's options, in which secrets have their type. None if no installed plugin can read it."""
    try:
        owner = get_registry().find("strategies", name)
        return owner and owner.Options and owner.Options.model_validate(values)
    except (PluginError, ValueError):
        return None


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


def _build_job(request: Request, plan: Plan, target: Target) -> tuple[Job, list[Finding]]:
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
            folders = [posixpath.normpath(f"{folder}/{each}") for each in frozen.snapshot.python_path]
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
    return job, frozen.warnings if frozen else []


def _run_arguments(request: Request, flags: LauncherFlags, script: str, arguments: Sequence[str]) -> list[str]:
    devices = [f"--procs-per-node={request.device_kind}"] if request.device_kind else []
    return ["run", *devices, *flags.words(), *(["--"] if script.startswith("-") else []), script, *arguments]


def _name_from_script(request: Request) -> str:
    stem = request.script if request.flags.is_module else os.path.splitext(os.path.basename(request.script))[0]
    return re.sub(r"^[^a-z]+|-$", "", re.sub(r"[^a-z0-9]+", "-", stem.lower())[:30]) or "job"
