"""Time a command as a whole process, with its peak memory."""

import json
import os
import resource
import subprocess
import sys
import time
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def run(*arguments, **variables):
    """Run this Python with the arguments, and with extra environment variables."""
    # Through a small process, since a child's peak memory starts at its parent's.
    command = [sys.executable, __file__, sys.executable, *map(str, arguments)]
    return Run(*json.loads(subprocess.check_output(command, env=os.environ | variables)))


def fit(store, out, *more, **variables):
    flags = "--organism", "human", "--no-progress", "--overwrite", "--out", out
    return run("-m", "scribe_dist", "fit", store, *flags, *more, **variables)


def timed_inside(module, *arguments):
    """A module of this folder, which prints the seconds of its work alone."""
    done = run("-m", f"benchmarks.{module}", *arguments)
    return done._replace(seconds=float(done.output))


def median_runs(repeats, **jobs):
    """Take turns, so that a busy moment hits all jobs alike; the first turn only warms caches."""
    turns = [{name: job() for name, job in jobs.items()} for _ in range(repeats + 1)][1:]
    return {name: sorted(turn[name] for turn in turns)[repeats // 2] for name in jobs}


def print_table(title, rows):
    print(f"\n## {title}\n")
    for number, row in enumerate(rows):
        for cells in [row, ["---"] * len(row)] * (number == 0) + [row.values()]:
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    began = time.perf_counter()
    output = subprocess.check_output(sys.argv[1:], text=True)
    seconds, peak = (
        time.perf_counter() - began,
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
    )
    print(json.dumps([seconds, peak / (1e9 if sys.platform == "darwin" else 1e6), output]))
