"""Time a command as a whole process, with its peak memory."""

import os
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
    command = [sys.executable, *map(str, arguments)]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables)
    output = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Run(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), output)


def median_runs(repeats, **jobs):
    """Take turns, so that a busy moment hits all jobs alike; the first turn only warms caches."""
    turns = [{name: job() for name, job in jobs.items()} for _ in range(repeats + 1)][1:]
    return {name: sorted(turn[name] for turn in turns)[repeats // 2] for name in jobs}


def print_table(title, rows):
    print(f"\n## {title}\n")
    for number, row in enumerate(rows):
        for cells in [row, ["---"] * len(row)] * (number == 0) + [row.values()]:
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
