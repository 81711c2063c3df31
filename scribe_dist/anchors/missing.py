"""Genes that some files or datasets lack: zeros, or not measured."""

import numpy as np
import pandas as pd

from scribe_dist.anchors.choosing import required_column, spelling
from scribe_dist.atlas.recipes import Panels
from scribe_dist.atlas.source import Atlas
from scribe_dist.errors import InputError

ZERO, UNMEASURED, AUTO = MISSING_GENES = "zero", "unmeasured", "auto"
MEANINGS = {ZERO: "are zeros", UNMEASURED: "stay out of the fit"}
GROUNDS = {
    ZERO: "since these files look filtered: they keep no all-zero gene",
    UNMEASURED: "since these files keep all-zero genes or lack common ones, as no filter would",
}
EMPTIED_SHARE = 0.001
"""Dropping cells after the genes were filtered leaves a few genes without a count."""
COMMON_COUNTS, LEAST_ABSENT = 20, (0.03, 5)


def listed_genes(atlas: Atlas) -> np.ndarray:
    """For each file, the genes that it has. What is not mRNA is never missing."""
    listed_fg = np.tile((atlas.var["not_mrna"] != "").to_numpy(), (len(atlas.files), 1))
    for listed_g, genes in zip(listed_fg, atlas.genes_of_file, strict=True):
        listed_g[genes] = True
    return listed_fg


def were_filtered(
    listed_fg: np.ndarray, has_count_fg: np.ndarray, size_f: np.ndarray, total_g: np.ndarray
) -> np.ndarray:
    """Whether each file lacks genes because they were rare in it, and not for want of measuring.

    A filtered file keeps no all-zero gene. Neither does a panel, but that lacks common genes
    about as often as rare ones.
    """
    listed_fg = listed_fg & (size_f > 0)[:, None]
    rate_g = total_g / np.maximum(size_f @ listed_fg, 1)
    by_rate, n_listing_g = np.argsort(rate_g, kind="stable"), listed_fg.sum(axis=0)
    filtered_f = np.zeros(len(size_f), bool)
    for file, (listed_g, has_count_g) in enumerate(zip(listed_fg, has_count_fg, strict=True)):
        elsewhere = by_rate[(n_listing_g > listed_g)[by_rate]]
        rare, _, _, common = np.array_split(elsewhere, 4)
        common = common[rate_g[common] * size_f[file] >= COMMON_COUNTS]
        rare_absent = np.sum(~listed_g[rare]) / max(len(rare), 1)
        least = max(max(rare_absent / 3, LEAST_ABSENT[0]) * len(common), LEAST_ABSENT[1])
        keeps_zeros = np.sum(listed_g & ~has_count_g) > EMPTIED_SHARE * listed_g.sum()
        filtered_f[file] = not keeps_zeros and np.sum(~listed_g[common]) < least
    return filtered_f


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
    return distinct_panels(code_n, mask.to_numpy(bool)[np.ix_(rows, columns)])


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
