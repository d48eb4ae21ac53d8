"""``distcore submit --to slurm``"""

from __future__ import annotations

import codecs
import functools
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import distcore
from distcore import Finding

if TYPE_CHECKING:
    from distcore_slurm.options import SlurmOptions

#: Linux's limit for one variable or argument, less room for the variable's name.
_LONGEST_CONFIG = 128 * 1024 - 64
#: The options that say where a job's logs are, each with the variable that sbatch reads in its absence.
_LOG_OPTIONS = {"output": "SBATCH_OUTPUT", "error": "SBATCH_ERROR", "array": "SBATCH_ARRAY_INX"}


class SlurmTarget(distcore.Target):
    """Submits a batch script that starts one task on each node. That task is ``distcore run``."""

    name = "slurm"
    Options = distcore.lazy_options("distcore_slurm.options", "SlurmOptions")
    options: SlurmOptions
    max_snapshot_bytes = 256 * 2**20
    output_files = ("slurm-*.out",)
    secret_hint = (
        "export it in the shell that you submit from, whose variables sbatch passes on privately, "
        "or read it from a file in slurm.setup, as in: export HF_TOKEN=$(cat ~/.hf-token)"
    )

    def __init__(self, options: SlurmOptions | None = None) -> None:
        super().__init__(self.Options() if options is None else options)
        self._details: dict[str, dict[str, str]] = {}

    def check(self, plan: distcore.Plan) -> Iterable[Finding]:
        from distcore_slurm.flags import check_options
        from distcore_slurm.resources import check_resources

        return [*check_options(self.options), *check_resources(self.options, plan)]

    def check_submission(self, job: distcore.Job) -> Iterable[Finding]:
        from distcore_slurm.paths import check_paths

        return list(check_paths(job, self.options, self._snapshots()))

    def snapshot_folder(self, snapshot: distcore.Snapshot) -> str:
        return os.path.join(self._snapshots(), snapshot.id)

    def render(self, job: distcore.Job) -> distcore.Rendered:
        from distcore_slurm.directives import directives_for
        from distcore_slurm.flags import check_options
        from distcore_slurm.options import one_line
        from distcore_slurm.resources import check_gpu_request
        from distcore_slurm.script import write_script

        errors = [finding for finding in check_options(self.options) if finding.severity == "error"]
        try:
            one_line(job.name)
        except ValueError as error:
            errors.append(Finding.error("invalid-value", "--name", str(error), "choose another name"))
        if len(job.config) > _LONGEST_CONFIG:
            message = f"the config is {len(job.config):,} bytes, and a job's variable holds {_LONGEST_CONFIG:,}"
            errors.append(Finding.error("config-too-large", "", message, "keep bulky data in files of its own"))
        if errors:
            raise distcore.ConfigError(errors)
        directives = directives_for(job, self.options)
        text = write_script(job, self.options, directives, self.snapshot_folder(job.snapshot) if job.snapshot else None)
        warnings = tuple(check_gpu_request(self.options, directives, job))
        return distcore.Rendered(text=text, warnings=warnings, snapshot=job.snapshot)

    def submit(self, rendered: distcore.Rendered) -> str:
        from distcore_slurm.client import has_default_cpus_per_gpu, sbatch
        from distcore_slurm.script import read_directives, without_minimum_cpus

        if rendered.snapshot is not None:
            self._write_snapshot(rendered.snapshot)
        script = rendered.text
        shorter = without_minimum_cpus(rendered.text)
        values = {name[2:]: value for name, _, value in (word.partition("=") for word in read_directives(script))}
        partitions = values.get("partition") or os.environ.get("SBATCH_PARTITION")
        if shorter != script and has_default_cpus_per_gpu(partitions, values.get("clusters")):
            script = shorter
        elif shorter != script:
            _warn_of_one_cpu_for_each_gpu()
        job_id, cluster = sbatch(script, read_directives(script))
        details = {
            "name": values.get("job-name"),
            "user": _user_name(),
            "directory": os.path.abspath(values.get("chdir", ".")),
            "cluster": cluster,
            "SLURM_CONF": os.environ.get("SLURM_CONF") and os.path.abspath(os.environ["SLURM_CONF"]),
            **{name: values.get(name) or os.environ.get(variable) for name, variable in _LOG_OPTIONS.items()},
        }
        self._details[job_id] = {name: value for name, value in details.items() if value}
        return job_id

    def details(self, job_id: str) -> Mapping[str, str]:
        return self._details.get(job_id, {})

    def wait(self, job_id: str) -> int:
        from distcore_slurm import client

        return client.wait(distcore.JobReference(id=job_id, details=self.details(job_id)))

    def status(self, job: distcore.JobReference) -> distcore.JobStatus:
        from distcore_slurm.queries import job_status, task_statuses

        return job_status(job, task_statuses(job))

    @classmethod
    def statuses(cls, jobs: Sequence[distcore.JobReference]) -> Sequence[distcore.JobStatus | None]:
        from distcore_slurm.queries import many_statuses

        return many_statuses(jobs)

    def logs(self, job: distcore.JobReference, follow: bool = False) -> Iterable[str]:
        from distcore_slurm import client

        items = client.follow(job) if follow else client.log_so_far(job)
        chunks = (item for item in items if isinstance(item, bytes))
        return codecs.iterdecode(chunks, "utf-8", errors="replace")

    def cancel(self, job: distcore.JobReference) -> None:
        from distcore_slurm import client

        client.cancel(job)

    def commands(self, job_id: str) -> Mapping[str, str]:
        cluster = self.details(job_id).get("cluster")

        def command(program: str, *arguments: str) -> str:
            return shlex.join([program, *([f"--clusters={cluster}"] if cluster else []), *arguments])

        if any(name.lstrip("-") in ("output", "chdir", "array") for name in self.options.options):
            log = f"\"$({command('scontrol', 'show', 'job', job_id)} | sed -n 's/^ *StdOut=//p' | head -n 1)\""
        else:
            log = f"slurm-{job_id}.out"
        return {
            "status": command("squeue", "-j", job_id),
            "logs": f"tail -F {log}",
            "cancel": command("scancel", job_id),
        }

    def _snapshots(self) -> str:
        """The folder of all snapshots. By default it is beside the job's log, where the nodes can see it."""
        return os.path.abspath(os.path.expanduser(self.options.snapshot_folder or ".distcore/snapshots"))

    def _write_snapshot(self, snapshot: distcore.Snapshot) -> None:
        try:
            # The files may be private to their owner, whatever the folder around them allows.
            os.makedirs(self._snapshots(), mode=0o700, exist_ok=True)
            ignore_file = os.path.join(self._snapshots(), ".gitignore")
            if not os.path.exists(ignore_file):
                with open(ignore_file, "w", encoding="ascii") as file:
                    file.write("/.gitignore\n/.*-*/\n/" + "[0-9a-f]" * len(snapshot.id) + "/\n")
            snapshot.write(self.snapshot_folder(snapshot))
        except OSError as error:
            hint = "set slurm.snapshot_folder to a folder that you can write to and the nodes can read"
            raise distcore.SubmitError(f"cannot write the snapshot: {error}; {hint}") from None


@functools.cache  # once for a whole sweep
def _warn_of_one_cpu_for_each_gpu() -> None:
    print(
        "distcore: warning: this site sets no DefCpuPerGPU, so the job gets one CPU for each GPU, which training, "
        "NCCL and the data loaders must share; set slurm.cpus_per_task to 4 or more for each GPU of a node",
        file=sys.stderr,
    )


def _user_name() -> str:
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
