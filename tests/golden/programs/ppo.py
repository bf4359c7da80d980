"""PPO learns CartPole on parallel envs that share one logger, with everything recorded.

python examples/ppo.py [--frames 60000] [--folder runs] [--no-recording]
"""

import argparse
import hashlib
import os
from functools import partial

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import (
    Compose,
    ExplorationType,
    GymEnv,
    ParallelEnv,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import recordkit
from recordkit import CSVLogger, Every, MultiLogger, TensorboardLogger

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
BATCH = 1000


def make_env(client=None):
    env = GymEnv("CartPole-v1", render_mode="rgb_array")
    if client is None:
        return env
    video = recordkit.VideoRecorder(client, "train", when=Every.episodes(100), skip=2, overlay=True)
    return TransformedEnv(env, Compose(video, recordkit.TensorDictRecorder(client, tag="train")))


def make_actor():
    network = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    return ProbabilisticActor(
        network, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    )


def train(frames, logger):
    """``logger`` is None to record nothing."""
    env = ParallelEnv(2, partial(make_env, logger and logger.client()))
    if logger:
        env = env.append_transform(recordkit.EpisodeStats(logger, "train"))
    env.set_seed(0), torch.manual_seed(0)
    actor, critic = make_actor(), ValueOperator(MLP(4, 1, num_cells=[64, 64]), ["observation"])
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_coeff=0.003)
    advantage = GAE(gamma=0.98, lmbda=0.9, value_network=critic)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    collector = Collector(
        env,
        actor,
        frames_per_batch=BATCH,
        total_frames=frames,
        auto_register_policy_transforms=False,
    )
    if logger:
        log, monitor = recordkit.TrainingLog(logger), recordkit.LoggerMonitor(logger).start()
        monitor.watch(collector, name="collector", schedule=Every.counter("frames", 2 * BATCH))
    for index, batch in enumerate(collector, 1):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - (index - 1) * BATCH / frames)
        with torch.no_grad():
            data = advantage(batch).reshape(-1)
        updates = []
        for rows in [rows for _ in range(8) for rows in torch.randperm(BATCH).split(125)]:
            losses = loss(data[rows])
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
            optimizer.step()
            updates.append(losses)
        if logger:
            log(updates, env_steps=index * BATCH)
    if logger:
        monitor.stop()
    collector.shutdown()
    return actor


def evaluate(actor, logger, step):
    env = make_env().append_transform(
        recordkit.VideoRecorder(logger, "eval/film", when=Every.episodes(9), skip=2)
    )
    env.append_transform(recordkit.TensorDictRecorder(logger, tag="eval")).set_seed(1)
    with torch.no_grad(), set_exploration_type(ExplorationType.MODE):
        for _ in range(5):
            env.rollout(500, actor)
    env.close()
    episodes = recordkit.open_run(logger.run_dir).recordings("eval")[-5:]
    return recordkit.log_evaluation(logger, episodes, step)["return_mean"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=60_000)
    parser.add_argument("--folder", default="runs")
    parser.add_argument("--no-recording", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.no_recording:
        actor = train(args.frames, None)
    else:
        outputs = [
            partial(CSVLogger, "ppo", args.folder),
            partial(TensorboardLogger, "tb", f"{args.folder}/ppo"),
        ]
        with MultiLogger(outputs, service_backend="process") as logger:
            logger.log_hparams(args)
            actor = train(args.frames, logger)
            print("Mean return:", evaluate(actor, logger, args.frames))
    weights = torch.nn.utils.parameters_to_vector(actor.parameters()).detach().numpy()
    print("Weights:", hashlib.sha256(weights).hexdigest())
