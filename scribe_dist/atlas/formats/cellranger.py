"""Cell Ranger's matrices: an h5 file, or a folder with matrix.mtx and two lists of names."""

import re
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from scribe_dist.atlas.formats.contract import Candidate, Labels, Wanted
from scribe_dist.atlas.formats.trees import Tree, as_names, is_array, read_values
from scribe_dist.atlas.layouts.compressed import StoredCsr
from scribe_dist.atlas.layouts.market import Market, open_text
from scribe_dist.atlas.storage.places import Place
from scribe_dist.errors import InputError

MATRIX_NAME = re.compile(r"(?!\._)(.*)matrix\.mtx(\.gz)?")
EXPRESSION = "Gene Expression"
PROBES = (
    "its features are probes, and several can report one gene. Use the feature_bc_matrix.h5 that "
    "came with it"
)


def h5_candidates(tree: Tree) -> list[Candidate]:
    """Before Cell Ranger 3 there is a group for each genome, and since then one called matrix."""
    groups = {
        name: group
        for name, group in tree.root.items()
        if not is_array(group) and {"barcodes", "indptr", "shape"} <= set(group)
    }
    return [
        Candidate(
            name if len(groups) > 1 else "",
            "X",
            partial(_h5_matrix, tree, group),
            partial(_h5_labels, group),
            doubt=PROBES if "features/gene_id" in group else None,
        )
        for name, group in groups.items()
    ]


def mtx_candidates(place: Place) -> list[Candidate]:
    """`place` is the matrix's file. On GEO the three names share a prefix."""
    match = MATRIX_NAME.fullmatch(place.name.replace("\\", "/").rpartition("/")[2])
    assert match

    def table(*stems: str) -> pd.DataFrame:
        names = [f"{match[1]}{stem}.tsv{ending}" for stem in stems for ending in (".gz", "")]
        files = (place.child("..").child(name) for name in names)
        if (found := next((file for file in files if file.is_file()), None)) is None:
            raise InputError(f"There is no {match[1]}{stems[0]}.tsv beside {place.name}.")
        with open_text(found) as file:
            return pd.read_csv(file, sep="\t", header=None, dtype=object, na_filter=False).map(
                str.strip
            )

    def labels(_: Wanted) -> Labels:
        features = table("features", "genes")
        names = features.get(1, features[0])
        return _labels(table("barcodes")[0], features[0], names, features.get(2))

    return [Candidate("", "X", partial(Market, place), labels)]


def _h5_matrix(tree: Tree, group: Any) -> StoredCsr:
    n_genes, n_cells = map(int, group["shape"][...])
    return StoredCsr(tree.vectors(group, tree.place.name), (n_cells, n_genes), tree.place.name)


def _h5_labels(group: Any, _: Wanted) -> Labels:
    keys = ["genes", "gene_names"]
    if "features" in group:
        keys = ["features/id", "features/name", "features/feature_type"]
    return _labels(*(read_values(group[key]) for key in ["barcodes", *keys]))


def _labels(barcodes: Any, identifiers: Any, symbols: Any, kinds: Any = None) -> Labels:
    """Genes go by their symbols, made unique as scanpy makes them."""
    kinds = pd.Series(EXPRESSION if kinds is None else kinds, range(len(symbols)))
    # Other tools write a chromosome or a biotype in that column.
    is_typed = kinds.str.contains(rf"^{EXPRESSION}$|Capture$|^Peaks$", case=False).any()
    is_gene = kinds.str.lower().isin([EXPRESSION.lower(), ""]).to_numpy() | (not is_typed)
    var = pd.DataFrame({"gene_ids": np.asarray(identifiers, object)[is_gene]})
    var.index = as_names(make_index_unique(as_names(symbols)[is_gene]))
    others = ", ".join(
        f"{count:,} {kind}" for kind, count in kinds[~is_gene].value_counts().items()
    )
    return Labels(
        pd.DataFrame(index=as_names(barcodes)),
        [],
        var,
        columns=np.flatnonzero(is_gene),
        n_columns=len(is_gene),
        note=f"Only {EXPRESSION} features are read, which leaves out {others}." if others else None,
    )
