"""Records the training and evaluation envs of rl-zoo. docs/recipes.md has the YAML for it."""

import inspect
from pathlib import Path

import recordkit


def record(env, **options):
    """The zoo tells a wrapper nothing, so this reads the arguments of its ``create_envs``."""
    callers = {call.function: call.frame.f_locals for call in inspect.stack(0)}
    arguments = callers.get("create_envs")
    if arguments is None or arguments["no_log"] or arguments["self"].optimize_hyperparameters:
        return env  # The zoo logs nothing of this env either, as in `enjoy` or a search.
    folder = Path(arguments["self"].save_path, "recordkit")
    if arguments["eval_env"]:
        return recordkit.record(env, folder, tag="eval", global_step="latest", **options)
    return recordkit.record(env, folder, **options)
