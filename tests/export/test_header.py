import re
import subprocess

import numpy as np
import pytest
from gymnasium import spaces

import symrl
from symrl import DeterministicMLPPolicy, EnvSpec
from symrl.compiler.backends.c import expressions
from symrl.utils import nests
from tests.envs import SPEC
from tests.runtimes import STRICT, run_export

TWO_POLICIES = """
#include "left.h"
#include "right.h"
#include "left.h"
#include <stdio.h>
int main(void) {
    float obs[LEFT_OBSERVATION_SIZE] = {1, 2, 3}, action[LEFT_ACTION_SIZE];
    float state[RIGHT_STATE_SIZE] = {0};
    left_act(obs, action);
    printf("%.9g ", action[1]);
    right_act(obs, state, action, state);
    right_act(obs, state, action, state);
    printf("%.9g", action[1]);
}
"""


def lively(policy):
    rng = np.random.default_rng(0)
    for name, value in policy.params.items():
        policy.params[name] = rng.normal(0, 0.3, value.shape)
    return policy


@pytest.mark.parametrize("compiler", ["cc -std=c99 -O3", "c++ -std=c++11 -O2 -xc++"])
def test_two_headers_share_a_program_and_a_state_is_updated_in_place(compiler, tmp_path):
    left = lively(DeterministicMLPPolicy(SPEC, hidden=(5,)))
    right = lively(symrl.GaussianMLPPolicy(SPEC, hidden=(), memory="lstm", memory_size=3))
    left.export(tmp_path / "left.h"), right.export(tmp_path / "right.h")
    (tmp_path / "main.c").write_text(TWO_POLICIES)
    subprocess.run([*compiler.split(), *STRICT, "main.c", "-lm"], cwd=tmp_path, check=True)
    player = symrl.PPO(SPEC, policy=right).player()
    expected = left.get_action([1, 2, 3])[1], [player([1, 2, 3]) for _ in range(2)][1][1]
    printed = subprocess.check_output(tmp_path / "a.out").split()
    assert [*map(float, printed)] == pytest.approx(expected, abs=1e-5)


def test_it_needs_only_two_headers_and_libm_and_states_its_size(tmp_path):
    text = DeterministicMLPPolicy(SPEC, hidden=(64, 32)).export(tmp_path / "p.h").read_text()
    assert "void p_act(const float *observation, float *action);" in text
    assert re.findall("#include <(.*)>", text) == ["math.h", "stdint.h"]
    source = '#include "p.h"\nvoid act(const float *x, float *y) { p_act(x, y); }'
    command = ["cc", "-O1", "-fno-stack-protector", "-fstack-usage", "-c", "-xc", "-", "-o", "p.o"]
    subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    symbols = subprocess.check_output(["nm", "-P", "p.o"], cwd=tmp_path, text=True).splitlines()
    kinds = {name: (kind, *size) for name, kind, *size in map(str.split, symbols)}
    assert {name for name, (kind, *_) in kinds.items() if kind not in "rtT"} == {"tanhf"}
    flash, stack = (int(x.replace(",", "")) for x in re.findall(r"k?h?: ([\d,]+) bytes", text))
    held = sum(int(x[2], 16) for name, x in kinds.items() if name.startswith("p_act_"))
    assert flash - 64 <= held <= flash  # a compiler may put the smallest arrays into the code
    (usage,) = tmp_path.glob("*.su")
    assert sum(int(line.split()[1]) for line in usage.read_text().splitlines()) <= stack + 128


@pytest.mark.parametrize(
    ("stem", "function"),
    [("3 é", "policy_3"), ("é", "policy"), ('x"); int y;\n#error ??', "x_int_y_error")],
)
def test_a_users_text_never_becomes_code(stem, function, tmp_path):
    keys = ["*/ boom(); /*", "a\n#error", "A #ERROR", "é\\"]
    space = spaces.Dict({key: spaces.Box(-1, 1, (1,)) for key in keys})
    policy = lively(DeterministicMLPPolicy(EnvSpec(space, SPEC.action_space), hidden=()))
    path, obs = policy.export(tmp_path / f"{stem}.h"), nests.stack([space.sample()] * 2)
    assert f"void {function}_act(" in path.read_text("ascii") and "boom()" not in path.read_text()
    action = run_export(path, "c", obs)["action"]
    np.testing.assert_allclose(action, policy.get_actions(obs), atol=1e-5)


def test_another_policy_of_the_same_name_is_not_skipped_in_silence(tmp_path):
    policy = DeterministicMLPPolicy(SPEC, hidden=())
    policy.export(tmp_path / "0/p.h"), lively(policy).export(tmp_path / "1/p.h")
    command = ["cc", "-fsyntax-only", "-include", "0/p.h", "1/p.h"]
    assert b"redefinition" in subprocess.run(command, cwd=tmp_path, capture_output=True).stderr


def test_without_a_compiler_it_says_that_it_was_not_run(tmp_path, monkeypatch):
    policy = DeterministicMLPPolicy(SPEC, hidden=())
    checked = policy.export(tmp_path / "p.h").read_bytes()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(UserWarning, match="was not run"):
        assert policy.export(tmp_path / "p.h").read_bytes() == checked


def test_wrong_code_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(expressions._FLOATS, "tanh", "sinf({0})")
    with pytest.raises(symrl.InvalidInputError, match="differs from the policy"):
        lively(DeterministicMLPPolicy(SPEC, hidden=())).export(tmp_path / "p.h")
    assert not list(tmp_path.iterdir())


def test_a_stack_that_is_too_large_is_refused(tmp_path):
    with pytest.raises(symrl.InvalidInputError, match="4 MiB of stack"):
        DeterministicMLPPolicy(SPEC, hidden=(512,)).export(tmp_path / "p.h", batch=4096)
