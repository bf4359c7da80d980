"""Isaac Lab's real wrappers over our imitation of its env, and that imitation against the wheel."""

import ast
import inspect
import sys
from importlib.metadata import distribution
from types import SimpleNamespace

import pytest
import torch

from recordkit import InputError, RecordkitWarning, record
from tests.support import simulators
from tests.support.simulators import IsaacLab2, IsaacLab3, make
from tests.support.truth import assert_painted, recording, rows

LENGTHS = [3, 4, 5]


@pytest.fixture(autouse=True)
def imitated_envs(monkeypatch):
    """The wrappers check the env's class. The real classes would start the simulator."""
    classes = {"ManagerBasedRLEnv": IsaacLab3, "ManagerBasedEnv": IsaacLab3}
    classes |= {"DirectRLEnv": IsaacLab2, "DirectMARLEnv": IsaacLab2, "VecEnvObs": dict}
    monkeypatch.setitem(sys.modules, "isaaclab.envs", SimpleNamespace(**classes))
    monkeypatch.setitem(sys.modules, "isaaclab_experimental.envs", None)


def rsl_rl(env):
    from isaaclab_rl.rsl_rl.vecenv_wrapper import RslRlVecEnvWrapper

    return RslRlVecEnvWrapper(env)


def rl_games(env):
    from isaaclab_rl.rl_games.rl_games import RlGamesVecEnvWrapper

    return RlGamesVecEnvWrapper(env, "cpu", 100.0, 100.0)


def sb3(env):
    from isaaclab_rl.sb3 import Sb3VecEnvWrapper

    return Sb3VecEnvWrapper(env)


def torchrl(env):
    from isaaclab_rl.torchrl.vecenv_wrapper import IsaacLabTorchRLWrapper

    return IsaacLabTorchRLWrapper(env)


def lab(has_finals):
    return make(IsaacLab3, LENGTHS, compute_final_obs=has_finals, is_finite_horizon=False)


def play(env, wrap):
    if wrap is torchrl:
        env.rollout(11, break_when_any_done=False)
    else:
        wrap is rsl_rl or env.reset()
        for _ in range(11):
            env.step(torch.zeros(3, 2).numpy() if wrap is sb3 else torch.zeros(3, 2))
    env.close()


@pytest.mark.parametrize("wrap", [rsl_rl, rl_games, sb3, torchrl])
def test_beneath_each_wrapper(tmp_path, wrap):
    play(wrap(record(lab(True), tmp_path, video=False)), wrap)
    episodes = assert_painted(tmp_path, "policy", at_least=7)
    assert {it.env for it in episodes.where("last(next/fell_over)")} == {0, 2}


@pytest.mark.parametrize("wrap", [rsl_rl, rl_games])
def test_over_a_wrapper_that_is_no_env_there_is_advice(tmp_path, wrap):
    with pytest.raises(InputError, match="env that it wraps"):
        record(wrap(lab(True)), tmp_path)


@pytest.mark.parametrize(("wrap", "key"), [(sb3, "observation"), (torchrl, "policy")])
def test_over_a_wrapper_the_terminal_observation_is_true_or_missing(tmp_path, wrap, key):
    play(record(wrap(lab(True)), tmp_path / "given", video=False), wrap)
    assert_painted(tmp_path / "given", key, at_least=7)
    with pytest.warns(RecordkitWarning, match="marked missing"):
        play(record(wrap(lab(False)), tmp_path / "hidden", video=False), wrap)
    assert_painted(tmp_path / "hidden", key, lacks_terminal=True, at_least=7)
    assert rows(recording(tmp_path / "hidden").filter(env=0)[0], ("next", key))[-1] is None


def real_class(*places):
    """The methods and attributes of a class in the wheel, then of its bases, from their source."""
    methods, attributes = {}, set()
    for path, name in reversed(places):
        source = distribution("isaaclab").locate_file(f"isaaclab/{path}.py").read_text()
        tree = next(it for it in ast.parse(source).body if getattr(it, "name", None) == name)
        methods |= {it.name: it.args for it in tree.body if isinstance(it, ast.FunctionDef)}
        assigned = (it for it in ast.walk(tree) if isinstance(getattr(it, "ctx", None), ast.Store))
        attributes |= {getattr(it, "attr", None) or getattr(it, "id", None) for it in assigned}
    return methods, attributes | set(methods)


MANAGED = (
    ("envs/manager_based_rl_env", "ManagerBasedRLEnv"),
    ("envs/manager_based_env", "ManagerBasedEnv"),
)
DIRECT = (("envs/direct_rl_env", "DirectRLEnv"),)
# What only the tests use of the imitations.
OURS = {"observe", "restart", "restart_some", "has_camera", "renders", "lengths", "ids", "episodes"}


@pytest.mark.parametrize(("kind", "places"), [(IsaacLab3, MANAGED), (IsaacLab2, DIRECT)])
def test_the_imitation_has_the_real_envs_calls(kind, places):
    methods, names = real_class(*places)
    calls = [
        name for name in methods if name.startswith(("step", "reset", "get_obs", "render", "close"))
    ]
    for name in set(calls) - {"step_dt"}:
        parameters = inspect.signature(getattr(kind, name)).parameters.values()
        ours = [(it.name, it.kind is it.KEYWORD_ONLY) for it in parameters]
        real = methods[name]
        assert ours == [(it.arg, it in real.kwonlyargs) for it in real.args + real.kwonlyargs], name
    own = {*vars(kind([1])), *vars(simulators.Scene), *vars(kind)}
    assert {name for name in own if not name.startswith("__")} - names <= OURS


@pytest.mark.parametrize("kind", ["reward", "termination", "observation", "action"])
def test_the_imitated_managers_have_only_what_the_real_ones_have(kind):
    env = IsaacLab3([1])
    env.step(None)
    manager = getattr(env, f"{kind}_manager")
    _, names = real_class((f"managers/{kind}_manager", type(manager).__name__))
    assert {name for name in dir(manager) if not name.startswith("__")} <= names


def test_a_joint_action_names_its_joints_as_the_imitation_does():
    assert "_joint_names" in real_class(("envs/mdp/actions/joint_actions", "JointAction"))[1]
