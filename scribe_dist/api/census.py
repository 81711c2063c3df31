"""What every entry point does first: read the counts, choose the cells and settle the scale."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np

from scribe_dist.anchors.cells import exclusions, whole_cell_totals
from scribe_dist.anchors.choosing import NOT_CHOSEN, chosen_genes, labels_of
from scribe_dist.anchors.coverage import with_shares
from scribe_dist.anchors.missing import MissingGenes, declared_panels, distinct_panels
from scribe_dist.anchors.scale import RELATIVE
from scribe_dist.anchors.suitability import exclude_by_labels
from scribe_dist.anchors.total import GET_MOLECULES, choose_scale, common_organism
from scribe_dist.api.options import Options
from scribe_dist.api.record import Census
from scribe_dist.atlas.block import UNKNOWN
from scribe_dist.atlas.choice import Choice
from scribe_dist.atlas.layouts.contract import Scratch
from scribe_dist.atlas.layouts.transposed import SCRATCH_BYTES_PER_NONZERO
from scribe_dist.atlas.parts import cut, parts_of
from scribe_dist.atlas.recipes import Panels
from scribe_dist.atlas.source import Atlas, Source, open_atlas
from scribe_dist.destination import check_destination
from scribe_dist.engine.cluster import connect
from scribe_dist.engine.job import Job
from scribe_dist.engine.population import Population
from scribe_dist.engine.scan import Scan, scan
from scribe_dist.errors import InputError
from scribe_dist.progress import Progress

Sampling = Callable[[int, int], float]
"""The share of the cells to set aside, from their number and their nonzeros."""


@contextmanager
def surveyed(
    source: Source, options: Options, sampling: Sampling | None
) -> Iterator[tuple[Job, Census, Progress]]:
    """Inside the block the job is open. With `sampling`, its workers have the counts cached."""
    atlas = open_atlas(source, options.layer, options.wanted, options.storage_options or {})
    if options.out is not None:
        check_destination(options.out, options.overwrite, [file.path for file in atlas.files])
    options.check(atlas)
    surveyor = _Surveyor(atlas, options, sampling)
    with (
        atlas.naming_entries(),
        tempfile.TemporaryDirectory(prefix="scribe-dist-") as scratch,
        connect(options.client) as client,
        Job(client, spills=sampling is not None) as job,
        Progress(options.progress) as progress,
    ):
        yield job, surveyor.census(job, Path(scratch), progress), progress


class _Surveyor:
    """Whatever can be refused without the counts is refused when it is made."""

    def __init__(self, atlas: Atlas, options: Options, sampling: Sampling | None) -> None:
        self.atlas, self.options, self.sampling = atlas, options, sampling
        self.reason_n, self.notes = exclude_by_labels(atlas, options.cells, options.scale.organism)
        self.notes += atlas.notes
        for name in options.label_columns:
            self.reason_n[(self.reason_n == "") & (labels_of(atlas, name)[0] < 0)] = f"no {name}"
            if not (self.reason_n == "").any():
                raise InputError(f"No chosen cell has a value in obs[{name!r}].")
        self.wanted_n = self.reason_n == ""
        self.chosen_g = chosen_genes(atlas, options.genes)
        self.evidence = common_organism(atlas, self.wanted_n, options.scale)
        self.declared = options.measured and declared_panels(
            atlas, *options.measured, self.wanted_n
        )
        self.missing = MissingGenes(atlas, self.wanted_n, options.missing_genes)
        needed_n = (self.reason_n != NOT_CHOSEN) | self.missing.is_judged_f[atlas.file_n]
        self.cut = cut(atlas, needed_n, dask.config.get("scribe-dist.block-nonzeros", None))

    def census(self, job: Job, scratch: Path, progress: Progress) -> Census:
        atlas, read_n, n_genes = self.atlas, self.cut.read_n, len(self.atlas.var)
        transposed = [
            file.matrix
            for file, spans in zip(atlas.files, self.cut.spans_of_file, strict=True)
            if file.matrix.is_transposed and len(spans)
        ]
        if transposed:
            progress.begin("transpose", sum(matrix.shape[0] for matrix in transposed))
        room = Scratch(scratch, progress.advance)
        shards = job.distribute(parts_of(atlas, self.cut, self.wanted_n, self.declared, room))

        def survey(stage: str, choice: Choice, file_n: np.ndarray | None = None) -> Scan:
            progress.begin(stage, len(choice.kept_n))
            return scan(job, shards, choice, progress, self._sampled(choice.kept_n), file_n)

        file_n = atlas.file_n[read_n] if self.missing.is_judged_f.any() else None
        first = last = survey("survey", Choice(self.wanted_n[read_n], n_genes), file_n)
        per_cell = {name: self._spread(values) for name, values in first.per_cell.items()}
        row_sum_n = np.where(self.wanted_n, per_cell["library_size"], 0).astype(np.int64)
        if not row_sum_n.any():
            raise InputError(f"{atlas.name} holds no counts: every value of the chosen cells is 0.")
        panels, verdicts = self._panels(first, row_sum_n)
        whole_n, size_n = self._totals(row_sum_n, panels is None), row_sum_n
        if whole_n is not None and panels is None:
            size_n, per_cell["pooled_counts"] = whole_n, whole_n - row_sum_n
        min_counts = self._exclude_shallow(size_n)

        kept_n = self.reason_n == ""
        pooled_n = per_cell.get("pooled_counts") if self.options.FITS_POOLED_GENE else None
        choice = Choice(kept_n[read_n], n_genes, None if pooled_n is None else pooled_n[read_n])
        is_sample_thin = first.sample.blocks and 2 * kept_n.sum() < self.wanted_n.sum()
        if pooled_n is not None or size_n[~kept_n].any() or is_sample_thin:
            last = survey("survey of the chosen cells", choice)
        # If only empty cells went, the first histogram stands.
        statistics = last.statistics._replace(library_size_n=size_n[kept_n])
        if panels is not None:
            of_kept = statistics.library_size_n, statistics.total_counts_g
            totals = None if whole_n is None else whole_n[kept_n]
            partial = with_shares(*panels.of(kept_n), *of_kept, totals)
            statistics = statistics._replace(partial=partial)

        scale = choose_scale(
            self.options.scale, self.evidence, atlas, kept_n, statistics, whole_n is not None
        )
        if scale.units == RELATIVE and self.options.uses_scale:
            self.notes.append(
                f"The scale is relative: compare genes with each other only. {GET_MOLECULES}"
            )
        nonzeros = sum(int(matrix.offsets[-1]) for matrix in transposed)
        given = {
            "index": np.flatnonzero(kept_n),
            "panel": statistics.coverage.panel_n,
            "size": statistics.whole_size_n,
        }
        return Census(
            atlas,
            Population(shards, choice, statistics, given),
            last.sample,
            scale,
            min_counts,
            per_cell | {"excluded": self.reason_n},
            self.chosen_g,
            verdicts,
            first.packed_bytes + SCRATCH_BYTES_PER_NONZERO * nonzeros,
            self.notes,
        )

    def _sampled(self, kept_n: np.ndarray) -> np.ndarray:
        """Cells drawn evenly from all blocks, since atlases are sorted."""
        sizes = int(kept_n.sum()), int(self.cut.nonzeros * kept_n.mean())
        share = self.sampling(*sizes) if self.sampling else 0
        return kept_n & (np.random.default_rng(self.options.seed).random(len(kept_n)) < share)

    def _spread(self, of_read: np.ndarray) -> np.ndarray:
        """Over all the cells; NaN for those that were skipped or hold no counts."""
        if self.cut.read_n.all() and of_read.min() != UNKNOWN:
            return of_read
        values = np.full(self.atlas.n_cells, np.nan)
        values[self.cut.read_n] = np.where(of_read == UNKNOWN, np.nan, of_read)
        return values

    def _panels(self, first: Scan, row_sum_n: np.ndarray) -> tuple[Panels | None, list[str | None]]:
        """None where every cell measured every gene; and what each file's missing genes are."""
        file_n, total_g = self.atlas.file_n, first.statistics.total_counts_g
        verdict = self.missing.verdict(first.has_count, np.bincount(file_n, row_sum_n), total_g)
        self.notes += verdict.notes
        panels = self.declared or distinct_panels(file_n, verdict.measured_fg)
        return None if panels.of(self.wanted_n).measured_pg.all() else panels, verdict.of_file

    def _totals(self, row_sum_n: np.ndarray, are_alike: bool) -> np.ndarray | None:
        columns, whole_n = whole_cell_totals(self.atlas, row_sum_n, self.wanted_n, are_alike)
        if whole_n is not None and self.options.uses_scale:
            self.notes.append(
                f"The matrix holds {row_sum_n.sum() / whole_n.sum():.0%} of obs{columns}. The "
                "other counts are taken as mRNA of genes that were cut, so that the scale is the "
                "whole cell's. If they are antibodies or spike-ins, drop that column."
            )
        return whole_n

    def _exclude_shallow(self, size_n: np.ndarray) -> int:
        """File by file, since only some may be raw droplets. Returns the lowest limit."""
        given, limits = self.options.min_counts, []
        for rows in self.atlas.rows:
            if (here := self.wanted_n[rows]).any():
                least, self.reason_n[rows][here] = exclusions(size_n[rows][here], given)
                limits.append(int(least))
        if not (self.reason_n == "").any():
            raise InputError(
                f"No cell has min_counts={min(limits):,} counts: the largest has {size_n.max():,}."
            )
        if not given and (knees := sorted({least for least in limits if least > 1})):
            where = " to ".join(f"{least:,}" for least in dict.fromkeys([knees[0], knees[-1]]))
            self.notes.append(
                f"These look like raw droplets, so barcodes below the knee at {where} counts are "
                "excluded as ambient. Set min_counts (--min-counts) to choose another limit."
            )
        return min(limits)
