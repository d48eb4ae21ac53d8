"""A plugin of every kind, with no framework behind it. Its collectives go through files."""

import json
import os
import sys
import time
from pathlib import Path
from typing import ClassVar, Literal

import distcore


class Tuning(distcore.Options):
    mode: Literal["fast", "safe"] = "safe"


class ToyOptions(distcore.Options):
    servers: int = 0
    path: str = "/data"
    password: distcore.Secret | None = None
    tuning: Tuning = Tuning()


class ToyStrategy(distcore.Strategy):
    name = "toy"
    Options = ToyOptions
    presets: ClassVar = {"plain": {}, "sharded": {"parallel.zero_stage": 2}}
    unsupported_presets: ClassVar = {"fancy": "use sharded"}
    supports = ("batch.global_size", "batch.micro_size", "parallel.zero_stage", "parallel.model_parallel", "precision")
    frameworks = ("toy_framework",)
    round = 0

    @classmethod
    def spare_ports(cls, options, workers):
        return options.servers

    @classmethod
    def processes(cls, plan, environment):
        ports = json.dumps([node.ports for node in environment.nodes])
        servers = range(plan.options.servers if environment.node_rank == 0 else 0)
        yield from (distcore.Process(role="server", rank=index) for index in servers)
        for rank in environment.nodes[environment.node_rank].ranks:
            yield distcore.Process(rank=rank, env={"TOY_PORTS": ports})

    def describe(self):
        options = self.plan.options
        parallel = self.plan.parallel
        degrees = [parallel.zero_stage, parallel.model_parallel]
        return {
            "degrees": degrees,
            "precision": self.plan.precision,
            "micro_size": self.plan.batch.micro_size,
            "path": options.path,
            "password": options.password,
        }

    def build_native(self):
        if os.environ.get("TOY_NEEDS_FRAMEWORK"):
            import toy_framework  # noqa: F401
        return distcore.expand(self.plan.options)

    def setup(self):
        if self.is_worker:
            self.barrier()

    def teardown(self):
        time.sleep(float(os.environ.get("TOY_TEARDOWN_SECONDS", 0)))

    def all_gather(self, value):
        environment = self.environment
        if environment.world_size == 1:
            return [value]
        self.round += 1
        stem = Path(os.environ["TOY_FOLDER"], f"{environment.job_id}-{environment.restart_count}-{self.round}")
        files = [Path(f"{stem}-{rank}") for rank in range(environment.world_size)]
        partial = files[environment.global_rank].with_suffix(".partial")
        partial.write_text(json.dumps(value))
        partial.rename(files[environment.global_rank])
        deadline = time.monotonic() + self.join_timeout
        for name in map(str, files):
            # As in a real collective, the wait is one line with no Python call, so waiting ranks have equal stacks.
            while not os.access(name, os.F_OK) and time.monotonic() < deadline and not time.sleep(0.01): pass  # noqa: E701  # fmt: skip
        if not all(file.exists() for file in files):
            sys.exit("a collective timed out")
        return [json.loads(file.read_text()) for file in files]


class ToyParallel(distcore.ParallelConfig):
    backend = "toy"
    axis_order = ("data", "pipeline", "context", "model")

    def check(self, world_size):
        if self.model_parallel > 8:
            yield distcore.Finding.error("toy-limit", "parallel.model_parallel", "at most 8", "lower it")


class ToyCluster(distcore.ClusterEnvironment):
    name = "toycluster"

    @classmethod
    def detect(cls, environ):
        variables = distcore.Variables(environ)
        if not variables.complete("TOY_JOB", "TOY_NODES"):
            return None
        values = {
            "job_id": variables.text("job_id", "TOY_JOB"),
            "num_nodes": variables.integer("num_nodes", "TOY_NODES", minimum=1),
            "node_rank": variables.integer("node_rank", "TOY_NODE", "RANK"),
            "main_address": variables.text("main_address", "TOY_MAIN"),
            "main_port": variables.integer("main_port", "TOY_PORT"),
            "restart_count": variables.integer("restart_count", "TOY_RESTARTS") or 0,
            "procs_per_node": variables.integer("procs_per_node", "TOY_PROCS"),
            "sources": variables.sources,
        }
        if "TOY_TASK" not in variables:
            return cls(creates_processes_externally=False, **values)
        return cls(
            global_rank=variables.integer("global_rank", "TOY_TASK"),
            world_size=variables.integer("world_size", "TOY_TASKS", minimum=1),
            local_world_size=variables.integer("local_world_size", "TOY_TASKS_HERE"),
            **values,
        )


class ToyFormat(distcore.Format):
    name = "toyfile"

    def recognises(self, data):
        return "toy_batch" in data

    def read(self, data):
        values = {"backend": "toy", "batch.global_size": data["toy_batch"]}
        findings = []
        if "extra" in data:
            findings.append(distcore.Finding.warning("toy-ignored", "extra", "ignored", "remove it"))
        return distcore.Translation(values=values, findings=findings, origins={"batch.global_size": "toy_batch"})


class QueueOptions(distcore.Options):
    folder: str = "."


class ToyTarget(distcore.Target):
    name = "toyqueue"
    Options = QueueOptions

    def render(self, job):
        fields = {name: getattr(job, name) for name in ("name", "nodes", "procs_per_node", "arguments", "config")}
        return distcore.Rendered(text=json.dumps(fields) + "\n")

    def submit(self, rendered):
        Path(self.options.folder, "sent").write_text(rendered.text)
        return "job-1"

    def wait(self, job_id):
        return 5

    def commands(self, job_id):
        return {"status": f"toystat {job_id}"}


@distcore.hookimpl
def distcore_strategies():
    return [ToyStrategy]


@distcore.hookimpl
def distcore_parallel_configs():
    return [ToyParallel]


@distcore.hookimpl
def distcore_environments():
    return [ToyCluster]


@distcore.hookimpl
def distcore_formats():
    return [ToyFormat]


@distcore.hookimpl
def distcore_targets():
    return [ToyTarget]
