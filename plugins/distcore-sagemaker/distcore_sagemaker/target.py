"""``distcore submit --to sagemaker``"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import distcore
from distcore_sagemaker.client import INSTALL, LOG_GROUP, Client

if TYPE_CHECKING:
    from distcore_sagemaker.options import SageMakerOptions


class SageMakerTarget(distcore.Target):
    """Creates a training job with one host for each node. A job's id is its name."""

    name = "sagemaker"
    Options = distcore.lazy_options("distcore_sagemaker.options", "SageMakerOptions")
    options: SageMakerOptions
    max_snapshot_bytes = 256 * 2**20
    secret_hint = (
        "store it in AWS Secrets Manager, let sagemaker.role read it, and have the script call "
        "boto3.client('secretsmanager').get_secret_value(SecretId=NAME)"
    )

    def check(self, plan: distcore.Plan) -> Iterable[distcore.Finding]:
        from distcore_sagemaker.checks import check_options

        return list(check_options(self.options, plan))

    def snapshot_folder(self, snapshot: distcore.Snapshot) -> str:
        from distcore_sagemaker.request import snapshot_folder

        return snapshot_folder(snapshot)

    def render(self, job: distcore.Job) -> distcore.Rendered:
        from distcore_sagemaker.request import ORIGINS, build, warnings_for
        from distcore_sagemaker.service_model import violations

        request = build(job, self.options)
        text = json.dumps(request, indent=2) + "\n"
        warnings = list(warnings_for(job))
        if find_spec("botocore") is None:
            message = "without botocore, the request is not checked against all of SageMaker's limits"
            warnings.append(distcore.Finding.warning("unchecked-request", "sagemaker", message, INSTALL))
        elif findings := violations(json.loads(text)):
            raise distcore.ConfigError(replace(finding, key=self._key_of(finding.key, ORIGINS)) for finding in findings)
        return distcore.Rendered(text=text, warnings=tuple(warnings), snapshot=job.snapshot)

    def submit(self, rendered: distcore.Rendered) -> str:
        from distcore_sagemaker.request import snapshot_uri

        request = json.loads(rendered.text)
        client = self._client()
        snapshot = rendered.snapshot
        if snapshot is not None:
            kms_key = request["OutputDataConfig"].get("KmsKeyId")
            client.upload(snapshot.archive(), snapshot_uri(snapshot, self.options), kms_key)
        client.create(request)
        return str(request["TrainingJobName"])

    def details(self, job_id: str) -> Mapping[str, str]:
        return self._client().details

    def status(self, job: distcore.JobReference) -> distcore.JobStatus:
        return Client(job.details).status(job.id)

    def logs(self, job: distcore.JobReference, follow: bool = False) -> Iterable[str]:
        return Client(job.details).follow(job.id) if follow else Client(job.details).logs(job.id)

    def cancel(self, job: distcore.JobReference) -> None:
        Client(job.details).stop(job.id)

    def commands(self, job_id: str) -> Mapping[str, str]:
        region = f" --region {self.options.region}" if self.options.region else ""
        return {
            "status": f"aws sagemaker describe-training-job --training-job-name {job_id}{region}",
            "logs": f"aws logs tail {LOG_GROUP} --log-stream-name-prefix {job_id}/ --since 1d --follow{region}",
            "cancel": f"aws sagemaker stop-training-job --training-job-name {job_id}{region}",
        }

    def _client(self) -> Client:
        return Client({"region": self.options.region} if self.options.region else {})

    def _key_of(self, path: str, origins: Mapping[str, str]) -> str:
        """The config's key for a field of the request."""
        own = self.options.request or {}
        section, _, rest = path.partition(".")
        if section == "HyperParameters" and rest not in own.get(section, {}):
            return "sagemaker.distribution"
        keys = (key for field, key in origins.items() if f"{path}.".startswith(f"{field}.") and field not in own)
        return next(keys, f"sagemaker.request.{path}")
