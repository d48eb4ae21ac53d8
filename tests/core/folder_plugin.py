"""A target whose queue is only a folder. A test ends a job by writing the job's state there."""

import json
import os
from pathlib import Path

import distcore

HERE = Path(__file__).parent


class FolderQueue(distcore.Target):
    name = "folder"
    max_snapshot_bytes = 100_000
    output_files = ("*.out",)

    def snapshot_folder(self, snapshot):
        return str(HERE / "snapshots" / snapshot.id)

    def render(self, job):
        return distcore.Rendered(text=json.dumps([job.arguments, job.config]), snapshot=job.snapshot)

    def submit(self, rendered):
        job_id = f"queue/{os.urandom(4).hex()}"
        (HERE / job_id).mkdir(parents=True)
        (HERE / job_id / "job").write_text(rendered.text)
        (HERE / job_id / "state").write_text('{"state": "running"}')
        if rendered.snapshot:
            rendered.snapshot.write(self.snapshot_folder(rendered.snapshot))
            (HERE / job_id / "archive").write_bytes(rendered.snapshot.archive())
        return job_id

    def wait(self, job_id):
        print("its output")
        return 4

    def details(self, job_id):
        return {"state": str(HERE / job_id / "state")}

    def status(self, job):
        if (HERE / "down").exists():
            raise distcore.SubmitError("the queue is down")
        path = Path(job.details["state"])
        return distcore.JobStatus(**json.loads(path.read_text()) if path.exists() else {"state": "unknown"})

    def logs(self, job, follow=False):
        return ["a", f" {follow}\n"]

    def cancel(self, job):
        os.remove(job.details["state"])


@distcore.hookimpl
def distcore_targets():
    return [FolderQueue]
