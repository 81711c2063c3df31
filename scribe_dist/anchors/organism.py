"""What is known of each organism, and which one the data say they come from."""

from typing import NamedTuple

import pandas as pd

from scribe_dist.atlas.features import ENSEMBL, mostly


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
        ("homo sapiens", "hsapiens", "h. sapiens", "ncbitaxon:9606"),
        r"ENSG\d{11}(\.\d+)?",
        r"HLA-([ABCEF]|D[MOPQR][AB]\d?)",
    ),
    "mouse": Organism(
        200_000,
        8_000,
        ("mus musculus", "mmusculus", "m. musculus", "ncbitaxon:10090"),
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

    columns = [var.index.to_series(), *(var[name] for name in ("gene_id", "symbol") if name in var)]
    for key, known in ORGANISMS.items():
        if any(mostly(column, known.identifier) for column in columns):
            return Evidence(key, f"the gene identifiers are {key}")
    if any(mostly(column, rf"{ENSEMBL}(\.\d+)?") for column in columns):
        return Evidence(
            None, "the gene identifiers are not of one organism with a known total mRNA"
        )

    symbols = var.get("symbol", columns[0]).drop_duplicates().astype(str)
    marked = [
        key
        for key, known in ORGANISMS.items()
        if known.marker and symbols.str.fullmatch(known.marker).sum() >= LEAST_MARKERS
    ]
    if len(marked) == 1:
        return Evidence(marked[0], f"the gene symbols are {marked[0]}")
    return Evidence(None, "no single organism is evident in the data")
