"""Records gymnax by steps and by rollouts, and compares both with what it returned."""

import sys

import gymnax
import jax
import jax.numpy as jnp

from recordkit import LoopRecorder, annotate
from tests.support.truth import Truth

COUNT = 4
env, params = gymnax.make("CartPole-v1")
params = params.replace(max_steps_in_episode=16)


def step(carry, key):
    before, state = carry
    action = jax.random.randint(key, (COUNT,), 0, 2)
    keys = jax.random.split(key, COUNT)
    after, state, reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(
        keys, state, action, params
    )
    outputs = {
        "observation": info["final_observation"],
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
    }
    policy = {"value": before[:, 0].astype(jnp.bfloat16)}
    return (after, state), (
        {"observation": before, "action": action, "policy": policy, "next": outputs},
        after,
    )


carry = jax.vmap(env.reset, (0, None))(jax.random.split(jax.random.key(0), COUNT), params)
truth = Truth()
with (
    LoopRecorder("add", COUNT, "none") as whole,
    LoopRecorder("step", COUNT, "same_step") as single,
):
    single.reset(carry[0])
    for seed in (1, 2):
        carry, (rollout, afters) = jax.lax.scan(
            step, carry, jax.random.split(jax.random.key(seed), 25)
        )
        whole.add(rollout)
        for t, after in enumerate(afters):
            now = jax.tree.map(lambda column, t=t: column[t], rollout)
            out = now["next"]
            annotate(single, policy=now["policy"])
            single.step(
                now["action"],
                after,
                out["reward"],
                out["terminated"],
                out["truncated"],
                out["observation"],
            )
            now = jax.device_get(now)
            for i in range(COUNT):
                values = {key: now[key][i] for key in ("observation", "action")}
                values |= {("next", key): value[i] for key, value in now["next"].items()}
                values["policy", "value"] = now["policy"]["value"][i]
                truth.step(i, values, values["next", "terminated"], values["next", "truncated"])
truth.assert_stored("add")
truth.assert_stored("step")
assert set(truth.ends.values()) == {"terminated", "truncated"} and "torch" not in sys.modules
print("compared")
