"""A trial as a Ray actor sees it: `symrl resume` of a run, with its output in a file."""

import _thread
import contextlib
import gc
import importlib
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import gymnasium as gym
from ray import cloudpickle, tune

from symrl.distributed.collector import portable_registration
from symrl.errors import InvalidInputError, SymrlError
from symrl.experiments import running
from symrl.sweeps.directory import LOG
from symrl.sweeps.search import is_outdone
from symrl.training.run_directory import RunDirectory
from symrl.utils.types import State


class Trial(tune.Trainable):
    """Trains in one step. Tune would run a function in a thread, where no signal can stop it.

    The trial stops and saves, as on Ctrl-C, once the file `stop_file` is no longer empty. It ends
    early at an evaluation whose step has one of the `bars`, if its best so far lies below that.
    """

    def reset_config(self, new_config: State) -> bool:
        gc.collect()  # the last agent's networks and replay
        return True

    def step(self) -> dict[str, object]:
        try:
            with _interrupted_by(Path(self.config["stop_file"])):
                self._train(path := Path(self.config["root"], self.config["name"]))
        except KeyboardInterrupt:
            return {"done": True, "outcome": "stopped"}
        except Exception as error:
            cause = str(error) if isinstance(error, SymrlError) else traceback.format_exc().strip()
            return {"done": True, "outcome": "failed", "cause": cause}
        is_cut = is_outdone(RunDirectory(path))
        return {"done": True, "outcome": "was stopped early" if is_cut else "finished"}

    def _train(self, path: Path) -> None:
        if not self.config["gpu"]:  # Ray hides GPUs only from those that have reserved another
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        with (
            (path / LOG).open("a", 1, "utf-8", "backslashreplace") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            bars = dict(map(tuple, self.config["bars"]))

            def is_poor(agent: object, row: dict[str, float]) -> bool:
                if "eval_return" not in row or not bars:
                    return False
                record = RunDirectory(path).record
                step = row["steps"] - row["steps"] % record["options"]["eval_every"]
                return record["best_return"] < bars.get(step, -math.inf)

            try:
                _adopt(self.config)
                running.resume(path, None, self.config["allow_import"], [is_poor])
            except Exception:
                traceback.print_exc()
                raise


def surroundings(envs: Sequence[str]) -> State:
    """What gives names their meaning in this process, for the config of a trial."""
    names = [env.rpartition(":") for env in envs]
    try:
        specs = cloudpickle.dumps([portable_registration(name) for _, _, name in names])
    except Exception as error:
        raise InvalidInputError(
            f"Trials get the registration of {' and '.join(envs)}, which cannot be pickled: "
            f"{error}. Register a class or a function from a module, with plain keywords."
        ) from None
    return {
        "cwd": os.getcwd(),
        "paths": [*map(os.path.abspath, sys.path)],
        "modules": [module for module, _, _ in names if module],
        "registrations": specs,
    }


def _adopt(caller: State) -> None:
    with contextlib.suppress(OSError):  # relative paths and modules, where this node has them
        os.chdir(caller["cwd"])
    sys.path[:] = dict.fromkeys([*caller["paths"], *sys.path])
    for module in caller["modules"]:  # first, since the caller may have registered its id again
        importlib.import_module(module)
    for spec in filter(None, cloudpickle.loads(caller["registrations"])):
        gym.registry[spec.id] = spec


@contextlib.contextmanager
def _interrupted_by(file: Path) -> Iterator[None]:
    if file.read_bytes():
        raise KeyboardInterrupt
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(0.25):
            with contextlib.suppress(OSError):
                if file.read_bytes():
                    return _thread.interrupt_main()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    callback = threading.Thread(target=watch, daemon=True)
    callback.start()
    try:
        yield
    finally:
        is_over.set()
        callback.join()
