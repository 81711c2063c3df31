"""What a table of genes says of them: their identifiers, their symbols, and which are not mRNA."""

import numpy as np
import pandas as pd

ENSEMBL = r"(?:ENS[A-Z]{0,4}G\d{11}|FBgn\d{7}|WBGene\d{8})"
IDENTIFIER = rf"{ENSEMBL}(\.\d+)?|Y[A-P][LR]\d{{3}}[WC](-[A-Z])?|b\d{{4}}"
IDENTIFIER_COLUMNS = ("gene_ids", "gene_id", "feature_id")
SYMBOL_COLUMNS = (
    "feature_name",
    "symbol",
    "gene_symbol",
    "gene_symbols",
    "gene_name",
    "gene_names",
)
KIND_COLUMNS = ("feature_type", "feature_biotype", "modality")
NOT_MRNA = {
    # The reason: its names in a column of kinds, and the names of such features.
    "spike-in": (r"spike.?ins?|ercc", r"ERCC[-_.]\d{5}$|SIRV\d+$|gSpikein_"),
    "antibody": (r"antibody capture|adt|hto|prot(ein( expression)?)?", r".*(TotalSeq|\|pAbO)"),
    "not mRNA": (
        r"(crispr guide|multiplexing|antigen) capture|custom|peaks|atac",
        r"chr\w+:\d+-\d",
    ),
}


def _text_columns(var: pd.DataFrame) -> list[pd.Series]:
    """The index first."""
    return [var.index.to_series(), *(var[name] for name in var.select_dtypes(exclude="number"))]


def mostly(column: pd.Series, pattern: str) -> bool:
    """A spread of the column is enough to tell what its identifiers look like."""
    spread = column.iloc[:: 1 + len(column) // 300].astype(str)
    return bool(spread.str.fullmatch(pattern).mean() > 0.8)


def identifiers(var: pd.DataFrame) -> pd.Series | None:
    """Stable identifiers, less their versions, which change between annotations."""
    for column in _text_columns(var):
        if mostly(column, IDENTIFIER):
            given = column.astype(object).where(column.notna(), var.index).astype(str)
            if given.iloc[:: 1 + len(given) // 300].str.contains(".", regex=False).any():
                return given.str.replace(rf"^({ENSEMBL})\.\d+", r"\1", regex=True)
            return given
    named = (var[name].astype(str) for name in IDENTIFIER_COLUMNS if name in var)
    return next((column for column in named if column.nunique() > 0.9 * len(column)), None)


def symbols(var: pd.DataFrame) -> pd.Series | None:
    if not mostly(var.index.to_series(), IDENTIFIER):
        return var.index.to_series()
    named = (var[name] for name in var if str(name).lower() in SYMBOL_COLUMNS)
    return next((column.astype(str) for column in named), None)


def not_mrna(var: pd.DataFrame) -> np.ndarray:
    """Why each feature is no mRNA; empty where it is."""
    reason_g = np.full(len(var), "", object)
    kinds = [var[name].astype("category") for name in var if str(name).startswith(KIND_COLUMNS)]
    is_suspect_g = var.index.str.match("|".join(names for _, names in NOT_MRNA.values()))
    for reason, (kind, names) in NOT_MRNA.items():
        suspects = np.flatnonzero(is_suspect_g)
        reason_g[suspects[var.index[suspects].str.match(names)]] = reason
        for column in kinds:
            levels = column.cat.categories
            reason_g[column.isin(levels[levels.astype(str).str.fullmatch(kind, case=False)])] = (
                reason
            )
    return reason_g
