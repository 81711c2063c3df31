"""Trial runs, which share their passes: to warm up, and to choose the number of programs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.engine.population import Population
from scribe_dist.engine.rounds import Outcome, Rounds
from scribe_dist.errors import InputError
from scribe_dist.models.poisson.cells import LEAST_FREE_SHAPE
from scribe_dist.models.poisson.consensus import consensus, matched
from scribe_dist.models.poisson.model import Factorization, Guess
from scribe_dist.models.poisson.prediction import held_out_sums
from scribe_dist.models.together import Member, Together
from scribe_dist.results.variables import table

TIE_SHARE, TIE_NATS = 0.002, 2e-4
"""Of scores this near the highest the fewest programs win: a spare one stays all but empty, and
moves the score by no more than the stopping rule does."""


class Sweep(NamedTuple):
    table: xr.Dataset
    consensus: Guess
    """Of the restarts with the best number of programs."""
    others: list[Guess]
    """Those restarts, but for the best, which the consensus leans on."""
    has_converged: bool

    def stability(self, counts_gk: np.ndarray) -> np.ndarray:
        return _stability(counts_gk, self.others)


def warmed(
    rounds: Rounds, model: Factorization, cells: Population, starts: list[Guess]
) -> list[Guess]:
    """A sparse prior traps a factor that nears 0, so the programs first settle without one."""
    sparse = starts[0].priors
    if min(sparse.theta.shape, sparse.beta.shape) >= LEAST_FREE_SHAPE:
        return starts

    def with_shapes(guess: Guess, least: float) -> Guess:
        theta, beta = (
            prior._replace(shape=np.float32(max(asked.shape, least)))
            for prior, asked in zip(guess.priors[:2], sparse[:2], strict=True)
        )
        return guess._replace(priors=guess.priors._replace(theta=theta, beta=beta))

    free = [with_shapes(start, LEAST_FREE_SHAPE) for start in starts]
    runs = _trials(rounds, model, cells, [], free).conclusion.shared
    return [with_shapes(run.attrs["guess"], 0) for run in runs]


def run_sweep(
    rounds: Rounds,
    model: Factorization,
    training: Population,
    samples: list[Population],
    starts: list[Guess],
    sizes: list[int],
) -> Sweep:
    """`starts` has each size's restarts in a row."""
    outcome = _trials(rounds, model, training, samples, starts)
    runs = outcome.conclusion.shared
    parts = rounds.over_cells(
        held_out_sums, [run.shared for run in runs], training, "held-out score"
    )
    sums = [found for _, found in sorted(parts, key=lambda part: part[0].start)]
    if not (n_umis := sum(each["umis"] for each in sums)):
        raise InputError(
            "There are too few counts to hold any out. Give one n_programs, with no restarts."
        )
    score_kr = (np.sum([each["gain_r"] for each in sums], axis=0) / n_umis).reshape(len(sizes), -1)
    n_restarts = score_kr.shape[1]
    ranked = [
        [runs[size * n_restarts + restart].attrs["guess"] for restart in np.argsort(-score_r)]
        for size, score_r in enumerate(score_kr)
    ]
    columns: dict[str, Any] = {
        "score": score_kr.mean(axis=1),
        "restart_score": xr.Variable(("n_programs", "restart"), score_kr),
    }
    if n_restarts > 1:
        means = [_stability(best.evidence.counts_gk, others).mean() for best, *others in ranked]
        columns["stability"] = np.array(means)
    top = columns["score"].max()
    best, *others = ranked[np.argmax(columns["score"] >= top - max(TIE_SHARE * top, TIE_NATS))]
    scores = table("n_programs", pd.Index(sizes), columns)
    return Sweep(scores, consensus(best, others), others, outcome.converged)


def _trials(
    rounds: Rounds,
    model: Factorization,
    cells: Population,
    samples: list[Population],
    starts: list[Guess],
) -> Outcome:
    trial = Together(replace(model, is_trial=True))
    return rounds.fit(trial, cells, samples, [Member(start) for start in starts])


def _stability(counts_gk: np.ndarray, others: list[Guess]) -> np.ndarray:
    theirs = (other.evidence.counts_gk[: len(counts_gk)] for other in others)
    return np.mean([matched(counts_gk, each)[1] for each in theirs], axis=0)
