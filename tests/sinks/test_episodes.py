"""What TensorDictRecorder stores."""

import os
import tempfile

import numpy as np
import pytest
import torch
import torchrl.record
from hypothesis import given
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, TensorDict, assert_close
from tensordict.nn import TensorDictModule
from torchrl.envs import (
    GymEnv,
    PendulumEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    VmasEnv,
    step_mdp,
)

from recordkit import InputError, RecordkitWarning, TensorDictRecorder, open_recording
from recordkit._base.dtypes import DTYPE_NAMES
from tests.support.episodes import Edit, assert_holds, assert_same, split
from tests.support.painted import Painted, read, run, total_reward, wide, wrap


def test_an_episode_equals_its_rollout(tmp_path):
    policy = TensorDictModule(
        lambda x: (torch.eye(2).long()[int(x[2] > 0)], x[:2] * 2, x.sum().requires_grad_()),
        ["observation"],
        ["action", "logits", "value"],
    )
    env = wrap(GymEnv("CartPole-v1"), StepCounter(), RewardSum(), TensorDictRecorder(tmp_path))
    rollout = env.rollout(500, policy)
    env.transform.dump(suffix="x", step=3)
    [episode] = assert_holds(tmp_path, rollout.detach())
    assert episode.tensordict().names == rollout.names
    assert (episode.length, episode.total_reward, episode.end) == (
        len(rollout),
        len(rollout),
        "terminated",
    )


@pytest.mark.parametrize(
    "options", [{}, {"compress": ["pixels"]}, {"buffer_bytes": 60_000}, {"durable": True}]
)
@pytest.mark.parametrize("kind", ["native", "serial", "square"])
def test_staggered_resets(tmp_path, kind, options):
    base = {
        "native": lambda: Painted([2, 3, 5, 7], reuses=False),
        "square": lambda: Painted([[2, 3], [5, 7]]),
        "serial": lambda: SerialEnv(3, [lambda n=n: Painted(2 + n, first=n) for n in range(3)]),
    }[kind]()
    env = wrap(base, TensorDictRecorder(tmp_path, **options))
    rollout = run(env, 13)
    env.close()
    for episode in assert_holds(tmp_path, rollout):
        assert episode.total_reward == total_reward(episode.env, episode.length)
        assert episode.end == ("terminated" if episode["next", "done"][-1] else "cut")


def test_four_thousand_envs(tmp_path):
    lengths = torch.arange(4096) % 7 + 1
    env = wrap(Painted(lengths, pixels=None), TensorDictRecorder(tmp_path))
    expected = run(env, 20)
    env.close()
    recording = open_recording(tmp_path)
    assert len(recording) == int((-(-20 // lengths)).sum())
    assert recording.summary()["length"].sum() == 20 * 4096
    for episode in recording.filter(env=4001):
        assert_same(episode.tensordict(), split(expected[4001:4002])[0, episode.number])


def test_pixels_are_stored_once_and_compress_well(tmp_path):
    sizes = []
    for name, compress in (("raw", None), ("small", ["pixels"])):
        env = wrap(Painted(50), TensorDictRecorder(tmp_path / name, compress=compress))
        env.rollout(50), env.close()
        sizes.append(sum(path.stat().st_size for path in (tmp_path / name).rglob("*.*")))
        assert read(open_recording(tmp_path / name)[0].read("pixels", 31)) == (0, 0, 31)
    assert 51 * 4608 < sizes[0] < 55 * 4608 and sizes[1] < sizes[0] / 8


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.lists(st.tuples(st.sampled_from("sssprd"), st.integers(0, 15)), min_size=1, max_size=40),
    st.integers(1, 3),
    st.sampled_from([None, 700]),
)
def test_it_matches_a_naive_list_per_env(lengths, script, skip, buffer_bytes):
    """Steps, partial steps, partial resets and dumps, in any order."""
    with tempfile.TemporaryDirectory() as folder:
        recorder = TensorDictRecorder(folder, skip=skip, buffer_bytes=buffer_bytes)
        env = wrap(Painted(lengths, pixels=None), recorder)
        state, naive = env.reset(), [[[]] for _ in lengths]

        def reset(mask):
            for index in mask.nonzero()[:, 0]:
                naive[index].append([])
            return env.reset(state.set("_reset", mask[:, None])) if mask.any() else state

        for move, bits in script:
            mask = torch.tensor([bool(bits >> index & 1) for index in range(len(lengths))])
            if move == "d":
                recorder.dump()
            elif move == "r":
                state = reset(mask)
            elif move == "s" or mask.any():
                active = mask if move == "p" else torch.ones_like(mask)
                step = env.step(env.rand_action(state.clone()).set("_step", active)).exclude(
                    "_step"
                )
                for index in active.nonzero()[:, 0]:
                    naive[index][-1].append(step[int(index)].clone())
                state = step_mdp(step).clone()
                state = reset(step["next", "done"][:, 0] & active)
        env.close()
        recording = open_recording(folder)
        for index, episodes in enumerate(naive):
            expected = [steps for steps in episodes if steps]
            of_env = recording.filter(env=index)
            assert len(of_env) == len(expected)
            for episode, steps in zip(of_env, expected, strict=True):
                kept = [t for t, step in enumerate(steps) if t % skip == 0 or step["next", "done"]]
                assert (episode.length, episode.steps.tolist()) == (len(steps), kept)
                assert episode.total_reward == total_reward(index, len(steps))
                assert episode.thinned == (len(kept) < len(steps))
                assert_same(episode.tensordict(), torch.stack([steps[t] for t in kept]))


def test_a_later_transform_does_not_change_the_record(tmp_path):
    scale = Edit(lambda data, step: step and data["reward"].mul_(100))
    env = wrap(Painted(3, reuses=True), TensorDictRecorder(tmp_path), scale, StepCounter(2))
    assert run(env, 4)["next", "reward"].max() == 100
    env.close()
    first = open_recording(tmp_path)[0]
    assert (first["next", "reward"].tolist(), first.end) == ([[0.5], [1.0]], "cut")
    assert [read(frame) for frame in first["pixels"]] == [(0, 0, 0), (0, 0, 1)]


def test_it_sees_the_action_that_the_base_env_got(tmp_path):
    class Shift(Transform):
        def _inv_call(self, data):
            return data.set("action", data["action"] - 1.5)

    env = wrap(Painted(9), Shift(), TensorDictRecorder(tmp_path))
    rollout = env.rollout(9)
    env.close()
    np.testing.assert_allclose(open_recording(tmp_path)[0]["action"], rollout["action"] - 1.5)


def test_vmas_agents(tmp_path):
    env = wrap(
        VmasEnv("navigation", num_envs=2, n_agents=3, max_steps=4), TensorDictRecorder(tmp_path)
    )
    rollout = run(env, 6)
    env.close()
    episode = assert_holds(tmp_path, rollout)[1]
    rewards = rollout["next", "agents", "reward"][1, :4].double()
    np.testing.assert_allclose(episode.returns["agents", "reward"], rewards.sum(0))
    assert episode.total_reward == pytest.approx(rewards.sum().item())
    assert episode.tensordict()["next", "agents"].batch_size == (4, 3)


def test_agents_that_differ_and_nested_done_flags(tmp_path):
    def step(t):
        agents = [
            TensorDict(seen=torch.full([n], t), reward=torch.ones(1) * n, done=[t > n])
            for n in (1, 2)
        ]
        return TensorDict(agents=LazyStackedTensorDict(*agents, stack_dim=0))

    def flags(t):
        return TensorDict(
            done=torch.tensor([[t > 1], [t > 2]]), reward=torch.ones(2, 1), batch_size=[2]
        )

    recorder = TensorDictRecorder(tmp_path)
    steps = [step(t).set("next", step(t + 1).set("team", flags(t + 1))) for t in range(3)]
    for step_data in steps:
        step_data.exclude(("agents", "done"), ("agents", "reward"), inplace=True)
        step_data["next"].exclude(("agents", "done"), ("agents", "reward"), inplace=True)
    recorder.add(LazyStackedTensorDict(*steps, stack_dim=0))
    recorder.dump()
    [episode] = open_recording(tmp_path)
    assert (episode.length, episode.end, episode.total_reward) == (3, "truncated", 6)
    assert episode.tensordict()["next", "agents"][:, 1]["seen"].tolist() == [[1, 1], [2, 2], [3, 3]]


def test_keys_that_come_and_go_and_strings(tmp_path):
    def edit(data, step):
        data.set_non_tensor("phase", f"étape {step}")
        data.update(
            {0: {"goal": torch.tensor(7)}, 3: {"success": torch.tensor(True)}}.get(step, {})
        )

    env = wrap(Painted(3), Edit(edit), TensorDictRecorder(tmp_path))
    for _ in range(2):
        state = env.reset()
        for _ in range(3):
            state = step_mdp(env.rand_step(state)).exclude("goal")
    env.close()
    for episode in open_recording(tmp_path):
        assert episode["next", "success"].tolist() == [None, None, True]
        assert episode["goal"].tolist() == [7, None, None]
        assert episode.present("goal").tolist() == [True, False, False]
        assert episode["phase"].tolist() == ["étape 0", "étape 1", "étape 2"]
        steps = episode.tensordict()
        assert [("next", "success") in step.keys(True) for step in steps] == [False, False, True]
        assert steps[2]["next", "phase"] == "étape 3" and "success" not in episode


def test_strings_per_sub_env(tmp_path):
    from tensordict import NonTensorStack

    env = wrap(
        Painted([2, 2, 2]),
        Edit(lambda data, step: data.set("task", NonTensorStack(*(f"{n}:{step}" for n in "abc")))),
        TensorDictRecorder(tmp_path, envs=[2, 0]),
    )
    env.rollout(2), env.close()
    assert [(e.env, e.tensordict()["next", "task"]) for e in open_recording(tmp_path)] == [
        (2, ["c:1", "c:2"]),
        (0, ["a:1", "a:2"]),
    ]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("compress", [None, ["x"]])
def test_every_dtype_is_bit_exact(tmp_path, compress):
    bits = torch.randint(256, (4, 32), dtype=torch.uint8)

    def values(step):
        return {
            name: (bits[step] % (2 if name == "bool" else 255)).view(getattr(torch, name))
            for name in DTYPE_NAMES
            if hasattr(torch, name)  # An old torch lacks the newest.
        }

    def edit(data, step):
        data.set("x", TensorDict(values(step) | {"empty": torch.zeros(0)}))

    env = wrap(Painted(3), Edit(edit), TensorDictRecorder(tmp_path, compress=compress))
    state = env.reset()
    for _ in range(3):
        state = step_mdp(env.rand_step(state))
    env.close()
    steps = open_recording(tmp_path)[0].tensordict()
    for name, value in values(2).items():
        for stored in (steps["x", name][2], steps["next", "x", name][1]):
            assert stored.dtype == value.dtype
            assert torch.equal(stored.view(torch.uint8), value.view(torch.uint8))
    assert steps["next", "x", "empty"].shape == (3, 0)


def test_in_keys_select_and_returns_stay_exact(tmp_path):
    env = wrap(
        Painted(3), TensorDictRecorder(tmp_path, in_keys=["observation", ("next", "pixels")])
    )
    env.rollout(9), env.close()
    [episode] = open_recording(tmp_path)
    assert set(episode.keys()) == {"observation", ("next", "observation"), ("next", "pixels")}
    assert (episode.total_reward, episode.end) == (3, "terminated")


def test_mistyped_keys(tmp_path):
    with pytest.raises(InputError, match=r"matches nothing.*observation"):
        wrap(Painted(), TensorDictRecorder(tmp_path, in_keys=["obs"])).rollout(1)
    with pytest.warns(RecordkitWarning, match="compress names 'pixel'"):
        wrap(Painted(), TensorDictRecorder(tmp_path, compress=["pixel"])).rollout(1)


@pytest.mark.parametrize("changed", [torch.zeros(3), torch.zeros(2).double()])
def test_a_change_of_shape_or_dtype(tmp_path, changed):
    edit = Edit(lambda data, step: data.set("x", changed if step == 4 else torch.ones(2)))
    env = wrap(Painted(9), edit, TensorDictRecorder(tmp_path))
    env.rollout(4, return_contiguous=False)
    env.close()
    [episode] = open_recording(tmp_path)
    assert [value.tolist() for value in episode["next", "x"]] == [[1, 1]] * 3 + [changed.tolist()]
    assert episode.read(("next", "x"), 3).dtype == changed.numpy().dtype
    assert episode["next", "observation"][:, 2].tolist() == [1, 2, 3, 4]


def test_an_env_that_is_not_batch_locked(tmp_path):
    def stop(data, step):
        data["done"] = data["terminated"] = (
            data["step_count"] >= data["params", "max_speed"][..., None]
        )

    class Stop(Transform):
        def _call(self, data):
            return stop(data, 0) or data

    env = wrap(PendulumEnv(), StepCounter(), Stop(), TensorDictRecorder(tmp_path))
    params = env.gen_params(batch_size=[3]).clone()
    params["params", "max_speed"] = torch.tensor([2, 5, 3])
    state = env.reset(params, set_state=False)
    active = torch.ones(3, dtype=torch.bool)
    while active.any():
        state = step_mdp(env.step(state.set("action", torch.zeros(3, 1)).set("_step", active)))
        active = active & ~state["done"][:, 0]
    env.close()
    assert [(episode.env, episode.length) for episode in open_recording(tmp_path)] == [
        (0, 2),
        (1, 5),
        (2, 3),
    ]


def test_native_autoreset_matches_the_rollout(tmp_path):
    env = wrap(Painted([2, 5], native=True), TensorDictRecorder(tmp_path))
    with pytest.warns(RecordkitWarning, match="marked missing"):
        rollout = run(env, 7)
        env.close()
    assert rollout["next", "observation"][0, 1].isnan().all()
    for key in ("observation", "pixels"):
        rollout["present", "next", key] = ~rollout["next", "done"][..., 0]
    assert_holds(tmp_path, rollout)


def test_provenance(logger):
    recorder = TensorDictRecorder(logger, tag="a/b", metadata={"seed": 3})
    env = wrap(GymEnv("Pendulum-v1"), StepCounter(5), recorder)
    run(env, 10), env.close()
    first, second = open_recording(logger.run_dir / "episodes/a/b")
    header = first.provenance
    assert (header["env"], header["metadata"], header["fps"]) == ("Pendulum-v1", {"seed": 3}, 20)
    assert header["specs"]["action"]["action"]["high"] == ["2.0"]
    assert header["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert (first.global_step, second.global_step, first.end) == (0, 5, "truncated")
    assert first.start_time < second.start_time and f":{os.getpid()}:" in first.worker


def test_torchrls_logger_gives_the_folder(tmp_path):
    env = wrap(Painted(2), TensorDictRecorder(torchrl.record.CSVLogger("run", str(tmp_path))))
    assert_close(
        env.rollout(2),
        (env.close(), open_recording(tmp_path / "run/episodes/episodes"))[1][0].tensordict(),
    )


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    for target, options, message in [
        (tmp_path / "file/x", {}, "not a writable folder"),
        (7, {}, "logger"),
        (tmp_path, {"metadata": {"a": object()}}, "JSON"),
        (tmp_path, {"max_bytes": -1}, "max_bytes"),
        (tmp_path, {"max_frames": 5}, "Every.steps"),
    ]:
        with pytest.raises(InputError, match=message):
            TensorDictRecorder(target, **options)


@pytest.mark.parametrize("options", [{}, {"buffer_bytes": 3_000_000}, {"max_bytes": 10**9}])
def test_large_values_under_staggered_resets(tmp_path, options):
    env = wrap(wide([2, 3, 5, 7, 1]), TensorDictRecorder(tmp_path, **options))
    rollout = run(env, 70)
    assert rollout["pixels"][:, 0].nbytes > 128 << 10
    env.transform.dump()
    assert_holds(tmp_path, rollout)


@pytest.mark.parametrize("length", [99, 30])
def test_a_tensor_that_turns_into_text_keeps_every_step(tmp_path, length):
    env = wrap(wide([length] * 4), TensorDictRecorder(tmp_path))
    state = env.reset()
    for note in [*[torch.zeros(4)] * 30, "text"]:
        state = env.rand_action(state).exclude("note")
        state["note"] = note
        _, state = env.step_and_maybe_reset(state)
    env.close()
    recording = open_recording(tmp_path)
    assert sum(len(episode.steps) for episode in recording) == 31 * 4
    notes = [note for episode in recording.where("env = 0") for note in episode["note"]]
    assert notes == [0] * 30 + ["text"]
