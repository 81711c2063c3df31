"""The survey's pass: read and check every block, merge its statistics, and set a sample aside."""

from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.statistics import Accumulator, Statistics, summarize
from scribe_dist.atlas.block import UNKNOWN, Block, concatenate
from scribe_dist.atlas.choice import Choice
from scribe_dist.atlas.parts import BLOCK_NONZEROS, Part
from scribe_dist.atlas.recipes import HeldBlock
from scribe_dist.engine.job import Job, Shard
from scribe_dist.engine.population import Population
from scribe_dist.engine.workspace import Workspace
from scribe_dist.models.contract import Arrays
from scribe_dist.progress import Progress

SAMPLE_SHARE, SAMPLE_CELLS, SAMPLE_NONZEROS = 1 / 8, 2**15, 2**25
LEAST_SAMPLE_CELLS, LEAST_SAMPLED_NONZEROS = 2_000, 2**25


class Sample(NamedTuple):
    blocks: list[Block]
    cells: np.ndarray
    """Their places among the cells that are read."""

    def given(self, atlas: Population) -> Arrays:
        among_kept = np.cumsum(atlas.choice.kept_n)[self.cells] - 1
        return {name: values[among_kept] for name, values in atlas.given.items()}


class Scan(NamedTuple):
    statistics: Statistics
    """Of the chosen cells."""
    sample: Sample
    per_cell: dict[str, np.ndarray]
    """Of all that were read."""
    has_count: dict[int, np.ndarray]
    """By file, the genes with a count in any cell that was read."""
    packed_bytes: int


def sample_share(n_cells: int, nonzeros: int) -> float:
    """Of the cells, for sampled rounds; none if passes are cheap."""
    share = min(SAMPLE_SHARE, SAMPLE_CELLS / n_cells, SAMPLE_NONZEROS / max(nonzeros, 1))
    is_cheap = nonzeros < LEAST_SAMPLED_NONZEROS or share * n_cells < LEAST_SAMPLE_CELLS
    return 0 if is_cheap else share


def scan(
    job: Job,
    shards: list[Shard],
    choice: Choice,
    progress: Progress | None = None,
    sampled_n: np.ndarray | None = None,
    file_n: np.ndarray | None = None,
) -> Scan:
    """`file_n` asks for `has_count`. The sample leaves out cells that have no counts."""
    if sampled_n is None:
        sampled_n = np.zeros_like(choice.kept_n)
    args = [
        (choice.within(s.rows), sampled_n[s.rows], None if file_n is None else file_n[s.rows])
        for s in shards
    ]
    accumulator, packed_bytes = Accumulator(choice.width), 0
    per_cell: dict[str, np.ndarray] = {
        "library_size": np.empty(len(sampled_n), np.int64),
        "n_genes": np.empty(len(sampled_n), np.int32),
    }
    samples: dict[int, Sample] = {}
    has_count: dict[int, np.ndarray] = {}
    for index, part in job.each(shards, _survey, args):
        rows = shards[index].rows
        accumulator.add(index, part.statistics)
        samples[index] = Sample(part.sample.blocks, rows.start + part.sample.cells)
        for name, values in part.per_cell.items():
            per_cell[name][rows] = values
        for file, has_count_g in part.has_count.items():
            has_count[file] = has_count.get(file, False) | has_count_g
        packed_bytes += part.packed_bytes
        if progress:
            progress.advance(rows.stop - rows.start)
    blocks, cells = zip(*(samples[index] for index in sorted(samples)), strict=True)
    sample = Sample([block for some in blocks for block in some], np.concatenate(cells))
    return Scan(accumulator.total(), sample, per_cell, has_count, packed_bytes)


def as_population(job: Job, sample: Sample, atlas: Population) -> Population:
    """The sample as a small atlas of its own, so that its rounds cost little on any cluster."""
    pieces = sample.blocks
    batch_of_piece = np.cumsum([len(piece.words) for piece in pieces]) // (2 * BLOCK_NONZEROS[1])
    parts, n_cells = [], 0
    for batch in np.unique(batch_of_piece):
        block = concatenate([pieces[i] for i in np.flatnonzero(batch_of_piece == batch)])
        parts.append(Part(slice(n_cells, n_cells + block.n_cells), HeldBlock(block)))
        n_cells += block.n_cells
    shards, everything = job.distribute(parts), Choice(np.ones(n_cells, bool), atlas.choice.width)
    statistics, given = scan(job, shards, everything).statistics, sample.given(atlas)
    if partial := atlas.statistics.partial:
        statistics = statistics._replace(partial=partial._replace(panel_n=given["panel"]))
    return Population(shards, everything, statistics, given, atlas.view)


def _survey(
    _: Workspace,
    blocks: list[Block],
    choice: Choice,
    sampled_n: np.ndarray,
    file_n: np.ndarray | None,
) -> Scan:
    chosen = choice.apply(blocks)
    statistics = summarize(chosen, choice.width)
    taken_n = sampled_n[choice.kept_n] & (statistics.library_size_n > 0)
    taken = [concatenate(Choice(taken_n, choice.width).apply(chosen))] if taken_n.any() else []
    size_n = np.concatenate([block.library_size_n for block in blocks])
    n_genes_n = np.concatenate([block.n_words_n for block in blocks])
    has_count: dict[int, np.ndarray] = {}
    if file_n is not None:
        last_cells = np.cumsum([block.n_cells for block in blocks]) - 1
        for block, file in zip(blocks, file_n[last_cells].tolist(), strict=True):
            has_count[file] = has_count.get(file, False) | block.has_count_g(choice.n_genes)
    return Scan(
        statistics,
        Sample(taken, np.flatnonzero(choice.kept_n)[taken_n]),
        {"library_size": size_n, "n_genes": np.where(size_n == UNKNOWN, UNKNOWN, n_genes_n)},
        has_count,
        sum(block.nbytes for block in blocks),
    )
