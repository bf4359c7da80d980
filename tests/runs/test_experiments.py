"""One experiment in a run."""

import multiprocessing

import gymnasium
import pytest
from torchrl.envs import GymEnv

from recordkit import CSVLogger, InputError, LoopRecorder, MultiLogger, get_logger, open_run, record
from tests.support.gym_painted import GymPainted, play


def train(target, env_id="Pendulum-v1", kwargs=None, **options):
    play(record(gymnasium.make(env_id, **kwargs or {}), target, video=False, **options), 3)


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.suffix != ".lease" and path.is_file()
    }


FIRST = {"hparams": {"optimiser": {"lr": 0.1}}, "metadata": {"task": "a"}}
OTHERS = {
    "the env was 'Pendulum-v1' and is now 'CartPole-v1'": {"env_id": "CartPole-v1"},
    "arguments was {} and is now {'g': 2.0}": {"kwargs": {"g": 2.0}},
    "optimiser.lr was 0.1 and is now 0.5": {"hparams": {"optimiser": {"lr": 0.5}}},
    "metadata.task was 'a' and is now 'b'": {"metadata": {"task": "b"}},
}


@pytest.mark.parametrize("difference", OTHERS)
@pytest.mark.parametrize("word", [{"if_exists": "resume"}, {"start_step": 2}])
def test_another_experiment_is_refused_unless_it_is_called_a_resume(tmp_path, difference, word):
    train(tmp_path, **FIRST)
    before, other = contents(tmp_path), FIRST | OTHERS[difference]
    with pytest.raises(InputError, match="if_exists='resume'") as refusal:
        train(tmp_path, **other)
    assert difference in str(refusal.value) and contents(tmp_path) == before
    train(tmp_path, **other, **word), train(tmp_path, **other)
    with pytest.raises(InputError, match="another experiment"):
        train(tmp_path, **FIRST)
    rates = [it["optimiser.lr"] for it in open_run(tmp_path).hparams_by_start.values()]
    assert rates == [0.1, *[other["hparams"]["optimiser"]["lr"]] * 2]


def test_what_is_the_same_experiment(tmp_path):
    for start, render_mode in enumerate((None, "rgb_array")):
        with CSVLogger("run", tmp_path) as logger:
            given = {
                "act": lambda: 0,
                "nan": float("nan"),
                "n": (1, 1.0)[start],
                "api_key": f"k{start}",
            }
            logger.log_hparams(given | {"lr": 0.1, f"added in {start}": 1})
            logger.log_hparams({"lr": 0.05})  # A schedule, within one start.
            train(logger, kwargs={"render_mode": render_mode})
            train(logger, "CartPole-v1")  # A curriculum.
            train(logger.run_dir, tag="eval", global_step="latest", metadata={"checkpoint": start})
    assert len(open_run(logger.run_dir).restarts) == 1


@pytest.mark.parametrize("service", ["direct", "process"])
def test_a_logger_is_told_by_its_checkpoint_or_its_recorder(tmp_path, service):
    def make():
        return CSVLogger("run", tmp_path, service_backend=service)

    with make() as logger:
        logger.log_hparams({"lr": 0.1}), train(logger)
        state = logger.state_dict()
    with make() as logger:
        with pytest.raises(InputError, match=r"lr was 0\.1 and is now 0\.5"):
            logger.log_hparams({"lr": 0.5})
        with pytest.raises(InputError, match="CartPole"):
            train(logger, "CartPole-v1")
    run = open_run(tmp_path / "run")
    assert (run.hparams, run.restarts, run.status) == ({"lr": 0.1}, [], "finished")
    with get_logger("csv", "", "", state_dict=state, service_backend=service) as logger:
        logger.log_hparams({"lr": 0.2})
    with make() as logger:
        logger.load_state_dict(state), logger.log_hparams({"lr": 0.3})
    with make() as logger:
        train(logger, start_step=1, hparams={"lr": 0.4})
    assert [it["lr"] for it in run.hparams_by_start.values()] == [0.1, 0.2, 0.3, 0.4]


def test_every_output_of_a_multilogger_hears_of_a_resume(tmp_path):
    for lr, options in ((0.1, {}), (0.5, {"if_exists": "resume"})):
        with MultiLogger([CSVLogger(name, tmp_path) for name in "ab"]) as logger:
            train(logger, hparams={"lr": lr}, **options)
    assert open_run(tmp_path / "b").hparams == {"lr": 0.5}


def test_torchrl_and_a_loop(tmp_path):
    env = record(GymEnv("Pendulum-v1"), tmp_path / "a", video=False)
    env.rollout(2), env.close()
    with pytest.raises(InputError, match="another experiment"):
        record(GymEnv("CartPole-v1"), tmp_path / "a", video=False).rollout(2)
    with LoopRecorder(tmp_path / "b", hparams={"lr": 1}, reward_keys=["ctrl"]) as recorder:
        recorder.reset(0.0), recorder.step(0, 1.0, 3.0, True, info={"ctrl": -2.0})
    run = open_run(tmp_path / "b")
    assert run.hparams == {"lr": 1} and run.scalars("train/reward/ctrl")[1].tolist() == [-2]
    assert run.recordings("train")[0]["next", "ctrl"].tolist() == [-2]
    with pytest.raises(InputError, match="lr was 1"):
        LoopRecorder(tmp_path / "b", hparams={"lr": 2}).reset(0.0)


def test_if_exists_of_record(tmp_path):
    train(tmp_path / "run"), train(tmp_path / "run", "CartPole-v1", if_exists="new")
    assert open_run(tmp_path / "run_2").recordings("train")[0].provenance["env"] == "CartPole-v1"
    with pytest.raises(FileExistsError, match="exists"):
        train(tmp_path / "run", if_exists="error")
    with pytest.raises(InputError, match="chosen its run already"):
        train(CSVLogger("x", tmp_path), if_exists="new")


def test_sub_envs_in_one_process_may_differ(tmp_path):
    def make(gravity):
        return record(gymnasium.make("Pendulum-v1", g=gravity), tmp_path, metadata={"g": gravity})

    for _ in range(2):
        play(gymnasium.vector.SyncVectorEnv([lambda: make(9), lambda: make(10)]), 2)
    assert len(open_run(tmp_path).recordings("train").where("metadata.g == 9")) == 2
    with pytest.raises(InputError, match="is now 11"):
        make(11)


def test_a_job_that_is_refused_leaves_a_live_run_alone(tmp_path):
    with CSVLogger("run", tmp_path) as first:
        first.log_hparams({"lr": 0.1, "tasks": set("dcba")})
        with pytest.raises(InputError, match="lr was"), CSVLogger("run", tmp_path) as second:
            second.log_hparams({"lr": 0.5})
    run = open_run(first.run_dir)
    assert run.status == "finished" and run.hparams["tasks"] == ["a", "b", "c", "d"]


def work(folder, task, together):
    env = record(GymPainted(), folder, video=False, metadata={"task": task})
    env.reset(), together.wait(), play(env, 3)


def test_the_workers_of_one_job_may_differ_and_resume(tmp_path):
    fork = multiprocessing.get_context("fork")
    for tasks in ("ab", "ba"):
        together = fork.Barrier(2, timeout=60)
        workers = [fork.Process(target=work, args=(tmp_path, task, together)) for task in tasks]
        [each.start() for each in workers], [each.join() for each in workers]
        assert [each.exitcode for each in workers] == [0, 0]
    with pytest.raises(InputError, match="is now 'c'"):
        record(GymPainted(), tmp_path, metadata={"task": "c"})
