"""A trial as a Ray actor sees it: `symrl resume` of a run, with its output in a file."""

import _thread
import contextlib
import gc
import math
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

from ray import tune

from symrl.errors import SymrlError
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
        with contextlib.suppress(OSError):  # relative paths and modules, where this node has them
            os.chdir(self.config["cwd"])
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
                running.resume(path, None, self.config["allow_import"], [is_poor])
            except Exception:
                traceback.print_exc()
                raise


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
