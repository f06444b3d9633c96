import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import symrl

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=None):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, check=True, capture_output=True, text=True
    )


def test_importing_symrl_starts_nothing_heavy():
    code = "import sys, symrl; symrl.ReplayBuffer, symrl.EnvSpec; print(*sys.modules)"
    assert not {"tensorflow", "keras", "ray"} & set(python("-c", code).stdout.split())


def test_every_public_name_exists():
    assert set(symrl._MODULE_OF) <= set(symrl.__all__)
    assert all(getattr(symrl, name) for name in dir(symrl))


def test_a_wheel_runs_ddpg_quietly_from_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "symrl", source / "symrl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    code = """
import symrl
agent = symrl.DDPG("Pendulum-v1", hidden=4, warmup_steps=4).train(20, progress=False)
agent.export("model")
print(symrl.__file__, agent.updates)
"""
    result = python("-c", code, cwd=site)
    assert result.stdout.split() == [str(site / "symrl" / "__init__.py"), "16"]
    assert result.stderr == "" and (site / "symrl" / "py.typed").exists()
