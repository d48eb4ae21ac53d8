"""Start one process: with exec, or, when modules are preloaded, by running the script in the fork."""

from __future__ import annotations

import importlib
import os
import resource
import signal
import sys
import types
from collections.abc import Sequence
from typing import NoReturn

from distcore._interrupt import restore_excepthook
from distcore.errors import LaunchError
from distcore.interfaces.lifecycle import replace_environ
from distcore.launch.model import Command, Script, Settings
from distcore.launch.process import tree
from distcore.launch.startup.sitecustomize import watch_when_imported
from distcore.supervision import rank

#: The signals that the launcher handles, and so must reset in its children.
RELAYED_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGTSTP,
    signal.SIGCONT,
)
_HANDLED_SIGNALS = (*RELAYED_SIGNALS, signal.SIGCHLD)


class BecomeRank(BaseException):
    """Unwinds the launcher's stack in a preloaded rank, so that its script ends as any Python program does."""

    def __init__(self, script: Script) -> None:
        self.script = script


def spawn(command: Command, stdout: int, stderr: int, is_preloaded: bool) -> int:
    parent = os.getpid()
    # The launcher's handlers could otherwise swallow a signal to the child.
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
    try:
        pid = os.fork()
    except OSError:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)
        raise
    if pid:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)
        return pid
    try:
        os.setsid()
        tree.die_with_parent(parent)
        if not command.takes_stdin:
            null = os.open(os.devnull, os.O_RDONLY)
            os.dup2(null, 0)
            os.close(null)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        signal.set_wakeup_fd(-1)
        ignored = {signal.SIGUSR2, *command.ignored_signals}  # USR2 asks for stacks, and must not kill a script
        for number in _HANDLED_SIGNALS:
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)
        if not (is_preloaded and command.script):
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            os.execvpe(command.argv[0], list(command.argv), command.env)
        os.environ.update(command.env)
        os.close(stdout)
        os.close(stderr)
    except BaseException as error:
        os.write(2, f"cannot start {command.argv[0]}: {error}\n".encode(errors="replace"))
        os._exit(127)
    raise BecomeRank(command.script)


def allow_open_files(count: int) -> None:
    """Raise the soft limit, which is often 1024, so that ``count`` files can be open beside the usual few."""
    count += 64
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
        except (OSError, ValueError):
            raise LaunchError(f"this job needs {count} open files, and the limit is {hard}; raise ulimit -n") from None


def preload(commands: Sequence[Command], settings: Settings) -> None:
    """Import the modules once, under the variables that every rank shares, since many are read only at import."""
    ranks = [command for command in commands if command.script]
    script = ranks[0].script if ranks else None
    if script is None:
        return
    path_at_start = os.environ.get("PYTHONPATH", "")
    replace_environ(
        {name: value for name, value in ranks[0].env.items() if all(r.env.get(name) == value for r in ranks)}
    )
    # A fork copies no other thread, so a thread pool that was started here would deadlock the ranks.
    pools = [name for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS") if name in os.environ]
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", *pools], "1"))
    if sys.path and not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.getcwd() if script.is_module else os.path.dirname(os.path.realpath(script.target))
    path = os.environ.get("PYTHONPATH", "")
    if path != path_at_start:  # Python read the variable before the job set it
        sys.path[1:1] = [os.path.abspath(folder) for folder in path.split(os.pathsep) if folder]
    sys.argv = [script.target, *script.arguments]
    import gc

    gc.disable()  # a collection would leave holes in pages that the ranks could have shared
    for module in settings.preload:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            raise LaunchError(f"--preload {module} failed: {type(error).__name__}: {error}") from None
    settings.before_fork()
    gc.freeze()
    gc.enable()
    if "OMP_NUM_THREADS" not in pools:  # the others come back with each rank's variables
        del os.environ["OMP_NUM_THREADS"]
    sys.stdout.flush()
    sys.stderr.flush()


def _reseed_numpy() -> None:
    """The standard library reseeds itself after a fork. A seed that a preloaded module chose has no ``seed_seq``."""
    random = sys.modules.get("numpy.random")
    if random:
        generator = random.get_bit_generator() if hasattr(random, "get_bit_generator") else None
        if getattr(generator, "seed_seq", True) is not None:
            random.seed()


def run_preloaded(script: Script, settings: Settings) -> NoReturn:
    """Do what ``python -u SCRIPT`` would, in a fork of the launcher."""
    import runpy
    import traceback

    restore_excepthook()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=True)  # type: ignore[union-attr]
    rank.print_stack_on_request()
    _reseed_numpy()
    try:
        settings.after_fork()
        watch_when_imported()
        # runpy's public functions discard __main__ on return, and a file that the script left open is then not flushed.
        main = types.ModuleType("__main__")
        sys.modules["__main__"] = main
        if script.is_module:
            runpy._run_module_as_main(script.target)  # type: ignore[attr-defined]  # what `python -m` itself calls
        elif os.path.isdir(script.target):
            runpy.run_path(script.target, run_name="__main__")
        else:
            main.__file__ = os.path.abspath(script.target)
            with open(main.__file__, "rb") as file:
                code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
            exec(code, vars(main))
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        for frame, _ in traceback.walk_tb(frames):
            if frames and frames.tb_next and frame.f_globals["__name__"] in (__name__, "runpy"):
                frames = frames.tb_next
        sys.last_value = error  # as Python does for an uncaught exception
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
    sys.exit(0)
