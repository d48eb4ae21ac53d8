"""``distcore submit --to kubeflow``"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import distcore
from distcore_kubeflow.kinds import KINDS, Kind, kind_for
from distcore_kubeflow.options import KubeflowOptions


class KubeflowTarget(distcore.Target):
    """Creates one pod for each node, in which ``distcore run`` starts the ranks. A job's id is KIND/NAME."""

    name = "kubeflow"
    Options = KubeflowOptions
    options: KubeflowOptions

    def check(self, plan: distcore.Plan) -> Iterable[distcore.Finding]:
        from distcore_kubeflow.checks import check_options

        return list(check_options(self.options, kind_for(self.options.kind, plan.backend), plan))

    def render(self, job: distcore.Job) -> distcore.Rendered:
        from distcore_kubeflow.checks import check_job
        from distcore_kubeflow.manifest import build, to_yaml

        kind = kind_for(self.options.kind, job.plan.backend)
        if findings := list(check_job(job, self.options, kind)):
            raise distcore.ConfigError(findings)
        return distcore.Rendered(text=to_yaml(build(job, self.options, kind)))

    def submit(self, rendered: distcore.Rendered) -> str:
        from distcore_kubeflow.kubectl import kubectl
        from distcore_kubeflow.manifest import from_yaml

        manifest = from_yaml(rendered.text)
        kubectl("create", "--validate=strict", "-f", "-", stdin=rendered.text)
        return f"{manifest['kind'].lower()}/{manifest['metadata']['name']}"

    def wait(self, job_id: str) -> int:
        from distcore_kubeflow.kubectl import Watch

        return Watch(*_parse(job_id), self._scope()).until_done()

    def commands(self, job_id: str) -> Mapping[str, str]:
        (kind, name), kubectl = _parse(job_id), " ".join(["kubectl", *self._scope()])
        return {
            "status": f"{kubectl} describe {job_id}",
            "logs": f"{kubectl} logs -l {kind.job_label}={name} -c {kind.container} --prefix --tail=-1",
            "cancel": f"{kubectl} delete {job_id}",
        }

    def _scope(self) -> list[str]:
        return ["-n", self.options.namespace] if self.options.namespace else []


def _parse(job_id: str) -> tuple[Kind, str]:
    resource, _, name = job_id.partition("/")
    for kind in KINDS.values():
        if resource == kind.name.lower() and name:
            return kind, name
    raise distcore.SubmitError(f"{job_id!r} is not a job's id, such as pytorchjob/NAME")
