"""Genes that some files or datasets lack: zeros, or not measured."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from scribe_dist.anchors.choosing import required_column, spelling
from scribe_dist.atlas.alignment import LEAST_OVERLAP, overlaps
from scribe_dist.atlas.recipes import Panels
from scribe_dist.atlas.source import Atlas
from scribe_dist.errors import InputError

ZERO, UNMEASURED, AUTO = MISSING_GENES = "zero", "unmeasured", "auto"
COMMON_COUNTS = 20
"""A gene that a file would count this often, at the others' rate, does not vanish by chance."""
MARKER_SHARE, MARKER_GENES = 0.03, 5
"""As many common genes may be absent as the markers of other cell types."""
UBIQUITOUS = r"MT-\w+|MALAT1|RPSA|RPLP\d|RP[LS]\d+[AX]?"
"""Every cell has these, and people remove them on purpose."""


class Verdict(NamedTuple):
    measured_fg: np.ndarray
    of_file: list[str | None]
    """What each file's missing genes are, if it lacks any."""
    notes: list[str]


class MissingGenes:
    def __init__(self, atlas: Atlas, wanted_n: np.ndarray, asked: str) -> None:
        self._var, self._asked = atlas.var, asked
        self._is_mrna_g = (atlas.var["not_mrna"] == "").to_numpy()
        self._listed_fg = np.zeros((len(atlas.files), len(atlas.var)), bool)
        for listed_g, genes, rows in zip(
            self._listed_fg, atlas.genes_of_file, atlas.rows, strict=True
        ):
            listed_g[genes] = wanted_n[rows].any()
        self._listed_fg &= self._is_mrna_g
        self._lacks_f = self._listed_fg.any(axis=1) & (self._listed_fg != self._is_mrna_g).any(
            axis=1
        )
        self.is_judged_f = self._lacks_f & (asked == AUTO)
        """These files must be read whole: only all of their cells show if they were filtered."""

    def verdict(
        self, has_count: Mapping[int, np.ndarray], size_f: np.ndarray, total_g: np.ndarray
    ) -> Verdict:
        """`has_count` has the judged files' genes with a count; the sums are of wanted cells."""
        measured_fg = self._listed_fg | ~self._is_mrna_g
        kinds = [self._asked if lacks else None for lacks in self._lacks_f]
        rate_g = total_g / np.maximum(size_f @ self._listed_fg, 1)
        by_rate, n_listing_g = np.argsort(rate_g, kind="stable"), self._listed_fg.sum(axis=0)
        is_ubiquitous_g, n_stripped = self._is_ubiquitous_g(), 0
        for file in np.flatnonzero(self._lacks_f).tolist():
            listed_g, is_common_g = self._listed_fg[file], rate_g * size_f[file] >= COMMON_COUNTS
            if self._asked == AUTO:
                is_elsewhere_g = (n_listing_g - listed_g > 0) & ~is_ubiquitous_g
                rare, _, _, top = np.array_split(by_rate[is_elsewhere_g[by_rate]], 4)
                is_filtered = _lacks_mainly_rare_genes(
                    ~listed_g[rare], ~listed_g[top[is_common_g[top]]]
                )
                is_filtered &= not _keeps_zeros(
                    listed_g[self._is_mrna_g], has_count[file][self._is_mrna_g]
                )
                kinds[file] = ZERO if is_filtered else UNMEASURED
            if kinds[file] == ZERO:
                is_stripped_g = ~listed_g & is_ubiquitous_g & is_common_g & (self._asked == AUTO)
                measured_fg[file] = ~is_stripped_g
                n_stripped += is_stripped_g.any()
        return Verdict(measured_fg, kinds, list(self._notes(kinds, n_stripped)))

    def _is_ubiquitous_g(self) -> np.ndarray:
        if not self.is_judged_f.any() or "symbol" not in self._var:
            return np.zeros(len(self._var), bool)
        return (
            self._var["symbol"]
            .astype(str)
            .str.fullmatch(UBIQUITOUS, case=False)
            .isin([True])
            .to_numpy()
        )

    def _notes(self, kinds: list[str | None], n_stripped: int) -> Iterator[str]:
        for kind, meaning, ground in [
            (ZERO, "are zeros", "look filtered: they keep almost no all-zero gene"),
            (UNMEASURED, "stay out of the fit", "keep all-zero genes or lack common ones"),
        ]:
            if kind in kinds:
                why = f"since these files {ground}" if self._asked == AUTO else "as asked"
                yield (
                    f"In {kinds.count(kind):,} of the {len(kinds):,} files, missing genes "
                    f"{meaning} (missing_genes={kind!r}), {why}."
                )
        if n_stripped:
            yield (
                f"{n_stripped:,} of the filtered files lack mitochondrial or ribosomal genes or "
                "MALAT1, which no filter for rarity removes. Those are taken as unmeasured."
            )


def _keeps_zeros(listed_g: np.ndarray, has_count_g: np.ndarray) -> bool:
    """Dropping cells after the filter empties some genes, but far fewer than the filter removed."""
    n_listed, n_absent = listed_g.sum(), np.sum(~listed_g)
    return bool(
        np.sum(listed_g & ~has_count_g) > np.clip(n_absent / 4, n_listed / 1000, n_listed / 20)
    )


def _lacks_mainly_rare_genes(rare_absent: np.ndarray, common_absent: np.ndarray) -> bool:
    """As a filtered file does. A panel lacks common ones about as often."""
    allowed_share = max(rare_absent.sum() / max(len(rare_absent), 1) / 3, MARKER_SHARE)
    return bool(common_absent.sum() < max(allowed_share * len(common_absent), MARKER_GENES))


def distinct_panels(row_n: np.ndarray, measured_rg: np.ndarray) -> Panels:
    """From each cell's row of a mask, whose rows may repeat."""
    packed = np.array([row.tobytes() for row in np.packbits(measured_rg, axis=1)], object)
    panel_r = pd.factorize(packed)[0].astype(np.int32)
    return Panels(panel_r[row_n], measured_rg[np.unique(panel_r, return_index=True)[1]])


def declared_panels(
    atlas: Atlas, column: str, mask: pd.DataFrame | str, wanted_n: np.ndarray
) -> Panels:
    """`mask` is datasets x genes, or the key in `varm` of such a table the other way round."""
    if len(atlas.files) > 1:
        raise InputError(
            "`measured` is for one joined store. For several files, see missing_genes."
        )
    if isinstance(mask, str):
        if (stored := atlas.files[0].labels.varm) is None:
            raise InputError(f"There is no DataFrame varm[{mask!r}] in {atlas.files[0].name}.")
        mask = stored.T
    if not mask.isin([True, False]).all(axis=None):
        raise InputError("The mask in `measured` must hold only True and False.")
    code_n, datasets = pd.factorize(required_column(atlas, column), use_na_sentinel=False)
    is_needed_d = np.bincount(code_n[wanted_n], minlength=len(datasets)) > 0
    rows = _positions(mask.index, pd.Index(datasets), is_needed_d, f"row for the {column}")
    columns = _positions(mask.columns, atlas.var.index, np.True_, "column for the gene")
    measured_dg = mask.to_numpy(bool)[np.ix_(rows, columns)]
    overlap_d, widest = overlaps(measured_dg & is_needed_d[:, None])
    if len(apart := np.flatnonzero(is_needed_d & (overlap_d < LEAST_OVERLAP))):
        raise InputError(
            f"By `measured`, {datasets[apart[0]]!r} shares almost no genes with "
            f"{datasets[widest]!r}, so nothing ties their scales together. Fit them apart."
        )
    return distinct_panels(code_n, measured_dg)


def _positions(
    given: pd.Index, labels: pd.Index, is_needed: np.ndarray | np.bool_, what: str
) -> np.ndarray:
    given, labels = (pd.Index(list(map(spelling, each))) for each in (given, labels))
    if given.equals(labels):
        return np.arange(len(labels))
    if given.has_duplicates:
        raise InputError(f"`measured` has a second {what} {given[given.duplicated()][0]!r}.")
    positions = given.get_indexer(labels)
    if len(absent := labels[(positions < 0) & is_needed]):
        raise InputError(
            f"`measured` has no {what} {absent[0]!r}. It must have datasets as rows and genes as "
            "columns, or be the key of a table in varm."
        )
    return positions
