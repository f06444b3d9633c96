"""Pins the public names, signatures and flags, which every later release must keep.

After adding to them, append the new lines: python -m tests.test_interface
"""

import ast
import importlib
import inspect
from pathlib import Path

import symrl
from symrl import cli
from symrl.cli.parsing import Parser
from symrl.configs import CONFIGS
from tools.generate import is_made_by_symrl, members, public_things, signature

PINNED = Path(__file__).with_name("interface.txt")


def interface():
    things = public_things()
    classes = {thing for thing in things.values() if inspect.isclass(thing)}
    seen = {}
    for path, thing in things.items():
        if (first := seen.setdefault(thing, path)) != path:
            yield f"{path} is {first}"
        elif not (inspect.isclass(thing) or inspect.isroutine(thing)):
            yield path
        elif thing not in classes:
            yield path + signature(thing)
        else:
            bases = [b for b in thing.__mro__[1:-1] if b in classes or b.__module__ == "builtins"]
            yield from (f"{path} derives from {base.__name__}" for base in bases)
            yield path + ("" if is_made_by_symrl(thing) else signature(thing))
            yield from (f"{path}.{member}" for member, _ in members(thing, classes))
    for name in CONFIGS:
        with getattr(symrl, name)("CartPole-v1" if name == "DQN" else "Pendulum-v1") as agent:
            yield f"A {name} has {' '.join(sorted(k for k in vars(agent) if k[0] != '_'))}"
    for command in cli._COMMANDS:
        parser = Parser(command, "")
        importlib.import_module(f"symrl.cli.{command}").add_arguments(parser, [])
        words = (word for a in parser._actions for word in a.option_strings or [a.metavar])
        yield f"symrl {command} {' '.join(sorted(words))}"


def parameters(text):
    """The positional parameters, and the others, each with its default."""
    arguments = ast.parse(f"def f({text.replace('<factory>', 'factory')}: pass").body[0].args
    positional = [argument.arg for argument in arguments.args]
    defaults = [None] * len(positional) + arguments.defaults
    pairs = zip(
        [*positional, *(argument.arg for argument in arguments.kwonlyargs)],
        [*defaults[len(arguments.defaults) :], *arguments.kw_defaults],
        strict=True,
    )
    rest = {stars: "" for stars, x in (("*", arguments.vararg), ("**", arguments.kwarg)) if x}
    return positional, {name: default and ast.unparse(default) for name, default in pairs} | rest


def keeps(line, pinned):
    """Whether `line` offers all that `pinned` did: the same, or with more options or names."""
    (name, _, text), (old_name, _, old_text) = line.partition("("), pinned.partition("(")
    if line == pinned or not (text and old_text):
        is_list = pinned.startswith(("A ", "symrl ")) and line.split()[:2] == pinned.split()[:2]
        return line == pinned or (is_list and {*pinned.split()} <= {*line.split()})
    if name != old_name:
        return False
    (order, found), (old_order, old) = parameters(text), parameters(old_text)
    adds_options = all(found[key] is not None for key in found.keys() - old.keys())
    keeps_defaults = all(key in found and x in (None, found[key]) for key, x in old.items())
    return order[: len(old_order)] == old_order and keeps_defaults and adds_options


def test_the_public_interface_keeps_every_pinned_line_and_is_pinned_itself():
    lines, pinned = list(interface()), PINNED.read_text("utf-8").splitlines()
    assert [old for old in pinned if not any(keeps(line, old) for line in lines)] == []
    assert [line for line in lines if line not in pinned] == []


def test_a_changed_line_is_not_kept():
    pinned = "symrl.f(a, b=1, *, c=2)"
    assert keeps("symrl.f(a, b=1, *, d=0, c=2)", pinned)
    broken = ["a, *, b=1, c=2", "a, b=2, *, c=2", "a, b=1", "a, b=1, *, c=2, d", "x, b=1, *, c=2"]
    assert not any(keeps(f"symrl.f({text})", pinned) for text in broken)
    assert keeps("symrl eval --a --b", "symrl eval --b")
    assert not keeps("symrl eval --a", "symrl eval --b")


if __name__ == "__main__":
    known = PINNED.read_text("utf-8").splitlines()
    known += [line for line in interface() if line not in known]
    PINNED.write_text("".join(f"{line}\n" for line in known), "utf-8")
