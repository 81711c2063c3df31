"""One file or object of an atlas, opened: its matrix of counts and what it says of itself."""

import sys
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd

from scribe_dist.atlas import features
from scribe_dist.atlas.checks import RAW_COUNTS, REWRITE, EntryError
from scribe_dist.atlas.formats.contract import Candidate, Labels, Wanted
from scribe_dist.atlas.formats.finding import find_counts
from scribe_dist.atlas.formats.objects import object_candidates
from scribe_dist.atlas.formats.opening import candidates_at
from scribe_dist.atlas.layouts.contract import Matrix
from scribe_dist.atlas.storage.places import Place
from scribe_dist.errors import InputError


class File(NamedTuple):
    path: str | None
    """Absolute, and without credentials; None for an `AnnData` in memory."""
    name: str
    layer: str
    layer_reason: str
    other_layers: list[str]
    matrix: Matrix
    labels: Labels
    has_other_features: bool = False
    """Whether it has, or had before it was cut, features that are not mRNA."""

    @property
    def place(self) -> str:
        return f"{self.layer} in {self.name}"

    @property
    def columns(self) -> np.ndarray:
        """Where its genes are in its matrix."""
        given = self.labels.columns
        return np.arange(self.matrix.shape[1]) if given is None else given

    def named(self, error: EntryError) -> InputError:
        cell, column, fault, mend = error.cell, error.column, error.fault, error.mend
        where = f"cell {self.labels.obs.index[cell]!r} (row {cell})"
        if column is not None:
            where += (
                f", gene {self.labels.var.index[self.columns == column][0]!r} (column {column})"
            )
        if mend == RAW_COUNTS and self.other_layers:
            mend += f" If they are in {' or '.join(self.other_layers)}, name that as `layer`."
        if "nan" in fault.split():
            mend += " An outer join of dense matrices leaves NaN unless it is given fill_value=0."
        return InputError(f"In {self.place}, at {where}: {fault}. {mend}")


def open_file(
    source: Place | anndata.AnnData, name: str, layer: str | None, wanted: Wanted
) -> File:
    """`name` is what to call an object in memory."""
    if isinstance(source, anndata.AnnData):
        backing = source.filename and str(source.filename.resolve())
        return _file(backing or None, backing or name, object_candidates(source), layer, wanted)
    with candidates_at(source, layer) as candidates:
        return _file(source.name, source.name, candidates, layer, wanted)


def _file(
    path: str | None, name: str, candidates: list[Candidate], layer: str | None, wanted: Wanted
) -> File:
    candidate, matrix, reason, others = find_counts(candidates, layer, name)
    labels = candidate.labels(wanted)
    file = File(path, name, candidate.key, reason, others, matrix, labels)
    n_names = len(labels.obs), labels.n_columns or len(labels.var)
    if n_names != matrix.shape:
        mend = REWRITE
        if n_names == matrix.shape[::-1]:
            mend = "It is transposed: write it the other way round."
        elif max(abs(np.subtract(n_names, matrix.shape))) == 1:
            mend = "A list of names must have one line for each, and no header."
        raise InputError(
            f"{file.place} has {matrix.shape[0]:,} cells and {matrix.shape[1]:,} genes, but there "
            f"are {n_names[0]:,} cell names and {n_names[1]:,} gene names. {mend}"
        )
    if not len(labels.var):
        raise InputError(f"{file.place} has no genes. {labels.note}")
    reason_g = features.not_mrna(labels.var)
    has_others = bool((reason_g != "").any())
    if (other := labels.other_var) is not None:
        marked = pd.Series(features.not_mrna(other), other.index, object)
        has_others |= (marked != "").any()
        if not labels.var.index.equals(other.index):
            is_unique = ~marked.index.duplicated(keep=False)
            marked = marked[is_unique].reindex(labels.var.index, fill_value="")
        reason_g = np.where(reason_g == "", marked.to_numpy(object), reason_g)
    labels = labels._replace(var=described_genes(labels.var, reason_g), other_var=None)
    return file._replace(labels=labels, has_other_features=has_others)


def described_genes(var: pd.DataFrame, not_mrna: np.ndarray) -> pd.DataFrame:
    """The few columns that matter, under fixed names. Hundreds of files share their strings."""

    def shared(column: pd.Series | pd.Index) -> pd.Index:
        return pd.Index(
            np.fromiter(map(sys.intern, column.to_numpy(object).tolist()), object, len(column)),
            object,
        )

    names = shared(var.index)
    described = pd.DataFrame({"not_mrna": pd.Categorical(not_mrna)})
    for name, column in [("gene_id", features.identifiers(var)), ("symbol", features.symbols(var))]:
        if column is not None:
            described[name] = pd.Series(
                names if column is var.index else shared(column), dtype=object
            )
    if "highly_variable" in var:
        described["highly_variable"] = var["highly_variable"].isin([True]).to_numpy()
    return described.set_axis(names)
