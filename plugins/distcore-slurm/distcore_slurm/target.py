"""``distcore submit --to slurm``"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import distcore
from distcore import Finding

#: Linux's limit for one variable or argument, less room for the variable's name.
_LONGEST_CONFIG = 128 * 1024 - 64


class SlurmTarget(distcore.Target):
    """One task on each node, which is ``distcore run``."""

    name = "slurm"
    Options = distcore.lazy_options("distcore_slurm.options", "SlurmOptions")

    def __init__(self, options: Any = None) -> None:
        super().__init__(self.Options() if options is None else options)
        self._cluster_flags: list[str] = []

    def check(self, plan: distcore.Plan) -> Iterable[Finding]:
        from distcore_slurm.directives import check_options, check_resources

        return [*check_options(self.options), *check_resources(self.options, plan)]

    def render(self, job: distcore.Job) -> distcore.Rendered:
        from distcore_slurm.directives import check_gpu_request, check_options, directives_for
        from distcore_slurm.options import one_line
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
        warnings = tuple(check_gpu_request(directives, job))
        return distcore.Rendered(text=write_script(job, self.options, directives), warnings=warnings)

    def submit(self, rendered: distcore.Rendered) -> str:
        from distcore_slurm.client import sbatch
        from distcore_slurm.script import read_directives

        job_id, cluster = sbatch(rendered.text, read_directives(rendered.text))
        self._cluster_flags = [f"--clusters={cluster}"] if cluster else []
        return job_id

    def wait(self, job_id: str) -> int:
        from distcore_slurm.client import follow

        return follow(job_id, self._cluster_flags)

    def commands(self, job_id: str) -> Mapping[str, str]:
        def command(program: str, *arguments: str) -> str:
            return shlex.join([program, *self._cluster_flags, *arguments])

        if any(name.lstrip("-") in ("output", "chdir", "array") for name in self.options.options):
            log = f"\"$({command('scontrol', 'show', 'job', job_id)} | sed -n 's/^ *StdOut=//p' | head -n 1)\""
        else:
            log = f"slurm-{job_id}.out"
        return {
            "status": command("squeue", "-j", job_id),
            "logs": f"tail -F {log}",
            "cancel": command("scancel", job_id),
        }
