"""`Recording`: episodes as arrays."""

import base64
import io
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from symrl.checkpoint import files
from symrl.envs import infos
from symrl.experience.replay.goals import has_goals
from symrl.experience.transitions import Transitions
from symrl.training.datasets import label
from symrl.training.evaluation import Evaluation
from symrl.utils import checks, nests
from symrl.utils.spaces import EnvSpec, ObservationFormat
from symrl.utils.spelling import counted
from symrl.utils.types import State

_MAX_INLINE_BYTES = 30 * 2**20


class Recording:
    """Episodes, each a dict of arrays with a row for each step.

    They hold `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated` and any masks;
    those of a goal environment also `info`, as a dict of such arrays.
    `recording[0]` is the first episode, and `recording["action"]` the actions of all.
    `evaluation` is what `evaluate` would have said of them. A notebook shows their `video`.
    """

    def __init__(
        self,
        episodes: Iterable[State],
        evaluation: Evaluation | None = None,
        video: files.PathLike | None = None,
    ) -> None:
        self._episodes, self.evaluation = [*episodes], evaluation
        self.video = None if video is None else files.as_path(video).absolute()

    @classmethod
    def of(
        cls,
        played: Sequence[Transitions],
        spec: EnvSpec,
        evaluation: Evaluation,
        video: files.PathLike | None = None,
    ) -> Self:
        """From symrl's own record of each episode."""
        format = ObservationFormat(spec.observation_space)

        def observations(leaves: list[np.ndarray]) -> object:
            pairs = zip(leaves, format.fields, strict=True)
            return format.join([leaf.astype(field.space.dtype) for leaf, field in pairs])

        episodes: list[State] = [
            {
                "obs": observations(steps.obs),
                "action": steps.action,
                "reward": np.array(steps.reward),
                "next_obs": observations(steps.next_obs),
                "terminated": np.array(steps.terminated),
                "truncated": np.array(steps.is_last) & ~np.array(steps.terminated),
                **steps.extras,
            }
            for steps in played
        ]
        if has_goals(spec.observation_space):  # hindsight may need them to recompute rewards
            columns, end = infos.as_columns([x for steps in played for x in steps.infos]), 0
            if columns:
                for episode in episodes:
                    start, end = end, end + len(episode["reward"])
                    episode["info"] = nests.apply(operator.itemgetter(slice(start, end)), columns)
        return cls(episodes, evaluation, video)

    @property
    def returns(self) -> np.ndarray:
        """The task's own return of each episode, `(N,)`, whatever wrappers make of `reward`."""
        sums = [episode["reward"].sum() for episode in self]
        return np.array(sums) if self.evaluation is None else self.evaluation.returns.copy()

    def save(self, path: files.PathLike) -> None:
        """Writes all steps to the .npz file `path`, which `fit`, `imitate` and NumPy read."""
        columns, content = {name: self[name] for name in self[0]}, io.BytesIO()
        np.savez(content, **{label(keys): x for keys, x in nests.leaves(columns)})
        with files.writing(path := files.as_path(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            files.replace(path, content.getvalue())

    def __len__(self) -> int:
        return len(self._episodes)

    def __iter__(self) -> Iterator[State]:
        return iter(self._episodes)

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            checks.choice("column", key, self._episodes[0])
            return nests.concatenate([episode[key] for episode in self])
        if not isinstance(key, slice):
            return self._episodes[key]
        whole = self.evaluation
        return Recording(
            self._episodes[key], whole and Evaluation(whole.returns[key], whole.lengths[key])
        )

    def __repr__(self) -> str:
        steps = sum(len(episode["reward"]) for episode in self)
        film = "" if self.video is None else f", filmed in {self.video}"
        return f"<Recording of {counted(len(self), 'episode')} and {steps:,} steps{film}>"

    def _repr_html_(self) -> str | None:
        """The file's content, since a remote or shared notebook cannot follow a path."""
        video = self.video
        if video is None or not video.is_file() or video.stat().st_size > _MAX_INLINE_BYTES:
            return None
        data = base64.b64encode(video.read_bytes()).decode()
        if video.suffix.lower() == ".gif":
            return f'<img alt="The episodes" src="data:image/gif;base64,{data}">'
        return f'<video controls loop src="data:video/mp4;base64,{data}"></video>'
