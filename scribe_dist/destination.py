"""Where a store is written: checked before the work starts, and filled atomically."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import zarr

from scribe_dist.errors import InputError

KIND = "scribe_dist_kind"
"""The root attribute that marks a store as written by this package."""


def check_destination(
    out: str | os.PathLike[str], overwrite: bool, sources: Iterable[str | None] = ()
) -> Path:
    """Return the absolute path of `out`, if writing there can lose nothing unasked."""
    if not isinstance(out, str | os.PathLike) or "://" in str(out):
        raise InputError("The output must be a local path.")
    path = Path(out).expanduser().resolve()
    for source in (Path(each).resolve() for each in sources if each):
        if path.is_relative_to(source) or source.is_relative_to(path):
            raise InputError(f"{path} overlaps the input {source}. Choose an output outside it.")
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        if not _is_ours(path):
            raise InputError(
                f"{path} exists and scribe-dist did not write it, so it is never replaced. "
                "Choose another path."
            )
        if not overwrite:
            raise InputError(
                f"{path} exists. Choose another path, or pass overwrite=True (--overwrite)."
            )
    parent = next(folder for folder in path.parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: {parent} is not a writable folder.")
    return path


@contextmanager
def staged(out: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yield a path to fill, which becomes `out` only if the block finishes."""
    path = check_destination(out, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    previous = draft.with_suffix(".previous")
    try:
        yield draft
        check_destination(path, overwrite)  # another writer may have finished first
        if path.exists():
            path.rename(previous)
        draft.rename(path)
    finally:
        if previous.exists() and not path.exists():
            previous.rename(path)
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)


def _is_ours(path: Path) -> bool:
    return (path / "zarr.json").is_file() and KIND in zarr.open(path, mode="r").attrs
