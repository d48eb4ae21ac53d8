"""``distcore submit --to kubeflow``"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import distcore
from distcore_kubeflow.kinds import kind_for, parse_job_id

if TYPE_CHECKING:
    from distcore_kubeflow.options import KubeflowOptions
    from distcore_kubeflow.watch import Watch


class KubeflowTarget(distcore.Target):
    """Creates one pod for each node, in which ``distcore run`` starts the ranks. A job's id is KIND/NAME."""

    name = "kubeflow"
    Options = distcore.lazy_options("distcore_kubeflow.options", "KubeflowOptions")
    options: KubeflowOptions
    #: The real limit is on the compressed size, which ``render`` checks. This limit only avoids reading gigabytes.
    max_snapshot_bytes = 32 * 2**20
    keeps_logs = False
    secret_hint = (
        "store it with `kubectl create secret generic NAME --from-env-file=FILE`, and give the container in "
        "kubeflow.pod_template `env: [{name: KEY, valueFrom: {secretKeyRef: {name: NAME, key: KEY}}}]`"
    )

    def __init__(self, options: KubeflowOptions | None = None) -> None:
        super().__init__(self.Options() if options is None else options)
        self._details: dict[str, dict[str, str]] = {}
        self._watches: dict[tuple[str, str | None], Watch] = {}

    def check(self, plan: distcore.Plan) -> Iterable[distcore.Finding]:
        from distcore_kubeflow.checks import check_options

        return list(check_options(self.options, kind_for(self.options.kind, plan.backend), plan))

    def snapshot_folder(self, snapshot: distcore.Snapshot) -> str:
        from distcore_kubeflow.manifest import snapshot_folder

        return snapshot_folder(snapshot)

    def render(self, job: distcore.Job) -> distcore.Rendered:
        from distcore_kubeflow.checks import check_gpu_request, check_job
        from distcore_kubeflow.manifest import render

        kind = kind_for(self.options.kind, job.plan.backend)
        findings = list(check_job(job, self.options, kind))
        if findings:
            raise distcore.ConfigError(findings)
        warnings = tuple(check_gpu_request(job, self.options, kind))
        return distcore.Rendered(text=render(job, self.options, kind), warnings=warnings)

    def submit(self, rendered: distcore.Rendered) -> str:
        from distcore_kubeflow.create import create

        job_id, details = create(rendered.text)
        self._details[job_id] = details
        return job_id

    def details(self, job_id: str) -> Mapping[str, str]:
        return self._details.get(job_id) or ({"namespace": self.options.namespace} if self.options.namespace else {})

    def status(self, job: distcore.JobReference) -> distcore.JobStatus:
        return self._watch(job).status()

    def logs(self, job: distcore.JobReference, follow: bool = False) -> Iterable[str]:
        return self.logs_of_node(job, 0, follow)

    def logs_of_node(self, job: distcore.JobReference, node: int, follow: bool = False) -> Iterable[str]:
        return self._watch(job).logs(node, follow)

    def cancel(self, job: distcore.JobReference) -> None:
        self._watch(job).delete()

    def commands(self, job_id: str) -> Mapping[str, str]:
        kind, name = parse_job_id(job_id)
        kubectl = f"kubectl -n {self.options.namespace}" if self.options.namespace else "kubectl"
        return {
            "status": f"{kubectl} describe {job_id}",
            "logs": f"{kubectl} logs -l {kind.job_label}={name} -c {kind.container} --prefix --tail=-1",
            "cancel": f"{kubectl} delete {job_id}",
        }

    def _watch(self, job: distcore.JobReference) -> Watch:
        from distcore_kubeflow.watch import Watch

        return self._watches.setdefault((job.id, job.details.get("uid")), Watch(job))
