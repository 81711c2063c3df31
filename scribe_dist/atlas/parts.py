"""Cut an atlas into parts, each a fixed run of blocks. No cluster has a say in the cut."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from os import cpu_count
from typing import NamedTuple

import numpy as np

from scribe_dist.atlas.intake import DROPPED
from scribe_dist.atlas.layouts.contract import Matrix, Scratch, Spans
from scribe_dist.atlas.recipes import Panels, Recipe, Stretch, Stretches
from scribe_dist.atlas.source import Atlas

BLOCK_NONZEROS = (2**20, 2**22)
"""The least and the greatest aim for a block's size."""
BLOCK_CELLS = 2**15
BLOCKS_PER_PART = 8
ENOUGH_PARTS = 32
TRANSPOSED_AT_ONCE = 4


class Part(NamedTuple):
    rows: slice
    """Among the cells that are read."""
    recipe: Recipe


class Cut(NamedTuple):
    spans_of_file: list[Spans]
    """The blocks that are read."""
    parts_of_file: list[np.ndarray]
    """The number of each one's part."""
    read_n: np.ndarray
    nonzeros: int


def cut(atlas: Atlas, needed_n: np.ndarray, block_nonzeros: int | None = None) -> Cut:
    """Blocks that hold no needed cell are left out."""
    matrices = [file.matrix for file in atlas.files]
    total = sum(int(matrix.offsets[-1]) for matrix in matrices)
    aim = block_nonzeros or int(np.clip(total // ENOUGH_PARTS, *BLOCK_NONZEROS))
    spans_of_file, sizes, read_n = [], [], np.zeros(atlas.n_cells, bool)
    for matrix, rows in zip(matrices, atlas.rows, strict=True):
        bounds = _bounds(matrix, aim)
        is_read_b = np.logical_or.reduceat(needed_n[rows], bounds[:-1])
        read_n[rows] = np.repeat(is_read_b, np.diff(bounds))
        spans_of_file.append(np.column_stack([bounds[:-1], bounds[1:]])[is_read_b])
        sizes.append(np.diff(matrix.offsets[bounds])[is_read_b])
    size_b, n_cells_b = np.concatenate(sizes), np.diff(np.concatenate(spans_of_file)).ravel()

    # Small files share a task; and a part holds a whole chunk, so that none is decoded often.
    weight_b = np.clip(size_b + n_cells_b * (aim / BLOCK_CELLS), aim / 8, BLOCKS_PER_PART * aim)
    part_weight = aim * min(np.ceil(weight_b.sum() / aim / ENOUGH_PARTS), BLOCKS_PER_PART)
    grain = 1 if block_nonzeros else max(matrix.grain for matrix in matrices)
    n_parts = np.ceil(weight_b.sum() / max(part_weight, grain))
    middle_b = (np.cumsum(weight_b) - weight_b / 2) / weight_b.sum()
    part_b = np.unique(np.floor(middle_b * n_parts), return_inverse=True)[1]
    parts_of_file = np.split(part_b, np.cumsum([len(spans) for spans in spans_of_file])[:-1])
    return Cut(spans_of_file, parts_of_file, read_n, int(size_b.sum()))


def parts_of(
    atlas: Atlas, blocks: Cut, wanted_n: np.ndarray, panels: Panels | None, scratch: Scratch
) -> list[Part]:
    """Only the wanted cells' mRNA must be counts, and absent where the panels say so."""
    is_mrna_g = (atlas.var["not_mrna"] == "").to_numpy()

    def stretches(number: int) -> dict[int, Stretch]:
        file, genes = atlas.files[number], atlas.genes_of_file[number]
        spans, part_b = blocks.spans_of_file[number], blocks.parts_of_file[number]
        by_part = {int(part): spans[part_b == part] for part in np.unique(part_b)}
        readers = file.matrix.readers(list(by_part.values()), scratch) if by_part else []
        gene_of_column = np.full(file.matrix.shape[1], DROPPED, np.int32)
        gene_of_column[file.columns] = np.where(is_mrna_g[genes], genes, DROPPED)
        found = {}
        for (part, own), reader in zip(by_part.items(), readers, strict=True):
            cells = atlas.rows[number].start + np.concatenate([np.arange(*span) for span in own])
            here = panels and panels.of(cells)
            found[part] = Stretch(number, reader, gene_of_column, wanted_n[cells], here)
        return found

    by_part: dict[int, list[Stretch]] = {}
    with ThreadPoolExecutor(min(cpu_count() or 1, TRANSPOSED_AT_ONCE)) as pool:
        for found in (pool.map if len(atlas.files) > 1 else map)(
            stretches, range(len(atlas.files))
        ):
            for part, stretch in found.items():
                by_part.setdefault(part, []).append(stretch)
    return _numbered(list(by_part.values()))


def _numbered(runs: Sequence[list[Stretch]]) -> list[Part]:
    sizes = [sum(len(stretch.wanted_n) for stretch in run) for run in runs]
    bounds = pairwise(np.cumsum([0, *sizes]).tolist())
    return [Part(slice(*rows), Stretches(run)) for rows, run in zip(bounds, runs, strict=True)]


def _bounds(matrix: Matrix, aim: int) -> np.ndarray:
    offsets, n_cells = matrix.offsets, matrix.shape[0]
    # Counting each cell as some nonzeros keeps a block of nearly empty droplets small too.
    weight = offsets + np.arange(n_cells + 1) * (aim / BLOCK_CELLS)
    inner = np.searchsorted(weight, np.linspace(0, weight[-1], int(weight[-1] // aim) + 2)[1:-1])
    return np.unique([0, *(inner - inner % matrix.band), n_cells])
