import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# name -> (arguments, what the output must hold)
EXAMPLES = {
    "demo": ("--steps 5100", r"SavedModel episode 3: return -\d+"),
    "ddpg_from_parts": ("--steps 1100", r"steps: -\d+"),
    "outside_critic": ("--steps 300", r"299: the hand misses by 0\.0"),
    "policy_gradient_cartpole": ("--steps 1100", r"over 10 episodes"),
    "atari_ram": ("--steps 1024 --n-envs 1", r"Greedy score: -?\d+"),
    "check_gradients": ("", r"(?s)fc1_weight +\S+ +WRONG.*Corrected:(?!.*WRONG)"),
    "td3_from_parts": ("--steps 1100", r"Evaluation: -\d+"),
    "own_loss": ("--steps 600", r"Evaluation: \d+"),
    "keras_images": ("--steps 1050", r"(?s)Conv2D.*After: +-\d"),
    "reward_smoothing": ("--steps 100 --seeds 1 --points 1", r"(?s)uniform, delta 9 +final.*Wrote"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    arguments, expected = EXAMPLES[name]
    importlib.import_module(name).main(arguments.split())
    assert re.search(expected, capsys.readouterr().out)


def test_every_example_is_run():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {*EXAMPLES, "savedmodel_inference"}


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if python_blocks(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for block in python_blocks(page):
        shortened = re.sub(r"\.train\(\d+_000", ".train(5_100", block)
        exec(compile(shortened, page.name, "exec"), namespace)
    assert len(namespace) > 2
