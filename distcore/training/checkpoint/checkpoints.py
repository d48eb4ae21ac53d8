"""An Engine's saves, loads and exports."""

from __future__ import annotations

import contextlib
import gc
import json
import threading
import warnings
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from distcore.errors import DistcoreError, DistcoreWarning
from distcore.supervision import rank
from distcore.training.checkpoint import folder, loading, sharing
from distcore.training.checkpoint.commit import History
from distcore.training.checkpoint.exporting import Export, dtype_name
from distcore.training.checkpoint.files import OpenSave
from distcore.training.checkpoint.folder import Save
from distcore.training.checkpoint.hooks import CheckpointHooks
from distcore.training.checkpoint.saving import Saving
from distcore.training.checkpoint.storage import Location, PathOrUrl, locate
from distcore.training.together import Ranks, together

#: How long a failing rank waits for a background save, whose other ranks may be gone.
_SECONDS_WHEN_FAILING = 60
#: On the main rank, who has started afresh in each folder and not saved there yet, by the folder's ``identity``.
_reservations: weakref.WeakValueDictionary[str, Checkpoints] = weakref.WeakValueDictionary()


class Checkpoints:
    """Knows which saves are this Engine's own, and runs one save at a time in the background."""

    def __init__(self, backend: CheckpointHooks) -> None:
        """Make it as soon as the backend is built, while the optimizer's settings are still the script's."""
        self._backend = backend
        self._strategy = backend.strategy
        self._settings = json.loads(json.dumps(backend.optimizer_settings())) if backend.optimizers else {}
        self._history = History()
        self._non_finite_when_loaded: Collection[str] = ()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def save(
        self, path: PathOrUrl, steps: int, record: Mapping[str, Any], keep: int | None, wait: bool, overwrite: bool
    ) -> None:
        """``record`` is this rank's small state. An earlier save's failure is raised once this one has been made."""
        self._join()
        earlier_error = self._take_error()
        location = locate(path)
        _reservations.pop(location.identity(), None)  # from now on the folder's saves say whose it is
        saving = Saving(self._backend, location, self._summary(steps), keep)
        wait = wait or earlier_error is not None
        background = saving.begin(record, self._history, overwrite, wait, self._non_finite_when_loaded)
        if background is None:
            saving.finish(self._strategy)
        else:
            self._thread = threading.Thread(target=self._finish, args=(saving, background), name="distcore-save")
            self._thread.start()
            self._strategy._before_teardown.callback(self._wait_at_teardown)
        if earlier_error is not None:
            raise earlier_error

    def _summary(self, steps: int) -> dict[str, Any]:
        plan = self._strategy.plan
        return {
            "backend": self._strategy.name,
            "format": self._backend.checkpoint_format or self._strategy.name,
            "world_size": plan.world_size,
            "parallel": plan.parallel.to_dict(),
            "layout": dict(zip(plan.layout.axes, plan.layout.shape, strict=True)),
            "precision": plan.precision,
            "global_size": plan.batch.global_size,
            "steps": steps,
            "model": self._backend.model_name(),
            **self._class_names(),
            "settings": self._settings,
        }

    def _class_names(self) -> dict[str, str | None]:
        return {"optimizer": _classes(self._backend.optimizers), "scheduler": _classes(self._backend.schedulers)}

    def _finish(self, saving: Saving, background: Ranks) -> None:
        try:
            saving.finish(background)
        except Exception as error:
            self._error = error
            if self._strategy.is_main:  # the next save, which raises it, may be hours away
                warnings.warn(f"a save in the background has failed: {error}", DistcoreWarning, stacklevel=1)

    def wait(self) -> None:
        """Wait for a background save, and raise its error."""
        self._join()
        error = self._take_error()
        if error is not None:
            raise error

    def _join(self, seconds: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(seconds)  # its collectives have the group's time limit
            self._thread = None

    def _take_error(self) -> Exception | None:
        error = self._error
        self._error = None
        return error

    def _wait_at_teardown(self) -> None:
        if self._thread is not None:
            with rank.activity("saving"):
                if self._strategy.is_failing:  # the script's own exception is the one to report
                    self._join(_SECONDS_WHEN_FAILING)
                    self._take_error()
                self.wait()

    def find(self, path: PathOrUrl, missing_ok: bool, will_save: bool) -> Save | None:
        """The newest whole save at ``path``; None where there is none and ``missing_ok``."""
        self.wait()
        location = locate(path)

        def list_candidates() -> loading.Candidates:
            candidates = loading.list_candidates(location, missing_ok, self._backend.export_suffixes)
            # An Engine for inference may only be following another's run, as a moving average does.
            if will_save and self._backend.optimizers and not candidates.saves:
                self._reserve(location)
            return candidates

        candidates = sharing.on_main_rank(self._strategy, f"load {location}", list_candidates)
        if will_save:  # perhaps not for hours
            sharing.require_shared(self._strategy, location)
        if not candidates.saves:
            return None
        return loading.first_whole(location, candidates, self._find_damage, self._backend.warn_once)

    def _reserve(self, location: Location) -> None:
        """Refuse an empty folder that another Engine has started in, where only the first to save could go on."""
        if self._is_reserved_by_another(location):
            gc.collect()  # an Engine that the script has dropped lives on in reference cycles
        if self._is_reserved_by_another(location):
            raise DistcoreError(
                "another Engine of this job has started afresh there, and a folder holds one Engine's saves; give each "
                "its own folder, pass only='model' to take just weights, or `del` an Engine that you are done with"
            )
        _reservations[location.identity()] = self

    def _is_reserved_by_another(self, location: Location) -> bool:
        holder = _reservations.get(location.identity(), self)
        return holder is not self and holder._strategy.is_set_up

    def _find_damage(self, save: Save) -> str | None:
        damage = loading.find_damage_together(self._backend, save)
        if damage:
            self._history.damaged.add(save.folder.identity())
        return damage

    def load_model(self, save: Save, trusted: bool) -> None:
        with contextlib.closing(OpenSave(save, self._backend.unpickler, trusted=trusted, only_model=True)) as opened:
            self._backend.load_state(opened)

    def resume(self, save: Save, merge: loading.Merge | None, trusted: bool) -> dict[str, Any]:
        """Restore the backend's state from what ``find`` returned, and return this rank's record."""
        backend = self._backend
        has_optimizer = bool(backend.optimizers)
        if has_optimizer:
            loading.require_same_optimizer(save, self._class_names(), self._settings)
            loading.check_batch_size(backend, save)
        opened = OpenSave(save, backend.unpickler, trusted=trusted, only_model=not has_optimizer)
        with contextlib.closing(opened):
            record = loading.read_record(backend, save, merge, opened.unpickler)
            backend.load_state(opened)
        if backend.schedulers:
            backend.restore_scheduler(record["scheduler"])
        if "non_finite" not in save.manifest:
            by_rank = self._strategy.all_gather(list(backend.non_finite_weights()))
            self._non_finite_when_loaded = {name for names in by_rank for name in names}
        # An Engine for inference, such as a moving average, cannot carry on the run that it has taken weights from.
        if self._strategy.is_main and (has_optimizer or save.manifest.get("optimizer") is None):
            self._adopt(save)
        return record

    def _adopt(self, save: Save) -> None:
        """Take ``save`` for this Engine's own, with those before it and those that are damaged, but no later one."""
        self._history.inherit(save)
        with contextlib.suppress(DistcoreError, OSError):  # a save that was copied elsewhere has no such neighbours
            siblings = folder.scan(save.folder.parent).saves
            if any(sibling.folder.name == save.folder.name for sibling in siblings):
                earlier = [sibling for sibling in siblings if sibling.order <= save.order or sibling.damage]
                self._history.own.update(sibling.folder.identity() for sibling in earlier)
                self._history.own.update(self._history.damaged)

    def export(self, path: PathOrUrl, dtype: object) -> Path | str:
        export = Export(locate(path), dtype_name(dtype))
        action = f"export {export.destination}"
        with contextlib.ExitStack() as stack:
            with together(self._strategy, action):
                if self._strategy.is_main:
                    stack.enter_context(export._staging())
            written = self._backend.export_weights(export)
            return sharing.on_main_rank(self._strategy, action, lambda: export._finish(written).for_script())


def _classes(parts: list[Any]) -> str | None:
    return " and ".join(type(part).__name__ for part in parts) or None
