"""A Matrix Market file of genes x cells, as Cell Ranger writes it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import BinaryIO

import numpy as np
from isal import igzip
from scipy.io import mmread

from scribe_dist.atlas.checks import REWRITE, check_shape
from scribe_dist.atlas.layouts.contract import Entries
from scribe_dist.atlas.layouts.transposed import Transposed
from scribe_dist.atlas.storage.places import Place, reading
from scribe_dist.errors import InputError

SLAB_BYTES = 2**25


@contextmanager
def open_text(place: Place) -> Iterator[BinaryIO]:
    with reading(place), place.open() as file:
        yield igzip.open(file) if place.name.endswith(".gz") else file


class Market(Transposed):
    def __init__(self, place: Place) -> None:
        with open_text(place) as file:
            n_genes, n_cells, nonzeros = _sizes(file, place)
        check_shape((n_cells, n_genes), place.name)
        super().__init__((n_cells, n_genes), Text(place), nonzeros)
        self.offsets = np.linspace(0, nonzeros, n_cells + 1).astype(np.int64)


@dataclass(frozen=True)
class Text:
    place: Place

    def slabs(self, first: int) -> Iterator[Entries]:
        """scipy reads only whole files, so each run of lines gets a header of its own."""
        with open_text(self.place) as file:
            n_genes, n_cells, declared = _sizes(file, self.place)
            found = 0
            for number in count():
                text = file.read(SLAB_BYTES) + file.readline()
                if number and not text:
                    break
                lines = text.strip()
                found += (n_lines := lines.count(b"\n") + bool(lines))
                if number >= first:
                    # As real numbers whatever the file says, so that a fraction is seen, not cut.
                    head = f"%%MatrixMarket matrix coordinate real general\n{n_genes} {n_cells} "
                    slab = mmread(
                        io.BytesIO(f"{head}{n_lines}\n".encode() + lines + b"\n"), spmatrix=False
                    )
                    yield Entries(slab.col, slab.row, slab.data)
        if found != declared:
            raise InputError(
                f"{self.place.name} declares {declared:,} entries and has {found:,}. {REWRITE}"
            )


def _sizes(file: BinaryIO, place: Place) -> tuple[int, int, int]:
    banner = file.readline(200).lower().split()
    if banner[1:3] != [b"matrix", b"coordinate"] or banner[3:] not in (
        [kind, b"general"] for kind in (b"integer", b"real", b"unsigned-integer", b"double")
    ):
        raise InputError(
            f"{place.name} must begin with '%%MatrixMarket matrix coordinate integer general'."
        )
    line = next((line for line in file if line.strip() and not line.startswith(b"%")), b"")
    n_genes, n_cells, nonzeros = map(int, line.split())
    return n_genes, n_cells, nonzeros
