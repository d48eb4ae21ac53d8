"""What a backend implements, and what a training script holds."""

from __future__ import annotations

import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from distcore.cluster.environment import PRIORITY_LOCAL, ClusterEnvironment
from distcore.config.secret import masked
from distcore.config.values import as_number
from distcore.errors import ConfigError, LaunchError, PluginError
from distcore.findings import Finding, did_you_mean
from distcore.interfaces.first_party import first_party, install_command
from distcore.interfaces.lifecycle import replace_environ, require_single_process_job, wrap_outermost_call
from distcore.plan.resolved import Plan
from distcore.supervision import rank
from distcore.supervision.progress import STOP_FILE
from distcore.supervision.stop_signals import StopTrap
from distcore.supervision.stop_vote import StopVote
from distcore.training.batching.readings import Readings

if TYPE_CHECKING:
    from pathlib import Path

    from pydantic import BaseModel

    from distcore.interfaces.rehearsal import Framework, Rehearsal
    from distcore.training.checkpoint.exporting import Export
    from distcore.training.checkpoint.files import OpenSave
    from distcore.training.engine import Engine

T = TypeVar("T")
S = TypeVar("S", bound="Strategy")
_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "sum": sum,
    "mean": lambda values: math.fsum(values) / len(values),
    "min": min,
    "max": max,
}


@dataclass(frozen=True, kw_only=True)
class Process:
    """One process for ``distcore run`` to start."""

    #: A worker's global rank, or the process's index within another role.
    rank: int
    #: ``worker``, or a name of the backend's own such as ``server``. Other roles are ended once the workers finish.
    role: str = "worker"
    #: The backend's own variables; the launcher adds the RANK convention for workers.
    env: Mapping[str, str] = field(default_factory=dict)
    #: What to run instead of the user's script.
    command: Sequence[str] | None = None


class Strategy(ABC):
    """A Plan applied to one framework. ``get_strategy()`` makes one, and ``with strategy:`` joins the job.

    Creating one has no side effects. The framework is first imported by ``native`` or ``setup()``.
    """

    #: The backend's name, which is also that of its config section.
    name: ClassVar[str]
    #: The model of the config section that has this backend's name.
    Options: ClassVar[type[BaseModel] | None] = None
    #: Each preset, with the dotted keys that it implies.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    #: The framework's own names that this backend refuses, each with a hint.
    unsupported_presets: ClassVar[Mapping[str, str]] = {}
    #: The keys of ``parallel`` and ``batch``, and the top-level settings, that it applies. Any other is refused
    #: unless it has its default. ``"batch"`` stands for that whole section. The core applies ``data_parallel`` itself.
    supports: ClassVar[Collection[str]] = ()
    #: Other plugins' sections that it reads from ``plan.sections``.
    extra_sections: ClassVar[Collection[str]] = ()
    #: The framework's top-level modules, any one of which is enough.
    frameworks: ClassVar[Sequence[str]] = ()
    #: Whether the framework starts the ranks when nothing else has.
    starts_own_ranks: ClassVar[bool] = False
    #: The modules in which the framework compiles. ``distcore run`` does not take time spent in them for a hang.
    compiler_modules: ClassVar[Collection[str]] = ()
    #: ``MODULE:CLASS`` of the ``ScriptWatcher`` with which ``distcore run`` watches a script that lacks distcore.
    script_watcher: ClassVar[str | None] = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        # Scripts call setup(), teardown() and describe() directly, and a plugin overrides them without calling
        # super(), so the only way for the core to run its own part of each is to wrap the override.
        super().__init_subclass__(**keywords)
        for name, wrapper in (("setup", cls._setup), ("teardown", cls._teardown), ("describe", cls._describe)):
            setattr(cls, name, wrap_outermost_call(name, getattr(cls, name), wrapper))

    def __init__(self, plan: Plan, environment: ClusterEnvironment) -> None:
        #: The job's config, with every ``auto`` worked out.
        self.plan = plan
        #: Where this process runs, and its rank.
        self.environment = environment
        #: True while ``teardown()`` runs for an exception: it must then not wait for the other ranks.
        self.is_failing = False
        self._environ_before_setup: dict[str, str] | None = None
        self._trap = StopTrap()
        self._stop_vote = StopVote()
        self._readings = Readings()
        self._is_stopping = False
        self._exit_error: BaseException | None = None
        #: What must finish while the ranks can still reach each other, such as a save in the background.
        self._before_teardown = ExitStack()

    @abstractmethod
    def describe(self) -> Mapping[str, Any]:
        """The settings of ``native`` as JSON data, with no framework import. Secrets come out masked."""

    @abstractmethod
    def build_native(self) -> Any:
        """Import the framework and build its own object."""

    @abstractmethod
    def setup(self) -> None:
        """Join the job. ``variables()`` are exported first; a second call does nothing."""

    @abstractmethod
    def teardown(self) -> None:
        """Leave the job. ``os.environ`` is then put back as it was before ``setup()``."""

    @abstractmethod
    def all_gather(self, value: T) -> list[T]:
        """Return every worker's value, in rank order.

        Args:
            value: Anything small that can be pickled.
        """

    @classmethod
    def choose_preset(cls, plan: Plan) -> str | None:
        """The preset for a config that names none."""
        return None

    @classmethod
    def check(cls, plan: Plan) -> Iterable[Finding]:
        """What this backend cannot do with the plan, decided without importing the framework or inspecting the host."""
        return []

    @classmethod
    def engine_limits(cls, plan: Plan) -> Iterable[Finding]:
        """The errors that ``engine()`` raises for a plan that only a loop of the script's own can apply."""
        return []

    @classmethod
    def spare_ports(cls, options: Any, workers: int) -> int:
        """How many free ports ``processes`` needs on a node with that many workers."""
        return 0

    @classmethod
    def processes(cls, plan: Plan, environment: ClusterEnvironment) -> Iterable[Process]:
        """What ``distcore run`` starts on ``environment.nodes[environment.node_rank]``."""
        return [Process(rank=number) for number in environment.nodes[environment.node_rank or 0].ranks]

    @classmethod
    def framework(cls) -> Framework | None:
        """What ``distcore verify`` needs to know of the framework; None where the backend cannot be verified."""
        return None

    @classmethod
    def export_save(cls, save: OpenSave, export: Export) -> Path:
        """For ``distcore checkpoint export``: do as ``Backend.export_weights`` would have, in a process with no job."""
        raise PluginError(f"the backend {cls.name} can export only from a script; call load() and then export()")

    @classmethod
    def rehearse(cls, run_script: Callable[[], None], previous: Rehearsal | None) -> Rehearsal:
        """For ``distcore rehearse``: run the script as this rank with no device, in a process that then ends.

        ``previous`` is the rehearsal of the pipeline stage before this rank's.
        """
        raise NotImplementedError

    def variables(self) -> Mapping[str, str]:
        """What ``setup()`` exports: the config's ``env`` and the RANK convention. A backend adds its own."""
        return {**self.plan.env, **self.environment.variables()}

    def engine(
        self,
        model: Any,
        make_optimizer: Callable[[Any], Any] | None = None,
        loss_fn: Callable[..., Any] | None = None,
        **keywords: Any,
    ) -> Engine[Any, Any, Any]:
        """Distribute a model over the ranks, and return its Engine.

        Args:
            model: A model, which is changed in place, or a function that makes one.
            make_optimizer: Takes the distributed model, and returns an optimizer, or a tuple of optimizers and
                schedulers. Without it, the Engine is for inference only.
            loss_fn: Takes ``(model, *micro_batch)``, and returns a mean or ``(sum, weight)``.
            **keywords: The backend's own, such as ``units`` on PyTorch.
        """
        message = f"the backend {self.name} has no Engine"
        raise ConfigError.of("backend", message, "write the loop on strategy.native", code="no-engine")

    @functools.cached_property
    def native(self) -> Any:
        """The framework's own object, built once."""
        with self.importing_framework():
            return self.build_native()

    @contextmanager
    def importing_framework(self) -> Iterator[None]:
        """Turn a failure to find one of ``frameworks`` into an error with the command that installs it."""
        try:
            yield
        except ModuleNotFoundError as error:
            if error.name not in self.frameworks:
                raise
            fix = f"install it, for instance with: pip install {error.name}"
            if self.name in first_party():
                command = install_command(self.name, "framework")
                fix = f"install your own build, or a tested one from distcore's checkout: {command}"
            raise PluginError(f"the {self.name} backend needs {error.name}, which is not installed; {fix}") from error

    @property
    def is_set_up(self) -> bool:
        """Whether this is between ``setup()`` and ``teardown()``."""
        return self._environ_before_setup is not None

    @property
    def is_worker(self) -> bool:
        """Whether this process trains. One that only serves the job, such as a parameter server, does not."""
        return self.environment.role == "worker"

    @property
    def is_main(self) -> bool:
        """Whether this is the worker of rank 0."""
        return self.is_worker and self.environment.global_rank == 0

    @property
    def is_distributed(self) -> bool:
        """Whether the job has other processes."""
        will_start_ranks = self.starts_own_ranks and self.plan.world_size > 1
        return will_start_ranks or self.environment.world_size > 1 or not self.is_worker

    @property
    def data_rank(self) -> int | None:
        """Which share of the data this worker reads, out of ``plan.parallel.data_parallel``; None in other roles."""
        number = self.environment.global_rank
        return None if number is None else self.plan.layout.coordinates(number)["data"]

    @property
    def join_timeout(self) -> float:
        """The seconds that ``setup()`` may wait for the other ranks: ``DISTCORE_JOIN_TIMEOUT``, or 600."""
        try:
            return as_number(os.environ.get(rank.JOIN_TIMEOUT, rank.DEFAULT_JOIN_TIMEOUT))
        except ValueError as error:
            raise LaunchError(f"{rank.JOIN_TIMEOUT}: {error}; set it to a number of seconds") from None

    def require_setup(self, what: str) -> None:
        """Raise a LaunchError unless ``setup()`` has run. ``what`` names the call that needs the other ranks."""
        if not self.is_set_up:
            raise LaunchError(f"{what} needs the other ranks; use it inside `with strategy:`, or after setup()")

    def barrier(self) -> None:
        """Wait until every worker has called it."""
        self.all_gather(None)

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return one worker's value on all of them.

        Args:
            value: Anything small that can be pickled.
            source: The rank whose value is returned.
        """
        return self.all_gather(value)[source]

    def all_reduce(self, value: float, op: str = "sum") -> float:
        """Combine every worker's number.

        Args:
            value: This worker's number.
            op: ``sum``, ``mean``, ``min`` or ``max``.
        """
        if op not in _REDUCTIONS:
            message = f"all_reduce has no operation {op!r}"
            raise ConfigError.of("op", message, did_you_mean(op, _REDUCTIONS) or "pass sum, mean, min or max")
        result: float = _REDUCTIONS[op](self.all_gather(value))
        return result

    def sum_over_ranks(self, values: Sequence[float]) -> Sequence[float]:
        """Each of the numbers added up over every worker, in one exchange."""
        return [sum(column) for column in zip(*self.all_gather(list(values)), strict=True)]

    def sum_with_stop_vote(self, values: Sequence[float]) -> Sequence[float]:
        """Like ``sum_over_ranks``, for a step's own exchange. The next ``should_stop()`` then makes none."""
        *sums, votes = self.sum_over_ranks([*values, self._stop_vote.cast()])
        self._stop_vote.record(votes)
        return sums

    def heartbeat(self, step: int | None = None) -> None:
        """Tell ``distcore run`` that this rank has made progress. The Engine and ``should_stop()`` do so themselves.

        Args:
            step: The number of updates so far, including those from before a restart.
        """
        rank.report_progress(step)

    def activity(self, name: str) -> AbstractContextManager[None]:
        """Mark a ``with`` block that may take far longer than a step without being a hang.

        Args:
            name: What the block does, such as ``"uploading"``, for the launcher's messages.
        """
        return rank.activity(name, on_every_rank=False)

    def pending_collective(self) -> str | None:
        """A description of the collective that this rank has begun and not finished, where the backend can tell.

        Under ``distcore run``, a background thread calls it several times a second. It must be quick and never block.
        """
        return None

    def should_stop(self) -> bool:
        """Whether any worker has been sent TERM or USR1. It is a collective, so it turns true on every rank at once.

        A launched job traps the signals from ``setup()`` on, and a lone process from the first call. After an Engine's
        step it costs no exchange, since it answers for the moment at which that step made its own.
        """
        is_stopping = self._stop_vote.take()
        if is_stopping is None or self.plan.world_size == 1:
            directory = rank.launcher_directory()
            was_signalled = functools.partial(self._trap.poll, directory and os.path.join(directory, STOP_FILE))
            is_stopping = bool(self.all_reduce(float(was_signalled()), "max"))
            self._stop_vote.open(was_signalled)
        if is_stopping:
            self._is_stopping = True
            rank.notify("stopping")
            # The launcher's copy of the signal may come after the scheduler's, and after the save.
            if rank.launcher_directory():
                self._trap.keep_until_exit()
        rank.report_progress()
        return is_stopping

    def may_stop(self) -> bool:
        """Whether ``should_stop()`` might be true, and so has to be asked. It is the same on every rank.

        It is for a backend's own loop, which has called ``should_stop()`` once and sends its own heartbeats.
        """
        if self.plan.world_size == 1:
            return self._stop_vote.cast() > 0
        return not self._stop_vote.take_if_negative()

    def stop_polling(self) -> None:
        """Say that the loop that called ``should_stop()`` has ended, so that TERM can end this process again.

        It does nothing once ``should_stop()`` has been true, since the script then needs the time to save.
        """
        if not self._is_stopping:
            self._stop_vote.close()
            self._trap.end_polling(keep_trapping=self.is_set_up and self._traps_from_setup)

    @property
    def _traps_from_setup(self) -> bool:
        """Whether ``setup()`` traps stop signals. TERM must still end a server, or a process that runs alone."""
        return self.is_worker and (self.environment.priority > PRIORITY_LOCAL or self.is_distributed)

    def __enter__(self: S) -> S:
        self.setup()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.is_failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if self.is_failing:
            self._exit_error = error
            rank.notify("failing")  # leaving makes the other ranks fail, and one of them may exit before this one does
        self.teardown()

    def _describe(self, describe: Callable[[], Any]) -> Any:
        return masked(describe())

    def _setup(self, join: Callable[[], None]) -> None:
        if self.is_set_up:
            return
        if not (self.environment.creates_processes_externally or (self.starts_own_ranks and self.plan.world_size > 1)):
            require_single_process_job(self.plan, self.environment)
        self._environ_before_setup = dict(os.environ)
        try:
            os.environ.update(self.variables())
            self._prepare_for_stop_signals()
            rank.report_joining(self)
            with self.importing_framework():
                join()
        except BaseException:
            self._restore_process_state()
            raise
        rank.report_joined()

    def _prepare_for_stop_signals(self) -> None:
        from distcore.supervision.loader_workers import protect_loader_workers

        if self.is_worker:
            protect_loader_workers()
        if self._traps_from_setup:
            self._trap.install()

    def _teardown(self, leave: Callable[[], None]) -> None:
        try:
            try:
                with rank.activity("saving") if self.is_set_up else nullcontext():
                    self._before_teardown.close()
            finally:
                if self.is_set_up:
                    leave()
        finally:
            self._restore_process_state()

    def _restore_process_state(self) -> None:
        self._stop_vote.close()
        self._trap.remove()
        if self._environ_before_setup is not None:
            rank.report_left(self._exit_error)
            self._exit_error = None
            replace_environ(self._environ_before_setup)
            self._environ_before_setup = None
