"""Scripts written for torchrl.record, with the import changed."""

import inspect

import pytest
import torch
import torchrl.record
import torchrl.record.loggers.trackio
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, Evaluator
from torchrl.envs import GymEnv, StepCounter
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss
from torchrl.trainers import LogScalar, LogValidationReward, Trainer

import recordkit
from recordkit import Logger, TensorDictRecorder, VideoRecorder, open_run
from tests.support.painted import Painted, clips, episode, wrap

UPSTREAM = {name: getattr(torchrl.record, name) for name in torchrl.record.__all__}
UPSTREAM |= {
    name: getattr(torchrl.record.loggers, name)
    for name in ("Logger", "get_logger", "generate_exp_name")
}
UPSTREAM["TrackioLogger"] = torchrl.record.loggers.trackio.TrackioLogger


def assert_accepts_the_same(ours, theirs):
    own = inspect.signature(ours).parameters
    forwards = any(each.kind is each.VAR_KEYWORD for each in own.values())
    for position, (name, each) in enumerate(inspect.signature(theirs).parameters.items()):
        if each.kind is each.POSITIONAL_OR_KEYWORD and name not in ("commit",):
            assert list(own)[position] == name, (ours, name)
        elif each.kind is each.KEYWORD_ONLY:
            assert name in own or forwards, (ours, name)
        if name in own and each.default is not each.empty:
            assert own[name].default is not each.empty, (ours, name)


@pytest.mark.parametrize("name", UPSTREAM)
def test_signatures(name):
    ours, theirs = getattr(recordkit, name), UPSTREAM[name]
    assert getattr(__import__("recordkit.loggers").loggers, name) is ours
    if not inspect.isclass(theirs):
        return assert_accepts_the_same(ours, theirs)
    for attribute in dir(theirs):
        if attribute == "__init__" or not attribute.startswith("_"):
            member = inspect.getattr_static(theirs, attribute)
            is_set_per_instance = attribute in ("exp_name", "log_dir", "key")
            assert is_set_per_instance or hasattr(ours, attribute), attribute
            if inspect.isfunction(member) and "torchrl.record" in member.__module__:
                assert_accepts_the_same(getattr(ours, attribute), member)


def test_dumping_through_apply_with_the_recorder_inserted_first(logger):
    def dump_video(module):
        if isinstance(module, VideoRecorder):
            module.dump()

    env = Painted(9).append_transform(StepCounter(3))
    env.insert_transform(0, VideoRecorder(logger, tag="eval", in_keys=["pixels"]))
    env.rollout(9), env.apply(dump_video)
    assert clips(logger) == [episode(0, 0, 3)]


def test_the_trainer_its_hooks_and_its_checkpoint(logger, tmp_path):
    actor = QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], action_space="one_hot")
    loss = DQNLoss(actor, action_space="one_hot", delay_value=False)

    def make():
        trainer = Trainer(
            collector=Collector(GymEnv("CartPole-v1"), actor, frames_per_batch=20, total_frames=40),
            total_frames=40,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimizer=torch.optim.SGD(loss.parameters(), 0.01),
            logger=logger,
            log_interval=1,
            progress_bar=False,
            save_trainer_file=tmp_path / "trainer.pt",
        )
        LogScalar(logname="r_training").register(trainer)
        return trainer

    trainer = make()
    filmed = wrap(
        GymEnv("CartPole-v1", render_mode="rgb_array"),
        VideoRecorder(logger, "eval"),
        TensorDictRecorder(logger),
    )
    options = {"record_interval": 1, "record_frames": 5, "frame_skip": 1, "suffix": "check"}
    LogValidationReward(policy_exploration=actor, environment=filmed, **options).register(trainer)
    trainer.train()
    run = open_run(logger.run_dir)
    assert run.scalars("r_training")[0].tolist() == [20, 40]
    assert [clip.info["frames"] for _, clip in run.clips("eval_check")] == [6, 6]
    resumed = make()
    resumed.load_from_file(tmp_path / "trainer.pt")
    assert resumed.collected_frames == 40


def test_the_trainer_configs_check_accepts_our_loggers(logger):
    from torchrl.trainers.algorithms.configs import trainers

    assert "isinstance(logger, Logger)" in inspect.getsource(trainers)
    assert isinstance(logger, torchrl.record.loggers.Logger) and isinstance(logger, Logger)


@pytest.mark.parametrize("in_thread", [False, True])
def test_the_evaluator(logger, in_thread):
    policy = TensorDictModule(torch.nn.Linear(3, 2), ["observation"], ["action"])
    whole = VideoRecorder(logger, "whole", dump_on_reset=False)
    evaluator = Evaluator(
        wrap(Painted(4), VideoRecorder(logger, "eval"), whole),
        policy,
        num_trajectories=1,
        max_steps=4,
        on_result=lambda result: logger.log_metrics(result, result["eval/step"]),
    )
    for step in (10, 20):
        if in_thread:
            evaluator.trigger_eval(step=step), evaluator.wait()
        else:
            evaluator.evaluate(step=step)
    evaluator.shutdown()
    run = open_run(logger.run_dir)
    assert run.scalars("eval/reward")[0].tolist() == [10, 20]
    assert [[step for _, _, step in clip] for clip in clips(logger)] == [[0, 1, 2, 3, 4]] * 2
    assert [step for step, _ in run.clips("whole")] == [10, 20]
