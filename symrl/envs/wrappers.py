"""Wrappers as an option: functions, or text that names one and is never evaluated."""

import ast
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence

import gymnasium as gym

from symrl.envs.scores import mark_as_task
from symrl.errors import InvalidInputError, SymrlError
from symrl.utils import checks

Wrapper = str | Callable[..., gym.Env]
"""A function from an Env to an Env, or text such as "gymnasium.wrappers.TimeLimit(100)"."""
_OWN = re.compile(r"(?:gym(?:nasium)?\.wrappers[.:])?([A-Za-z]\w*)")


def checked(wrappers: Iterable[Wrapper] | Wrapper | None) -> list[Wrapper]:
    """As a list, in which Gymnasium's own classes have become text, so that a file holds them."""
    is_one = isinstance(wrappers, str) or not isinstance(wrappers, Iterable | None)
    found: list[Wrapper] = []
    for wrapper in [wrappers] if is_one else wrappers or ():  # type: ignore[union-attr]
        if isinstance(wrapper, str):
            _parse(wrapper := wrapper.strip())
        elif not callable(wrapper):
            raise InvalidInputError(f"A wrapper is a function or its name, got {wrapper!r:.80}.")
        elif getattr(gym.wrappers, name := getattr(wrapper, "__name__", ""), None) is wrapper:
            wrapper = f"gymnasium.wrappers.{name}"
        found.append(wrapper)
    return found


def imports(wrapper: object) -> bool:
    """Whether this text names code outside Gymnasium's wrappers, which using it would run."""
    return isinstance(wrapper, str) and not _OWN.fullmatch(_parse(wrapper)[0])


def wrap(env: gym.Env, wrappers: Sequence[Wrapper]) -> gym.Env:
    """Applies them in order, the first innermost. If one fails, `env` is closed."""
    if wrappers:
        mark_as_task(env)
    for wrapper in wrappers:
        try:
            wrapped = _resolve(wrapper)(env) if isinstance(wrapper, str) else wrapper(env)
            if not hasattr(wrapped, "step"):
                raise TypeError(f"it returned {wrapped!r:.80}, not an environment")
        except Exception as error:  # a wrapper raises what it likes on a space that it cannot take
            env.close()
            reason = error if isinstance(error, SymrlError) else repr(error)
            raise InvalidInputError(f"Cannot apply the wrapper {wrapper}: {reason}") from error
        env = wrapped
    return env


def _resolve(text: str) -> Callable[[gym.Env], gym.Env]:
    name, arguments, keywords = _parse(text)
    if own := _OWN.fullmatch(name):
        names = [known for known in gym.wrappers.__all__ if known[0].isupper()]
        kind = getattr(gym.wrappers, checks.choice("Gymnasium wrapper", own[1], names))
    else:
        kind = pkgutil.resolve_name(name)
    return lambda env: kind(env, *arguments, **keywords)


def _parse(text: str) -> tuple[str, list[object], dict[str, object]]:
    name, bracket, rest = text.partition("(")
    try:
        call = ast.parse(f"f({rest}" if bracket else "f()", mode="eval").body
        is_call = isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
        if isinstance(call, ast.Call) and is_call and re.fullmatch(r"\w+([.:]\w+)*", name.strip()):
            keywords = {str(x.arg): ast.literal_eval(x.value) for x in call.keywords}
            return name.strip(), [*map(ast.literal_eval, call.args)], keywords
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise InvalidInputError(
        "A wrapper's text is a dotted name with literal arguments, without the environment, such "
        f"as gymnasium.wrappers.FrameStackObservation(4); got {text!r:.200}."
    )
