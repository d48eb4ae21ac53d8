"""Create a rendered job, and the ConfigMap that holds its snapshot."""

from __future__ import annotations

import contextlib
import json
import sys

import distcore
from distcore_kubeflow.kubectl import Kubectl, current_cluster
from distcore_kubeflow.manifest import DOCUMENT_SEPARATOR, has_only_default_patch
from distcore_kubeflow.template import Resource
from distcore_kubeflow.yaml import from_yaml

#: The jobs that this process has created or found to exist, so that a sweep does not try a taken name again.
_taken: set[tuple[str, ...]] = set()


def create(text: str) -> tuple[str, dict[str, str]]:
    """Return the new job's id, and the details that find it again."""
    job_text, _, config_map = text.partition(DOCUMENT_SEPARATOR)
    manifest = from_yaml(job_text)
    cluster = current_cluster()
    if config_map:
        job_text += "\n"  # the separator began with the job's last newline
    metadata = _create_job(manifest, job_text, cluster)
    job_id = f"{manifest['kind'].lower()}/{metadata['name']}"
    details = cluster | {name: metadata[name] for name in ("namespace", "uid") if name in metadata}
    if config_map:
        owner = {"apiVersion": manifest["apiVersion"], "kind": manifest["kind"], "name": metadata["name"]}
        try:
            _add_owner(json.loads(config_map), owner | {"uid": metadata.get("uid")}, Kubectl(details))
        except BaseException:  # the pods would wait for their volume for ever
            with contextlib.suppress(distcore.SubmitError):
                Kubectl(details).run("delete", job_id, "--wait=false")
            raise
    return job_id, details


def _create_job(manifest: Resource, text: str, cluster: dict[str, str]) -> Resource:
    metadata = manifest["metadata"]
    identity = (*cluster.values(), metadata.get("namespace", ""), manifest["kind"], metadata["name"])
    can_rename = "generateName" in metadata
    if can_rename and identity in _taken:
        del metadata["name"]
        text = json.dumps(manifest)
    while True:
        try:
            answer = Kubectl().run("create", "--validate=strict", "-f", "-", "--output=json", stdin=text)
            break
        except distcore.SubmitError as error:
            if can_rename and "name" in metadata and "AlreadyExists" in str(error):
                del metadata["name"]
            elif 'unknown field "spec.runtimePatches"' in str(error) and has_only_default_patch(manifest):
                del manifest["spec"]["runtimePatches"]
                message = "this Trainer is older than v2.2, so the pods have only the /dev/shm of their runtime"
                print(f"distcore: warning: {message}", file=sys.stderr)
            else:
                raise
            text = json.dumps(manifest)
    _taken.add(identity)
    try:
        return dict(json.loads(answer)["metadata"])
    except ValueError:  # a site's wrapper around kubectl has printed something else, but the job exists
        return {"name": identity[-1], **metadata}


def _add_owner(config_map: Resource, owner: Resource, kubectl: Kubectl) -> None:
    """Jobs with the same code share one ConfigMap, which Kubernetes deletes with the last of them.

    A server-side apply creates it or adds to its owners in one atomic step, since each job is its own field manager.
    """
    config_map["metadata"]["ownerReferences"] = [owner]
    manager = f"--field-manager=distcore-{owner['uid']}"
    try:
        kubectl.run("apply", "--server-side", "--force-conflicts", manager, "-f", "-", stdin=json.dumps(config_map))
    except distcore.SubmitError as error:
        raise distcore.SubmitError(f"the job is withdrawn, since its snapshot cannot be stored: {error}") from None
