import subprocess
import sys

ALL = [
    "one_line",
    "stacks",
    "mjlab",
    "video",
    "episodes",
    "finding",
    "replay",
    "analysis",
    "datasets",
    "long_runs",
    "gil",
    "selection",
    "loggers",
    "service",
    "viewer",
    "diagnostics",
    "gpu",
]

for name in sys.argv[1:] or ALL:
    print(f"\n## {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
