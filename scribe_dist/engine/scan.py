"""The survey's pass: read and check every block, merge its statistics, and set a sample aside."""

from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.statistics import Accumulator, Statistics, summarize
from scribe_dist.atlas.block import Block, concatenate
from scribe_dist.atlas.parts import BLOCK_NONZEROS, Choice, HeldBlock, Part
from scribe_dist.engine.job import Job, Shard
from scribe_dist.engine.workspace import Workspace
from scribe_dist.progress import Progress

SAMPLE_SHARE, SAMPLE_CELLS, SAMPLE_NONZEROS = 1 / 8, 2**15, 2**25
LEAST_SAMPLE_CELLS, LEAST_SAMPLED_NONZEROS = 2_000, 2**25


class Population(NamedTuple):
    """Cells that a model can be fitted to."""

    shards: list[Shard]
    choice: Choice
    statistics: Statistics


def choose_sample(kept_n: np.ndarray, nonzeros: int, seed: int) -> np.ndarray:
    """Cells drawn evenly from all blocks, since atlases are sorted; none if passes are cheap."""
    share = min(SAMPLE_SHARE, SAMPLE_CELLS / kept_n.sum(), SAMPLE_NONZEROS / max(nonzeros, 1))
    if nonzeros < LEAST_SAMPLED_NONZEROS or share * kept_n.sum() < LEAST_SAMPLE_CELLS:
        share = 0
    return kept_n & (np.random.default_rng(seed).random(len(kept_n)) < share)


def scan(
    job: Job,
    shards: list[Shard],
    choice: Choice,
    progress: Progress | None = None,
    sampled_n: np.ndarray | None = None,
) -> tuple[Statistics, list[Block]]:
    """The statistics of the chosen cells, and the sampled cells that have counts."""
    accumulator, sample = Accumulator(choice.width), {}
    if sampled_n is None:
        sampled_n = np.zeros_like(choice.kept_n)
    args = [(choice.within(s.rows), sampled_n[s.rows][choice.kept_n[s.rows]]) for s in shards]
    for index, (statistics, sample[index]) in job.each(shards, _survey, args):
        accumulator.add(index, statistics)
        if progress:
            progress.advance(len(args[index][0].kept_n))
    return accumulator.total(), [sample[index] for index in sorted(sample) if sample[index].n_cells]


def as_population(job: Job, sample: list[Block], n_genes: int) -> Population:
    """The sample as a small atlas of its own, so that its rounds cost little on any cluster."""
    batch_of_piece = np.cumsum([len(piece.words) for piece in sample]) // (2 * BLOCK_NONZEROS[1])
    parts, n_cells = [], 0
    for batch in np.unique(batch_of_piece):
        block = concatenate([sample[i] for i in np.flatnonzero(batch_of_piece == batch)])
        parts.append(Part(slice(n_cells, n_cells + block.n_cells), HeldBlock(block)))
        n_cells += block.n_cells
    shards, everything = job.distribute(parts), Choice(np.ones(n_cells, bool), None, n_genes)
    return Population(shards, everything, scan(job, shards, everything)[0])


def _survey(
    _: Workspace, blocks: list[Block], choice: Choice, sampled_n: np.ndarray
) -> tuple[Statistics, Block]:
    blocks = choice.apply(blocks)
    statistics = summarize(blocks, choice.width)
    sample = Choice(sampled_n & (statistics.library_size_n > 0), None, choice.width).apply(blocks)
    return statistics, concatenate(sample)
