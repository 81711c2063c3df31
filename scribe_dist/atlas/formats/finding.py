"""Which of a file's matrices holds the counts. Neither a name nor a type proves it: values do."""

import re
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy import sparse

from scribe_dist.atlas.checks import RAW_COUNTS, first_non_count, native
from scribe_dist.atlas.formats.contract import Candidate, Wanted
from scribe_dist.atlas.layouts.contract import Corner, Matrix
from scribe_dist.errors import InputError, check_choice

COUNTS_NAMES = ("counts", "count", "raw_counts", "counts_raw", "raw", "umi", "umis", "umi_counts")
RNA_NAMES = ("rna", "gex", "gene expression", "gene_expression", "table")
DERIVED = re.compile(
    r"layers/((un)?spliced|ambiguous|nascent|mature|spanning|.*(binned|rank|imputed).*)", re.I
)
"""Whole numbers that are parts of the counts, or made from them."""
NOT_RNA = re.compile(r"/(atac|peaks|prot|protein|adt|cite|hto)$", re.I)


class Found(NamedTuple):
    candidate: Candidate
    matrix: Matrix
    reason: str
    others: list[str]
    """What else `layer` could name."""


class Trust(IntEnum):
    """The order of preference among matrices that look alike."""

    COUNTS_LAYER, X, RAW, OTHER_LAYER = range(4)


class Look(NamedTuple):
    candidate: Candidate
    matrix: Matrix
    corner: Corner

    @property
    def trust(self) -> Trust:
        slot = self.candidate.slot
        if slot.startswith("layers/") and _short(self.candidate).lower() in COUNTS_NAMES:
            return Trust.COUNTS_LAYER
        return {"X": Trust.X, "raw/X": Trust.RAW}.get(slot, Trust.OTHER_LAYER)


def find_counts(candidates: list[Candidate], layer: str | None, name: str) -> Found:
    if not candidates:
        raise InputError(f"{name} holds no matrix: there is no X, no raw/X and no layer.")
    by_path = {each.key: each for each in candidates}
    tables = {each.table: each.table for each in candidates if each.table}
    tables = {table.rpartition("/")[2]: table for table in tables} | tables
    if layer in by_path:
        return _named(by_path[layer], candidates)
    table = tables[layer] if layer in tables else _rna_table(candidates, name)
    ours = [each for each in candidates if each.table == table]
    if layer is not None and layer not in tables:
        by_name = {_short(each): each for each in ours[::-1]} | {each.slot: each for each in ours}
        check_choice(f"layer of {name}", layer, sorted({*by_name, *tables}))
        return _named(by_name[layer], ours)
    if ours[0].doubt:
        raise InputError(
            f"{name} is not read unasked: {ours[0].doubt}, or pass layer={ours[0].key!r} "
            "(--layer) to take it as it is."
        )
    if len(ours) == 1:  # every value is checked as it streams
        candidate, matrix, reason = ours[0], ours[0].matrix(), "it is the only matrix"
    else:
        (candidate, matrix, _), reason = _by_values(ours, name)
    if len({each.table for each in candidates}) > 1:
        reason = f"{table} is {'named' if layer else 'the RNA table'}, and there {reason}"
    return Found(candidate, matrix, reason, _others(candidate, ours))


def _named(candidate: Candidate, beside: list[Candidate]) -> Found:
    return Found(candidate, candidate.matrix(), "it was named", _others(candidate, beside))


def _others(candidate: Candidate, beside: list[Candidate]) -> list[str]:
    return [_label(each) for each in beside if each is not candidate]


def _short(candidate: Candidate) -> str:
    return candidate.slot.removeprefix("layers/") if candidate.slot != "raw/X" else "raw"


def _label(candidate: Candidate) -> str:
    is_plain = not candidate.table and _short(candidate) not in ("X", "raw")
    return repr(_short(candidate) if is_plain else candidate.key)


def _rna_table(candidates: list[Candidate], name: str) -> str:
    tables = list(dict.fromkeys(each.table for each in candidates))
    named = [table for table in tables if table.rpartition("/")[2].lower() in RNA_NAMES]
    if len(named) == 1:
        return named[0]
    if len(tables) == 1 and not NOT_RNA.search(tables[0]):
        return tables[0]
    raise InputError(
        f"{name} holds {', '.join(map(repr, tables))}, and no name says which has the RNA counts. "
        "Name it as `layer` (--layer)."
    )


def _by_values(candidates: list[Candidate], name: str) -> tuple[Look, str]:
    looks = [Look(each, matrix := each.matrix(), matrix.corner()) for each in candidates]
    faults = [first_non_count(native(look.corner.entries.values)) for look in looks]
    counts = [
        look for look, fault in zip(looks, faults, strict=True) if not (fault or _is_mask(look))
    ]
    # Its first cells may be Smart-seq estimates, which will be excluded.
    for look in (counts or looks) if candidates[0].is_cellxgene else []:
        if look.trust == Trust.RAW:
            return look, "CELLxGENE keeps the counts there"
    if not counts:
        seen = "; ".join(
            f"in {each.key}, {fault[1]}"
            for each, fault in zip(candidates, faults, strict=True)
            if fault
        )
        raise InputError(
            f"{name} holds no raw counts: {seen}. {RAW_COUNTS} If such values are only in cells or "
            "features that are left out, name the matrix as `layer` (--layer)."
        )
    whole = [look for look in counts if not DERIVED.fullmatch(look.candidate.slot)]
    whole.sort(key=lambda look: look.trust)
    if len(whole) == 1:
        return whole[0], "no other matrix holds the whole counts"
    if whole:
        widest = max(whole, key=lambda look: look.matrix.shape[1])
        if all(_agree(widest, look) for look in whole if look is not widest):
            return widest, "the other matrices of counts agree with it where they were compared"
        if (whole[0].trust, whole[1].trust) == (Trust.COUNTS_LAYER, Trust.OTHER_LAYER):
            return whole[0], "of the layers that hold counts, it is the one named so"
    listed = ", ".join(
        f"{_label(look.candidate)} ({look.matrix.shape[1]:,} genes)" for look in counts
    )
    raise InputError(
        f"It is not evident which matrix of {name} has the counts: whole numbers are in {listed}. "
        "Name the right one as `layer` (--layer)."
    )


def _is_mask(look: Look) -> bool:
    return look.trust == Trust.OTHER_LAYER and look.corner.entries.values.max(initial=0) <= 1


def _agree(widest: Look, other: Look) -> bool:
    """Whether the other is the widest, or some of its genes, wherever both corners reach."""
    columns = np.arange(other.matrix.shape[1])
    if (widest.candidate.slot == "raw/X") != (other.candidate.slot == "raw/X"):
        names, own = (_column_names(look) for look in (widest, other))
        if names != own:
            position = {name: column for column, name in enumerate(names)}
            columns = np.array([position.get(name, -1) for name in own])
    if (columns < 0).any():
        return False
    n_cells = min(widest.corner.shape[0], other.corner.shape[0])
    if _part_ways(widest.matrix, other.matrix, n_cells):
        return False
    shared = np.flatnonzero(columns[: other.corner.shape[1]] < widest.corner.shape[1])
    first = _as_csr(widest.corner)[:n_cells][:, columns[shared]]
    second = _as_csr(other.corner)[:n_cells][:, shared]
    return first.count_nonzero() > 0 and not (first != second).nnz


def _part_ways(first: Matrix, second: Matrix, n_cells: int) -> bool:
    """Whether they store as many entries for the leading cells, but not for all."""
    if first.shape != second.shape:
        return False
    are_alike_n = first.offsets == second.offsets
    return bool(are_alike_n[: n_cells + 1].all() and not are_alike_n.all())


def _column_names(look: Look) -> list[str | None]:
    labels, names = look.candidate.labels(Wanted()), np.full(look.matrix.shape[1], None)
    if (labels.n_columns or len(labels.var)) == len(names):
        names[slice(None) if labels.columns is None else labels.columns] = labels.var.index
    return names.tolist()


def _as_csr(corner: Corner) -> sparse.csr_array:
    cells, genes, values = corner.entries
    inside = (genes >= 0) & (genes < corner.shape[1])  # the stream names a stray index
    entries = values[inside].astype(np.int64), (cells[inside], native(genes[inside]))
    return sparse.csr_array(entries, shape=corner.shape)
