from benchmarks.harness import extra_memory, in_new_process, megabytes, report, scratch, timed  # isort: skip

from benchmarks.envs import drive, with_transforms
from benchmarks.episodes import states
from recordkit import CSVLogger, TensorDictRecorder, TrainingLog, plot_dataset


def draw(folder):
    before = megabytes()
    with extra_memory() as peak:
        seconds = timed(lambda: plot_dataset(folder).savefig(f"{folder}/map.png"))
    return seconds, before + peak[0]


def main():
    with scratch() as folder, CSVLogger("run", folder) as logger:
        log, output, calls = TrainingLog(logger, 10**9), {"loss": 1.0}, 1_000_000
        cost = timed(lambda: [log(output, env_steps=step) for step in range(calls)]) / calls * 1e6
        report("A throttled TrainingLog call", f"{cost:.2f} µs", "under 5 µs", cost < 5)
        env = with_transforms(states((1000,)), TensorDictRecorder(f"{folder}/data"))
        drive(env, 1000), env.close()
        seconds, peak = in_new_process(draw, f"{folder}/data")
        figures = f"{seconds:.0f} s, {peak:.0f} MB"
        report(
            "The map of a million transitions",
            figures,
            "under 60 s and 1 GB",
            seconds < 60 and peak < 1000,
        )


if __name__ == "__main__":
    main()
