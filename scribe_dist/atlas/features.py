"""What a table of genes says of them: their identifiers, their symbols, and which are not mRNA."""

import re
from itertools import chain

import numpy as np
import pandas as pd

ENSEMBL = r"(?:ENS[A-Z]{0,4}G\d{11}|FBgn\d{7}|WBGene\d{8})"
IDENTIFIER = rf"{ENSEMBL}(\.\d+)?|Y[A-P][LR]\d{{3}}[WC](-[A-Z])?|b\d{{4}}"
IDENTIFIER_COLUMNS = ("gene_ids", "gene_id", "feature_id")
SYMBOL_COLUMNS = r"feature_name|(gene_)?symbols?|gene_names?"
KIND_COLUMNS = ("feature_type", "feature_biotype", "modality")
NOT_MRNA = {
    # The reason: its names in a column of kinds, and patterns in a list of names, one to a line.
    "spike-in": (r"spike.?ins?|ercc", [r"\nERCC[-_.]\d{5}\b", r"\nSIRV\d+\b", r"\ngSpikein_"]),
    "antibody": (r"antibody capture|adt|hto|prot(ein( expression)?)?", ["TotalSeq", r"\|pAbO"]),
    "not mRNA": (
        r"(crispr guide|multiplexing|antigen) capture|custom|peaks|atac",
        [r"\nchr\w+:\d+-"],
    ),
}


def mostly(column: pd.Series, pattern: str) -> bool:
    """A spread of the column is enough to tell what its identifiers look like."""
    spread = column.iloc[:: 1 + len(column) // 300].astype(str)
    return bool(spread.str.fullmatch(pattern).mean() > 0.8)


def identifiers(var: pd.DataFrame) -> pd.Series | None:
    """Stable identifiers, less their versions; a gene's name stands in for a placeholder."""
    texts = [(None, var.index.to_series()), *var.select_dtypes(exclude="number").items()]
    evident = (column for _, column in texts if mostly(column, IDENTIFIER))
    named = (
        c for name, c in var.items() if name in IDENTIFIER_COLUMNS and c.nunique() > 0.8 * len(c)
    )
    if (column := next(chain(evident, named), None)) is None:
        return None
    given = column.astype(object).fillna("").astype(str)
    is_placeholder = (given.duplicated(keep=False) | (given.str.len() <= 2)).to_numpy(copy=True)
    is_placeholder[is_placeholder] = ~given[is_placeholder].str.fullmatch(
        rf"{IDENTIFIER}|\d+"
    ).to_numpy(bool)
    given = given.mask(is_placeholder, var.index)
    if given.iloc[:: 1 + len(given) // 300].str.match(rf"{ENSEMBL}\.").any():
        return given.str.replace(rf"^({ENSEMBL})\.\d+", r"\1", regex=True)
    return given


def symbols(var: pd.DataFrame) -> pd.Series | pd.Index | None:
    if not mostly(var.index.to_series(), IDENTIFIER):
        return var.index
    named = (c for name, c in var.items() if re.fullmatch(SYMBOL_COLUMNS, str(name), re.I))
    return next(
        (c.astype(object).mask(c.isna().to_numpy(), var.index).astype(str) for c in named), None
    )


def not_mrna(var: pd.DataFrame) -> np.ndarray:
    """Why each feature is no mRNA; empty where it is."""
    reason_g, symbol = np.full(len(var), "", object), symbols(var)
    kinds = [c.astype("category") for name, c in var.items() if str(name).startswith(KIND_COLUMNS)]
    columns = [var.index] if symbol is None or symbol is var.index else [var.index, symbol]
    lists = [each.to_numpy(object).tolist() for each in columns]
    for reason, (kind, patterns) in NOT_MRNA.items():
        for names in lists:
            reason_g[_lines_with(patterns, names)] = reason
        for column in kinds:
            levels = [each for each in column.cat.categories if re.fullmatch(kind, str(each), re.I)]
            reason_g[column.isin(levels)] = reason
    return reason_g


def _lines_with(patterns: list[str], names: list[str]) -> np.ndarray:
    """One search of the whole list is ten times as fast as one of each name."""
    text = "\n".join(["", *names])
    hits = [match.start() for pattern in patterns for match in re.finditer(pattern, text)]
    ends = np.cumsum([len(name) + 1 for name in names] if hits else [])
    return np.searchsorted(ends, hits, side="right")
