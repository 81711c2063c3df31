"""Fit any model: local steps on the workers, summed by the scheduler, then a global step."""

import pickle
import time
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from scribe_dist.anchors.statistics import Statistics
from scribe_dist.atlas.block import Block
from scribe_dist.atlas.choice import Choice
from scribe_dist.engine.board import from_wire, to_wire
from scribe_dist.engine.devices import DeviceCells
from scribe_dist.engine.jax_scope import jax_scope
from scribe_dist.engine.job import Job
from scribe_dist.engine.scan import Population
from scribe_dist.engine.workspace import Workspace
from scribe_dist.models.contract import Arrays, Conclusion, Model, Report
from scribe_dist.progress import Progress

MAX_SAMPLED_ROUNDS, MAX_PASSES = 15, 50
FAST_CONTRACTION = 0.1
FAST_SAMPLE_MOVEMENT, FAST_ATLAS_MOVEMENT = 10, 2
"""What may be left after fast rounds. A sample's own error is 20: one posterior sd."""
GRID = 2.0**-26
"""Multiples of it add exactly, so the order in which summaries arrive leaves no trace. A difference
in the last bit would grow to 1e-4 in the φ of nearly Poisson genes."""


class Round(NamedTuple):
    elbo: float
    movement: float
    n_cells: int
    n_workers: int
    seconds: float


class Outcome(NamedTuple):
    genes: Arrays
    cells: Arrays
    attrs: dict[str, float]
    history: list[Round]
    passes: int
    converged: bool


def run_rounds(
    job: Job, model: Model, atlas: Population, sample: Population | None, progress: Progress
) -> Outcome:
    """Settle the genes on the sample, if there is one, and then on every cell."""
    stages = [(atlas, "pass", MAX_PASSES, FAST_ATLAS_MOVEMENT if sample else 1)]
    if sample:
        stages.insert(0, (sample, "sampled round", MAX_SAMPLED_ROUNDS, FAST_SAMPLE_MOVEMENT))
    history: list[Round] = []
    version = -1
    for population, name, limit, allowed in stages:
        version += 1
        job.run(_start, model, version, large=population.statistics)
        n_cells = population.statistics.n_cells
        for count in range(1, limit + 1):
            began = time.monotonic()
            progress.begin(f"{name} {count}", n_cells)
            per_cell, n_workers = _local_steps(job, model, version, population, progress)
            report = job.run(_global_step, model, version)
            version += 1
            if not np.isfinite(report).all():
                raise FloatingPointError(f"The fit broke down in {name} {count}: {report}.")
            elbo = report.elbo * atlas.statistics.n_cells / n_cells
            history.append(
                Round(elbo, report.movement, n_cells, n_workers, time.monotonic() - began)
            )
            if _has_settled(history, allowed):
                break
    genes, attrs, shared = job.run(_conclude, model, version)
    cells = model.cell_variables(shared, per_cell)
    return Outcome(genes, cells, attrs, history, count, converged=_has_settled(history, allowed))


def _has_settled(history: list[Round], allowed_if_fast: float) -> bool:
    """Where every round has cut the movement tenfold, all later ones add up to a ninth of it."""
    steps = [(one, next_) for one, next_ in pairwise(history) if one.n_cells == next_.n_cells]
    count_now = sum(each.n_cells == history[-1].n_cells for each in history)
    is_fast = count_now > 1 and all(
        next_.movement <= FAST_CONTRACTION * one.movement for one, next_ in steps
    )
    return history[-1].movement <= (allowed_if_fast if is_fast else 1)


def _local_steps(
    job: Job, model: Model, version: int, population: Population, progress: Progress
) -> tuple[Arrays, int]:
    shards = [shard for shard in population.shards if population.choice.kept_n[shard.rows].any()]
    choices = [population.choice.within(shard.rows) for shard in shards]
    ends = np.cumsum([choice.kept_n.sum() for choice in choices])
    panels = np.split(population.statistics.coverage.panel_n, ends[:-1])
    args = [(model, version, part, choice, panels[part]) for part, choice in enumerate(choices)]
    results = {}
    for part, results[part] in job.each(shards, _local_step, args):
        progress.advance(int(choices[part].kept_n.sum()))
    per_cell = {
        name: np.concatenate([results[part][name] for part in sorted(results)])
        for name in results[0]
    }
    return per_cell, len({shard.worker for shard in shards})


def _start(space: Workspace, model: Model, version: int, statistics: Statistics) -> None:
    with jax_scope():
        previous = _state(space, version - 1) if version else None
        _publish(space, model, version, model.start(statistics, previous))


def _local_step(
    space: Workspace,
    blocks: list[Block],
    model: Model,
    version: int,
    part: int,
    choice: Choice,
    panel_n: np.ndarray,
) -> Arrays:
    with jax_scope():
        cells = DeviceCells(choice.apply(blocks), choice.width, panel_n)
        summary, per_cell = model.local_step(space.shared(version), cells)
    summary = {name: np.rint(value / GRID) * GRID for name, value in summary.items()}
    space.tell("add", version=version, part=part, summary=to_wire(summary))
    return per_cell


def _global_step(space: Workspace, model: Model, version: int) -> Report:
    state, total = space.ask("collect", version)
    with jax_scope():
        state, report = model.global_step(pickle.loads(state), from_wire(total))
        _publish(space, model, version + 1, state, is_last=report.movement <= 1)
    return report


def _conclude(space: Workspace, model: Model, version: int) -> Conclusion:
    with jax_scope():
        summary = from_wire(space.ask("collect", version - 1)[1])
        return model.conclude(_state(space, version), summary)


def _publish(
    space: Workspace, model: Model, version: int, state: Any, is_last: bool = False
) -> None:
    shared = pickle.dumps(None if is_last else model.broadcast(state))
    space.tell("publish", version=version, state=pickle.dumps(state), shared=shared)


def _state(space: Workspace, version: int) -> Any:
    return pickle.loads(space.ask("collect", version)[0])
