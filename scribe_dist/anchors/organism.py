"""What is known of each organism, and which one the data say they come from."""

from typing import NamedTuple

import pandas as pd


class Organism(NamedTuple):
    total_mrna: float
    """M₀, the mRNA molecules in a typical whole cell."""
    least_genes: int
    """Fewer genes than this cannot be the whole transcriptome."""
    names: tuple[str, ...]
    identifier: str
    """A pattern for the organism's gene identifiers."""
    marker: str | None = None
    """A pattern for gene symbols that no other organism's annotation uses."""


ORGANISMS = {
    "human": Organism(
        200_000,
        8_000,
        ("homo sapiens", "ncbitaxon:9606"),
        r"ENSG\d{11}(\.\d+)?",
        r"HLA-([ABCEF]|D[MOPQR][AB]\d?)",
    ),
    "mouse": Organism(
        200_000,
        8_000,
        ("mus musculus", "ncbitaxon:10090"),
        r"ENSMUSG\d{11}(\.\d+)?",
        r"H2-(K1|D1|Aa|Ab1|Eb1|T23)|\w\d{6}[A-Z]\d\dRik",
    ),
    "yeast": Organism(
        60_000,
        4_000,
        ("saccharomyces cerevisiae", "ncbitaxon:4932", "ncbitaxon:559292"),
        r"Y[A-P][LR]\d{3}[WC](-[A-Z])?",
    ),
    "ecoli": Organism(
        3_000,
        3_000,
        ("escherichia coli", "e. coli", "ncbitaxon:562", "ncbitaxon:511145"),
        r"b\d{4}",
    ),
}
LEAST_MARKERS = 3
OTHER_ENSEMBL = r"(ENS[A-Z]{3,4}G\d{11}|FBgn\d{7}|WBGene\d{8})(\.\d+)?"


class Evidence(NamedTuple):
    organism: str | None
    reason: str


def organism_named(name: str) -> str | None:
    """The key in `ORGANISMS` for a common name, a Latin name or an NCBI taxon."""
    spelled = name.strip().lower().replace("_", " ")
    return next((key for key, known in ORGANISMS.items() if spelled in (key, *known.names)), None)


def read_organism(declared: list[str], var: pd.DataFrame) -> Evidence:
    """Take the strongest evidence there is: the file's word, gene identifiers, then symbols."""
    if declared:
        found = {organism_named(name) for name in declared}
        reason = f"the file declares {', '.join(declared)}"
        return Evidence(found.pop() if len(found) == 1 else None, reason)

    # A spread of each text column is enough to tell what its identifiers look like.
    columns = [var.index.to_series(), *(var[name] for name in var.select_dtypes(exclude="number"))]
    spread = [column.iloc[:: 1 + len(var) // 1000].astype(str) for column in columns]

    def mostly(pattern: str) -> bool:
        return any(column.str.fullmatch(pattern).mean() > 0.8 for column in spread)

    for key, known in ORGANISMS.items():
        if mostly(known.identifier):
            return Evidence(key, f"the gene identifiers are {key}")
    if mostly(OTHER_ENSEMBL):
        return Evidence(None, "the gene identifiers are of an organism with no known total mRNA")

    symbols = pd.concat(columns).drop_duplicates().astype(str)
    marked = [
        key
        for key, known in ORGANISMS.items()
        if known.marker and symbols.str.fullmatch(known.marker).sum() >= LEAST_MARKERS
    ]
    if len(marked) == 1:
        return Evidence(marked[0], f"the gene symbols are {marked[0]}")
    return Evidence(None, "no single organism is evident in the data")
