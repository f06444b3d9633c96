"""Holds the code and the guides to `interface.txt`, the list of what is public.

To make a name public, show it in a guide and add its path to the list, with "(...)" after a class
that users construct. Then `python -m tests.test_interface` fills in the signatures and flags. It
takes on new optional arguments, but no change that could break a program.
"""

import ast
import importlib
import inspect
import re

import symrl
from symrl import cli
from symrl.cli.parsing import Parser
from symrl.configs import CONFIGS, RunOptions
from tools.generate import INTERFACE, ROOT, docstring, entries, find, path_of, signature

LINES = [line for line in entries() if line.startswith("symrl")]
PATHS = [*dict.fromkeys(path_of(line) for line in LINES if line.startswith("symrl."))]


def present(line):
    """The line as the code would have it now."""
    if line.startswith("symrl "):
        command = line.split()[1]
        parser = Parser(command, "")
        importlib.import_module(f"symrl.cli.{command}").add_arguments(parser, [])
        words = (word for a in parser._actions for word in a.option_strings or [a.metavar])
        return f"symrl {command} {' '.join(sorted(words))}"
    path = path_of(line)
    thing = find(path)
    if line.startswith(f"{path} is "):
        return line if thing is find(line.split()[-1]) else f"{path} is another object"
    if line.startswith(f"{path} derives from "):
        bases = {base.__name__ for base in thing.__mro__}
        kept = [name for name in line.split(" from ")[1].split(", ") if name in bases]
        return f"{path} derives from {', '.join(kept)}"
    is_function = inspect.isroutine(thing) and callable(thing)
    has_signature = is_function or (inspect.isclass(thing) and line != path)
    return path + signature(thing) if has_signature else path


def code_words(*pages):
    """The words of the pages' code blocks and code spans."""
    text = "".join(page.read_text("utf-8") for page in pages)
    code = " ".join(re.findall(r"^```.*?^```|`[^`]+`", text, re.DOTALL | re.MULTILINE))
    return {*re.findall(r"\w+", code), *re.findall(r"--[\w-]+", code)}


def guide_words():
    pages = [page for page in ROOT.glob("docs/*.md") if page.stem not in ("options", "reference")]
    return code_words(ROOT / "README.md", *pages)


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
        is_list = pinned.startswith("symrl ") and line.split()[:2] == pinned.split()[:2]
        return line == pinned or (is_list and {*pinned.split()} <= {*line.split()})
    if name != old_name:
        return False
    (order, found), (old_order, old) = parameters(text), parameters(old_text)
    adds_options = all(found[key] is not None for key in found.keys() - old.keys())
    keeps_defaults = all(key in found and x in (None, found[key]) for key, x in old.items())
    return order[: len(old_order)] == old_order and keeps_defaults and adds_options


def test_every_listed_name_and_signature_exists_as_listed():
    assert [present(line) for line in LINES] == LINES


def test_every_listed_name_is_in_a_guide():
    words = guide_words() | {"__call__"}
    words |= {config.__name__ for config in CONFIGS.values()}  # the headings of options.md
    assert [path for path in PATHS if path.split(".")[-1] not in words] == []


def test_every_command_is_listed_and_every_flag_is_an_option_or_in_a_guide():
    commands = {line.split()[1]: line.split()[2:] for line in LINES if line.startswith("symrl ")}
    assert {*commands} == {*cli._COMMANDS}
    options = {name for config in (RunOptions, *CONFIGS.values()) for name in config.options()}
    known = guide_words() | {f"--{name.replace('_', '-')}" for name in options}
    flags = {word for words in commands.values() for word in words if word.startswith("--")}
    assert {flag.replace("--no-", "--") for flag in flags} - known == set()


def test_every_listed_function_class_and_property_has_a_docstring():
    things = {path: find(path) for path in PATHS}
    code = [path for path, x in things.items() if callable(x) or isinstance(x, property)]
    assert [path for path in code if not docstring(things[path])] == []


def test_every_name_that_a_public_module_exports_is_listed():
    modules = [symrl, *filter(inspect.ismodule, map(find, PATHS))]
    exported = [f"{m.__name__}.{name}" for m in modules for name in getattr(m, "__all__", ())]
    exported += [f"symrl.{name}" for name in symrl._SUBMODULES]
    assert [path for path in exported if path not in PATHS] == []


def test_a_changed_line_is_not_kept():
    pinned = "symrl.f(a, b=1, *, c=2)"
    assert keeps("symrl.f(a, b=1, *, d=0, c=2)", pinned)
    broken = ["a, *, b=1, c=2", "a, b=2, *, c=2", "a, b=1", "a, b=1, *, c=2, d", "x, b=1, *, c=2"]
    assert not any(keeps(f"symrl.f({text})", pinned) for text in broken)
    assert keeps("symrl eval --a --b", "symrl eval --b")
    assert not keeps("symrl eval --a", "symrl eval --b")


if __name__ == "__main__":
    lines = INTERFACE.read_text("utf-8").splitlines()
    for number, line in enumerate(lines):
        if line in LINES and (now := present(line)) != line:
            is_new = line.removesuffix("(...)") == path_of(line)
            if is_new or keeps(now, line):
                lines[number] = now
            else:
                print(f"This change could break a program:\n  {line}\n  {now}")
    INTERFACE.write_text("".join(f"{line}\n" for line in lines), "utf-8")
