"""Fit any model: local steps on the workers, summed by the scheduler, then a global step."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from scribe_dist.anchors.statistics import Statistics
from scribe_dist.atlas.block import Block
from scribe_dist.engine.board import Packed, Wire, packed, sealed, unpacked, unsealed
from scribe_dist.engine.jax_scope import jax_scope
from scribe_dist.engine.job import Job
from scribe_dist.engine.population import Population, Portion
from scribe_dist.engine.workspace import Kept, Workspace
from scribe_dist.memory import trim
from scribe_dist.models.contract import Arrays, Cells, Conclusion, Model, Patch, Report, Summary
from scribe_dist.progress import Progress

FAST_CONTRACTION = 0.1
FAST_SAMPLE_MOVEMENT, FAST_ATLAS_MOVEMENT = 10, 2
"""What may be left after fast rounds. A sample's own error is 20: one posterior sd."""
GRID = 2.0**-26
"""Multiples of it add exactly, so the order in which summaries arrive leaves no trace. A difference
in the last bit would grow to 1e-4 in the φ of nearly Poisson genes."""

OverCells = Callable[[Any, Cells, Arrays | None], Arrays]


class Round(NamedTuple):
    elbo: float
    movement: float
    n_cells: int
    n_workers: int
    seconds: float


class Outcome(NamedTuple):
    conclusion: Conclusion
    history: list[Round]
    passes: int
    converged: bool


class Rounds:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._version = -1
        self._kept_in: int | None = None
        """The version under which the cells last had their own values fitted."""

    def fit(
        self, model: Model, atlas: Population, samples: Sequence[Population], previous: Any = None
    ) -> Outcome:
        """Settle the genes on each sample in turn, and then on every cell."""
        stages = [
            (each, "sampled round", model.max_sampled, FAST_SAMPLE_MOVEMENT) for each in samples
        ]
        stages.append((atlas, "pass", model.max_passes, FAST_ATLAS_MOVEMENT if samples else 1))
        history: list[Round] = []
        for population, name, limit, allowed in stages:
            self._version, self._kept_in = self._version + 1, None
            inputs = population.statistics, None if history else previous
            self._job.run(_start, model, self._version, bool(history), large=inputs)
            for count in range(1, limit + 1):
                done = self._round(model, population, f"{name} {count}", is_routine=count > 1)
                scale = atlas.n_cells / done.n_cells
                history.append(done._replace(elbo=done.elbo * scale))
                if _has_settled(history, allowed):
                    break
        conclusion = self._job.run(_conclude, model, self._version)
        return Outcome(conclusion, history, count, converged=_has_settled(history, allowed))

    def over_cells(
        self, function: OverCells, shared: Any, population: Population, stage: str
    ) -> Iterator[tuple[slice, Arrays]]:
        """function(shared, cells, their own values from the last fit, if any), part by part."""
        self._version += 1
        self._job.tell("publish", version=self._version, state=[], shared=sealed(shared))
        self._progress.begin(stage, population.n_cells, is_routine=True)
        yield from self._each(_over_cells, function, population, paced=True)

    def _round(self, model: Model, population: Population, name: str, is_routine: bool) -> Round:
        began, n_cells = time.monotonic(), population.n_cells
        self._progress.begin(name, n_cells, is_routine)
        workers = {worker for _, worker in self._each(_local_step, model, population)}
        report = self._job.run(_global_step, model, self._version)
        self._kept_in, self._version = self._version, self._version + 1
        if not np.isfinite(report).all():
            raise FloatingPointError(f"The fit broke down in {name}: {report}.")
        return Round(report.elbo, report.movement, n_cells, len(workers), time.monotonic() - began)

    def _each(
        self, task: Callable[..., Any], first: Any, population: Population, paced: bool = False
    ) -> Iterator[tuple[slice, Any]]:
        shards, rows, portions = zip(*population.portions(), strict=True)
        args = [
            (first, self._version, part, portion, Kept(portion.key, self._kept_in, shard.worker))
            for part, (shard, portion) in enumerate(zip(shards, portions, strict=True))
        ]
        for part, result in self._job.each(shards, task, args, paced):
            self._progress.advance(rows[part].stop - rows[part].start)
            yield rows[part], result


def on_few_cells(
    job: Job, function: Callable[[Cells], Any], blocks: list[Block], portion: Portion
) -> Any:
    """Run a model's function on cells that are few enough for one task."""
    return job.run(_on_few_cells, function, large=(blocks, portion))


def _has_settled(history: list[Round], allowed_if_fast: float) -> bool:
    """Where every round has cut the movement tenfold, all later ones add up to a ninth of it."""
    steps = [(one, next_) for one, next_ in pairwise(history) if one.n_cells == next_.n_cells]
    count_now = sum(each.n_cells == history[-1].n_cells for each in history)
    is_fast = count_now > 1 and all(
        next_.movement <= FAST_CONTRACTION * one.movement for one, next_ in steps
    )
    return history[-1].movement <= (allowed_if_fast if is_fast else 1)


def _on_few_cells(
    space: Workspace, function: Callable[[Cells], Any], inputs: tuple[list[Block], Portion]
) -> Any:
    blocks, portion = inputs
    with jax_scope():
        return function(portion.cells(space, blocks, spills=False))


def _start(
    space: Workspace, model: Model, version: int, goes_on: bool, inputs: tuple[Statistics, Any]
) -> None:
    statistics, previous = inputs
    with jax_scope():
        previous = _state(space, version - 1) if goes_on else previous
        _publish(space, model, version, model.start(statistics, previous))


def _local_step(
    space: Workspace,
    blocks: list[Block],
    model: Model,
    version: int,
    part: int,
    portion: Portion,
    kept: Kept,
) -> str:
    with jax_scope():
        inputs = space.shared(version), portion.cells(space, blocks), space.recall(kept)
        summary, own = model.local_step(*inputs)
    space.keep(kept._replace(version=version), own)
    space.tell("add", version=version, part=part, summary=to_wire(summary))
    return space.address


def to_wire(summary: Summary) -> Wire:
    def on_grid(values: Any) -> Packed:
        return packed(np.asarray(np.rint(values / GRID) * GRID))

    return {
        name: (each.shape, packed(each.rows), each.first_column, on_grid(each.values))
        if isinstance(each, Patch)
        else (np.shape(each), None, 0, on_grid(each))
        for name, each in summary.items()
    }


def _collect(space: Workspace, version: int) -> tuple[Any, Arrays]:
    space.forget_shared()
    state, total = space.ask("collect", version)
    trim()
    return unsealed(state), {name: unpacked(each) for name, each in total.items()}


def _over_cells(
    space: Workspace,
    blocks: list[Block],
    function: OverCells,
    version: int,
    _: int,
    portion: Portion,
    kept: Kept,
) -> Arrays:
    with jax_scope():
        return function(space.shared(version), portion.cells(space, blocks), space.recall(kept))


def _global_step(space: Workspace, model: Model, version: int) -> Report:
    state, total = _collect(space, version)
    with jax_scope():
        state, report = model.global_step(state, total)
        _publish(space, model, version + 1, state, is_last=report.movement <= 1)
    return report


def _conclude(space: Workspace, model: Model, version: int) -> Conclusion:
    with jax_scope():
        conclusion = model.conclude(_state(space, version), _collect(space, version - 1)[1])
    trim()
    return conclusion


def _publish(
    space: Workspace, model: Model, version: int, state: Any, is_last: bool = False
) -> None:
    trim()
    shared = sealed(None if is_last else model.broadcast(state))
    space.tell("publish", version=version, state=sealed(state), shared=shared)


def _state(space: Workspace, version: int) -> Any:
    return _collect(space, version)[0]
