"""Records the training and evaluation envs of Brax's PPO. docs/recipes.md shows its use."""

import jax
import jax.numpy as jnp
from brax import envs
from jax.experimental import io_callback

# What Brax's trainers call the axis of their devices.
DEVICES = "i"


def wrap_env_fn(env, train, evaluation):
    """``train`` records ``env``, and ``evaluation`` any other, which must be the ``eval_env``."""

    def wrap(given, **options):
        resetting = envs.training.wrap(given, **options)
        is_training = given is env
        # Beneath the wrapper that resets, a terminal observation has not been replaced yet.
        resetting.env = Recorded(resetting.env, train if is_training else evaluation, is_training)
        return resetting

    return wrap


class Recorded(envs.Wrapper):
    """Hands each step to a ``LoopRecorder`` whose ``autoreset`` is ``"none"``."""

    def __init__(self, env, recorder, is_training):
        super().__init__(env)
        self._recorder, self._is_training = recorder, is_training

    def reset(self, rng):
        state = self.env.reset(rng)
        state.info["counted"] = jnp.ones_like(state.done, bool)
        state.info["recorded"] = jnp.zeros_like(state.done, jnp.int32)
        return state

    def step(self, state, action):
        counted = state.info["counted"]
        before = state.obs, counted & (state.info["steps"] == 0), counted
        state = self.env.step(state, action)
        done, truncated = state.done > 0, state.info["truncation"] > 0
        step = *before, state.metrics, action, state.obs, state.reward, done & ~truncated, truncated

        # Each call takes the count that the one before returned, which keeps them in order.
        def record(count):
            return io_callback(self._record, jax.typeof(count), count, *step)

        count = state.info["recorded"]
        if self._is_training:  # The first device records the sub-envs of all.
            step = jax.lax.all_gather(step, DEVICES, tiled=True)
            count = jax.lax.cond(jax.lax.axis_index(DEVICES) == 0, record, jnp.asarray, count)
        else:  # An evaluation counts only the first episode of each sub-env.
            count, counted = record(count), counted & ~done
        state.info.update(counted=counted, recorded=count)
        return state

    def _record(self, count, *step):
        observation, was_reset, counted, metrics, *results = jax.device_get(step)
        if was_reset.any():
            self._recorder.reset(observation, was_reset)
        self._recorder.step(*results, info=metrics, mask=counted)
        return count + 1
