"""Tell a file's format by its content, and list its matrices."""

from collections.abc import Iterator
from contextlib import contextmanager

import zarr

from scribe_dist.atlas.formats.annotated import annotated_candidates
from scribe_dist.atlas.formats.cellranger import MATRIX_NAME, h5_candidates, mtx_candidates
from scribe_dist.atlas.formats.contract import Candidate
from scribe_dist.atlas.formats.trees import Tree
from scribe_dist.atlas.storage.hdf5_arrays import open_hdf5
from scribe_dist.atlas.storage.places import LocalPlace, Place, reading
from scribe_dist.atlas.storage.zips import ROOT_MARKS, Archive
from scribe_dist.errors import InputError

FILE_ENDINGS = (".h5ad", ".h5mu", ".h5", ".zip", ".mtx", ".gz")
HDF5, ZIP, GZIP = b"\x89HDF\r\n\x1a\n", b"PK\x03\x04", b"\x1f\x8b"
FORMATS = (
    "Pass a Zarr store or its zip, an h5ad or h5mu file, Cell Ranger's h5 file or matrix folder, "
    "or a glob of them such as 'samples/*.h5ad'."
)


@contextmanager
def candidates_at(place: Place, layer: str | None) -> Iterator[list[Candidate]]:
    """Their matrices and labels can be read inside the block."""
    with reading(place):
        # A web server answers for a folder as for a file, so folders are tried first.
        may_be_file = isinstance(place, LocalPlace) or place.name.endswith(FILE_ENDINGS)
        is_file = may_be_file and place.is_file()
        if not is_file and any(place.child(mark).is_file() for mark in ROOT_MARKS):
            yield annotated_candidates(_zarr_tree(place), layer)
        elif matrix := _matrix_market(place, is_file):
            yield mtx_candidates(matrix)
        elif (head := _head(place, is_file)).startswith(ZIP):
            yield annotated_candidates(_zarr_tree(Archive.at(place)), layer)
        elif any(head.startswith(HDF5, after_user_block) for after_user_block in (0, 512, 1024)):
            with open_hdf5(place) as root:
                tree = Tree(root, place)
                yield annotated_candidates(tree, layer) or h5_candidates(tree)
        elif head.startswith(GZIP):
            raise InputError(
                f"{place.name} is compressed whole, and cannot be streamed. Gunzip it."
            )
        else:
            raise InputError(f"{place.name} is not an AnnData or a Cell Ranger matrix. {FORMATS}")


def _zarr_tree(home: Place | Archive) -> Tree:
    store, path = home.zarr_root()
    # Consolidated metadata can outlive its arrays, so it serves only where requests are slow.
    is_near = isinstance(home, Archive | LocalPlace)
    root = zarr.open_group(store, path=path, mode="r", use_consolidated=False if is_near else None)
    return Tree(root, home)


def _matrix_market(place: Place, is_file: bool) -> Place | None:
    if is_file:
        return place if MATRIX_NAME.fullmatch(place.name) else None
    names = place.names() or ["matrix.mtx.gz", "matrix.mtx"]
    matches = [match for name in names if (match := MATRIX_NAME.fullmatch(name))]
    if len({match[1] for match in matches}) > 1:
        raise InputError(
            f"{place.name} holds several matrices. Name one, or take them all as "
            f"'{place.name}/*matrix.mtx{matches[0][2] or ''}'."
        )
    return next((file for match in matches if (file := place.child(match[0])).is_file()), None)


def _head(place: Place, is_file: bool) -> bytes:
    if is_file or place.is_file():
        with place.open() as file:
            return file.read(2048)
    if not isinstance(place, LocalPlace) and not place.names():
        hint = FORMATS if place.can_list else "On a web server, give each full address, not a glob."
        raise InputError(f"{place.name} does not exist. {hint}")
    return b""
