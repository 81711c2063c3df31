"""Line up the genes of several files."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from scribe_dist.atlas.checks import check_shape
from scribe_dist.atlas.features import ENSEMBL, mostly
from scribe_dist.atlas.files import File
from scribe_dist.errors import InputError

LEAST_OVERLAP = 0.1


def align(files: Sequence[File]) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """All the genes, in order of first appearance, and where each file's are among them."""
    tables = [file.labels.var for file in files]
    if len(files) == 1:
        return tables[0], [np.arange(len(tables[0]), dtype=np.int32)]
    for key in _keys(tables):
        genes, positions = _union(tables, key)
        check_shape((1, len(genes)), "The union of the files")
        listed_fg = np.zeros((len(files), len(genes)), bool)
        for listed_g, own in zip(listed_fg, positions, strict=True):
            listed_g[own] = True
        overlap_f, widest = overlaps(listed_fg)
        if overlap_f.min() >= LEAST_OVERLAP:
            return genes, positions
    odd = int(overlap_f.argmin())
    examples = [list(tables[f].get(key, tables[f].index)[:2]) for f in (odd, widest)]
    raise InputError(
        f"{files[odd].name} shares almost no genes with {files[widest].name}: {overlap_f[odd]:.0%} "
        f"of its {len(tables[odd]):,}. Its genes begin with {examples[0]}, and the other's with "
        f"{examples[1]}. Give them one kind of identifier, or fit them apart."
    )


def match(known: pd.DataFrame, var: pd.DataFrame) -> tuple[np.ndarray, str]:
    """Where each gene of `var` is among the known ones, or -1; and by what they were matched."""
    places = {}
    for key in _keys([known, var]):
        genes, (_, own) = _union([known, var], key)
        is_clear_g = (own < len(known)) & ~genes["ambiguous"].to_numpy()[own]
        places[key or "name"] = np.where(is_clear_g, own, -1)
    best = max(places, key=lambda key: (places[key] >= 0).sum())
    return places[best], best


def overlaps(listed_fg: np.ndarray) -> tuple[np.ndarray, int]:
    """The share of each row's genes that the widest row has too, and which that is."""
    n_genes_f = listed_fg.sum(axis=1)
    widest = int(n_genes_f.argmax())
    return (listed_fg & listed_fg[widest]).sum(axis=1) / np.maximum(n_genes_f, 1), widest


def _keys(tables: list[pd.DataFrame]) -> Sequence[str | None]:
    """The columns to try. Ensembl identifiers that differ mean other species, so none follows."""
    usable = [name for name in ("gene_id", "symbol") if all(name in var for var in tables)]
    if "gene_id" in usable and all(mostly(var["gene_id"], ENSEMBL) for var in tables):
        return ["gene_id"]
    return usable or [None]


def _union(tables: list[pd.DataFrame], key: str | None) -> tuple[pd.DataFrame, list[np.ndarray]]:
    known, pieces, positions = pd.Index([], object), [], []
    namesakes: set[tuple[int, int]] = set()
    for var in tables:
        keys = (var.index if key is None else var[key]).to_numpy(object, copy=True)
        keys[(var["not_mrna"] != "").to_numpy()] += "\nnot mRNA"  # the antibody CD4 is not the gene
        numbered, first_use = _numbered(pd.Index(keys, object))
        own = known.get_indexer(numbered).astype(np.int32)
        if (is_new := own < 0).any():
            own[is_new] = len(known) + np.arange(is_new.sum())
            known = pd.Index(np.r_[known.to_numpy(), numbered.to_numpy()[is_new]], object)
            pieces.append(var[is_new].astype({"not_mrna": object}))
        namesakes |= set(
            zip(own[first_use][own != own[first_use]], own[own != own[first_use]], strict=True)
        )
        positions.append(own)
    # Where a file has lost one of several namesakes, nobody knows which of them it kept.
    is_ambiguous_g, pairs = (
        np.zeros(len(known), bool),
        np.array(list(namesakes), int).reshape(-1, 2),
    )
    for own in positions if namesakes else []:
        is_ambiguous_g[pairs[np.isin(pairs, own).sum(axis=1) == 1]] = True
    return pd.concat(pieces).assign(ambiguous=is_ambiguous_g), positions


def _numbered(keys: pd.Index) -> tuple[pd.Index, np.ndarray]:
    """The second use of a name meets its second use in another file. Also gives each first use."""
    if keys.is_unique:
        return keys, np.arange(len(keys))
    uses = pd.Series(np.arange(len(keys))).groupby(keys.to_numpy())
    numbered = [f"{key}\n{n}" if n else key for key, n in zip(keys, uses.cumcount(), strict=True)]
    return pd.Index(numbered, object), uses.transform("first").to_numpy()
