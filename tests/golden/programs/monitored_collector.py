"""A monitor logs the progress of a collector and a replay buffer, from outside their loops.

python examples/monitored_collector.py [FOLDER]
"""

import sys

from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv

from recordkit import CSVLogger, Every, LoggerMonitor, open_run

collector = Collector(GymEnv("Pendulum-v1"), frames_per_batch=200, total_frames=4000)
buffer = ReplayBuffer(storage=LazyTensorStorage(10_000))
logger = CSVLogger("monitored", sys.argv[1] if sys.argv[1:] else "runs")

with logger, LoggerMonitor(logger, poll_interval=0.1) as monitor:
    monitor.watch(collector, name="collector", schedule=Every.counter("frames", 1000))
    monitor.watch(buffer, name="buffer", schedule=Every.seconds(0.5), step="write_count")
    for batch in collector:
        buffer.extend(batch)
collector.shutdown()
print("Frames:", open_run(logger.run_dir).scalars("collector/frames")[1].astype(int).tolist())
