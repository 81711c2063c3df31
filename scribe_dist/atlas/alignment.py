"""Line up the genes of several files."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from scribe_dist.atlas.checks import check_shape
from scribe_dist.atlas.files import File
from scribe_dist.errors import InputError

LEAST_OVERLAP = 0.1


def align(files: Sequence[File]) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """All the genes, in order of first appearance, and where each file's are among them."""
    tables = [file.labels.var for file in files]
    if len(files) == 1:
        return tables[0], [np.arange(len(tables[0]), dtype=np.int32)]
    # An identifier outlasts a symbol, but only what every file has can line them all up.
    usable: list[str | None] = [
        name for name in ("gene_id", "symbol") if all(name in var for var in tables)
    ]
    for key in usable or [None]:
        genes, positions = _union(tables, key)
        widest = max(range(len(files)), key=lambda index: len(positions[index]))
        in_widest_g = np.zeros(len(genes), bool)
        in_widest_g[positions[widest]] = True
        overlaps = [in_widest_g[own].mean() for own in positions]
        if min(overlaps) >= LEAST_OVERLAP:
            check_shape((1, len(genes)), "The union of the files")
            return genes, positions
    odd = int(np.argmin(overlaps))
    raise InputError(
        f"{files[odd].name} shares almost no genes with {files[widest].name}: {overlaps[odd]:.0%} "
        f"of its {len(tables[odd]):,}. Its genes begin with {list(tables[odd].index[:2])}, and the "
        f"other's with {list(tables[widest].index[:2])}. Give them one kind of identifier, or fit "
        "them apart."
    )


def _union(tables: list[pd.DataFrame], key: str | None) -> tuple[pd.DataFrame, list[np.ndarray]]:
    known, pieces, positions = pd.Index([], object), [], []
    for var in tables:
        keys = _numbered(var.index if key is None else pd.Index(var[key], object))
        own = known.get_indexer(keys).astype(np.int32)
        if (is_new := own < 0).any():
            own[is_new] = len(known) + np.arange(is_new.sum())
            known = pd.Index(np.r_[known.to_numpy(), keys.to_numpy()[is_new]], object)
            pieces.append(var[is_new])
        positions.append(own)
    genes = pd.concat([piece.astype({"not_mrna": object}) for piece in pieces])
    for var, own in zip(tables, positions, strict=True):  # one file's word on a feature is enough
        is_other = (var["not_mrna"] != "").to_numpy()
        genes.iloc[own[is_other], genes.columns.get_loc("not_mrna")] = var["not_mrna"][
            is_other
        ].tolist()
    return genes, positions


def _numbered(keys: pd.Index) -> pd.Index:
    """The second use of a name in one file meets its second use in another."""
    if keys.is_unique:
        return keys
    use = keys.to_series().groupby(level=0).cumcount().to_numpy()
    return pd.Index([f"{key}\n{n}" if n else key for key, n in zip(keys, use, strict=True)], object)
