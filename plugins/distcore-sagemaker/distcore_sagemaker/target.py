"""``distcore submit --to sagemaker``"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import distcore
from distcore_sagemaker.client import INSTALL, LOG_GROUP, Client
from distcore_sagemaker.options import SageMakerOptions


class SageMakerTarget(distcore.Target):
    """Creates a training job with one host for each node. A job's id is its name."""

    name = "sagemaker"
    Options = SageMakerOptions
    options: SageMakerOptions

    def check(self, plan: distcore.Plan) -> Iterable[distcore.Finding]:
        from distcore_sagemaker.checks import check_options

        return list(check_options(self.options, plan))

    def render(self, job: distcore.Job) -> distcore.Rendered:
        from distcore_sagemaker.request import ORIGINS, build
        from distcore_sagemaker.service_model import violations

        request = build(job, self.options)
        text = json.dumps(request, indent=2) + "\n"
        if find_spec("botocore") is None:
            message = "without botocore, the request is not held to all of SageMaker's limits"
            warning = distcore.Finding.warning("unchecked-request", "sagemaker", message, INSTALL)
            return distcore.Rendered(text=text, warnings=(warning,))
        if findings := violations(json.loads(text)):
            raise distcore.ConfigError(replace(each, key=self._key_of(each.key, ORIGINS)) for each in findings)
        return distcore.Rendered(text=text)

    def submit(self, rendered: distcore.Rendered) -> str:
        request = json.loads(rendered.text)
        Client(self.options.region).create(request)
        return str(request["TrainingJobName"])

    def wait(self, job_id: str) -> int:
        return Client(self.options.region).wait(job_id)

    def commands(self, job_id: str) -> Mapping[str, str]:
        region = f" --region {self.options.region}" if self.options.region else ""
        return {
            "status": f"aws sagemaker describe-training-job --training-job-name {job_id}{region}",
            "logs": f"aws logs tail {LOG_GROUP} --log-stream-name-prefix {job_id}/ --since 1d --follow{region}",
            "cancel": f"aws sagemaker stop-training-job --training-job-name {job_id}{region}",
        }

    def _key_of(self, path: str, origins: Mapping[str, str]) -> str:
        """The config's key for a field of the request."""
        own: Any = self.options.request or {}
        section, _, rest = path.partition(".")
        if section == "HyperParameters" and rest not in own.get(section, {}):
            return "sagemaker.distribution"
        keys = (key for field, key in origins.items() if f"{path}.".startswith(f"{field}.") and field not in own)
        return next(keys, f"sagemaker.request.{path}")
