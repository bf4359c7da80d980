"""What recordkit assumes of TorchRL's and tensordict's private parts."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import EnvCreator, GymEnv, ParallelEnv, SerialEnv, Transform, step_mdp

from recordkit.envs.torchrl import private
from tests.support.painted import Painted, wrap


class Spy(Transform):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def _reset_env_preprocess(self, data):
        self.calls.append("before reset")
        return data

    def _reset(self, inputs, output):
        self.calls.append("throwaway" if private.is_throwaway() else "reset")
        return output

    def _reset_on_native_autoreset(self, inputs, output):
        self.calls.append("own reset")
        return output

    def _inv_call(self, data):
        self.calls.append("before step")
        return data

    def _step(self, inputs, output):
        self.calls.append("step")
        return output


def test_entries_are_the_items():
    data = TensorDict(b=torch.ones(2), a={"inner": torch.ones(1)})
    assert list(private.entries(data)) == ["b", "a"]
    assert all(private.entries(data)[name] is value for name, value in data.items())


def test_each_call_of_the_env_lies_between_two_hooks():
    env = wrap(Painted(), spy := Spy([]))
    step_mdp(env.rand_step(env.reset()))
    assert spy.calls == ["before reset", "reset", "before step", "step"]


def test_an_error_before_the_step_leaves_the_env_where_it_was():
    env = wrap(Painted(), spy := Spy([]))
    state = env.reset()
    spy.calls = None
    for call in (env.reset, lambda: env.rand_step(state)):
        with pytest.raises(AttributeError):
            call()
    assert (env.base_env.episodes, env.base_env.steps) == (0, 0)


@pytest.mark.parametrize("native", [False, True])
def test_an_env_that_resets_itself_says_so(native):
    env = wrap(Painted([1, 2], native=native), spy := Spy([]))
    env.step_and_maybe_reset(env.rand_action(env.reset()))
    assert private.resets_itself(env) == native
    assert spy.calls[4:] == (["own reset"] if native else ["before reset", "reset"])


def test_the_env_that_is_only_probed_can_be_told():
    calls = []
    EnvCreator(lambda: wrap(Painted(), Spy(calls)))
    assert "throwaway" in calls and "reset" not in calls


def test_inner_envs_can_be_reached():
    assert private.wrapped_env(GymEnv("CartPole-v1")).spec.id == "CartPole-v1"
    assert private.wrapped_env(Painted()) is None
    serial = SerialEnv(2, Painted)
    assert private.sub_envs(serial) == []
    serial.reset()
    assert [type(sub_env) for sub_env in private.sub_envs(serial)] == [Painted] * 2


def test_workers_answer_to_nested_and_private_names():
    env = ParallelEnv(2, lambda: GymEnv("CartPole-v1"), mp_start_method="fork")
    try:
        env.reset()
        assert private.shares_buffers(env)
        assert private.call_workers(env, ("_env", "spec", "id")) == ["CartPole-v1"] * 2
    finally:
        env.close()
