"""Where a file or a folder is: on this machine, in an object store, or on a web server."""

import base64
import glob
import os
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

import obstore
from fsspec.spec import AbstractBufferedFile
from isal import isal_zlib
from obstore.exceptions import BaseError
from obstore.store import GCSStore, HTTPStore, S3Store
from zarr.abc.store import Store
from zarr.storage import LocalStore, ObjectStore

from scribe_dist.errors import InputError, without_credentials

BUCKET_STORES: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "gcs": GCSStore}
WEB = ("http", "https")
FSSPEC_NAMES = {
    "anon": "skip_signature",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "endpoint_url": "endpoint",
    "region_name": "region",
}
RETRIES: Any = {"max_retries": 7, "retry_timeout": timedelta(minutes=3)}
PATIENCE = {"timeout": timedelta(minutes=10), "read_timeout": timedelta(minutes=1)}
DECODING_ERRORS = ValueError, KeyError, EOFError, struct.error, zlib.error, isal_zlib.error
FAILURES: Any = (BaseError, OSError, RuntimeError, *DECODING_ERRORS)
PAGE_BYTES, PAGES_KEPT = 2**18, 64


@dataclass(frozen=True)
class LocalPlace:
    name: str
    can_list = True

    @classmethod
    def at(cls, path: str | Path) -> "LocalPlace":
        """A link keeps its own name and folder: those say what it is, and what belongs with it."""
        path = Path(path)
        return cls(str(path.resolve() if path.name == ".." else path.parent.resolve() / path.name))

    def child(self, name: str) -> "LocalPlace":
        return LocalPlace(str(Path(self.name).parent if name == ".." else Path(self.name, name)))

    def names(self) -> list[str]:
        return sorted(path.name for path in Path(self.name).glob("*"))

    def is_file(self) -> bool:
        return Path(self.name).is_file()

    def open(self) -> BinaryIO:
        return Path(self.name).open("rb")

    def read_ranges(self, starts: Sequence[int], lengths: Sequence[int]) -> Iterator[bytes]:
        with self.open() as file:
            for start, length in zip(starts, lengths, strict=True):
                file.seek(start)
                yield file.read(length)

    def zarr_root(self) -> tuple[Store, str]:
        return LocalStore(self.name, read_only=True), ""

    def redact(self, text: str) -> str:
        return text


@dataclass(frozen=True)
class RemotePlace:
    """Credentials are in `query` and `options` alone, which no message and no result shows."""

    origin: str
    key: str
    query: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False, compare=False)

    @property
    def name(self) -> str:
        return f"{self.origin}/{self.key}"

    @property
    def can_list(self) -> bool:
        return not self.origin.startswith(WEB)

    @property
    def usual_fault(self) -> str:
        return "a public bucket needs anon=True" if self.can_list else "it must serve byte ranges"

    def child(self, name: str) -> "RemotePlace":
        key = self.key.rpartition("/")[0] if name == ".." else f"{self.key}/{name}".lstrip("/")
        return replace(self, key=key)

    def names(self) -> list[str]:
        if not self.can_list:
            return []
        listing = obstore.list_with_delimiter(self._client, self.key or None)
        paths = [*listing["common_prefixes"], *(each["path"] for each in listing["objects"])]
        return sorted({path.rpartition("/")[2] for path in paths if path != self.key})

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return obstore.head(self._client, self.key) is not None
        return False

    def open(self) -> BinaryIO:
        # By GET, since a signed link allows no other request.
        size = obstore.get(self._client, self.key, options={"range": (0, 1)}).meta["size"]
        pages = {"cache_type": "blockcache", "cache_options": {"maxblocks": PAGES_KEPT}}
        return _RemoteFile(self, self.name, block_size=PAGE_BYTES, size=size, **pages)

    def read_ranges(self, starts: Sequence[int], lengths: Sequence[int]) -> Iterator[bytes]:
        return map(
            bytes, obstore.get_ranges(self._client, self.key, starts=starts, lengths=lengths)
        )

    def zarr_root(self) -> tuple[Store, str]:
        return ObjectStore(self._client, read_only=True), self.key

    def redact(self, text: str) -> str:
        """A server's own words go too: they can repeat a key from the environment."""
        text = without_credentials(text.partition("\n")[0].partition("<")[0])
        text = text.replace(self.query, "") if self.query else text
        for secret in _texts(self.options):
            text = text.replace(secret, "***")
        return text

    @cached_property
    def _client(self) -> Any:
        config = {**self.options, **self.options.get("client_kwargs", {})}
        config = {FSSPEC_NAMES.get(name, name): value for name, value in config.items()}
        config.pop("client_kwargs", None)
        connection = {"allow_http": True, **PATIENCE, **config.pop("client_options", {})}
        if headers := config.pop("headers", None):
            connection["default_headers"] = dict(headers)
        settings: Any = {"client_options": connection, "retry_config": RETRIES}
        scheme, _, bucket = self.origin.partition("://")
        if config and scheme in WEB:
            raise InputError(
                f"Unknown storage option {next(iter(config))!r} for {self.name}. A web server "
                "takes headers and client_options."
            )
        try:
            if scheme in WEB:
                return HTTPStore(f"{self.origin}/?{self.query}".rstrip("?"), **settings)
            return BUCKET_STORES[scheme](bucket, **settings, **config)
        except TypeError as error:
            raise InputError(
                f"A storage option has the wrong type: {self.redact(str(error))}"
            ) from None


Place = LocalPlace | RemotePlace


class _RemoteFile(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        length = min(end, self.size) - start
        return next(self.fs.read_ranges([start], [length])) if length > 0 else b""


@contextmanager
def reading(place: Place, what: str = "") -> Iterator[None]:
    """Give any failure of the storage or of a decoder as one message, free of credentials."""
    try:
        yield
    except InputError:
        raise
    except FAILURES as error:
        mend = "Copy it again, or write it anew from its source."
        if isinstance(error, BaseError) and isinstance(place, RemotePlace):
            mend = f"Check the address and storage_options; {place.usual_fault}."
        elif isinstance(error, FileNotFoundError | PermissionError):
            mend = "It must be whole, and readable at that path from here and from every worker."
        cause = place.redact(str(error)).rstrip(". :")
        raise InputError(f"Cannot {what or f'read {place.name}'}: {cause}. {mend}") from None


def places_at(address: str | os.PathLike[str], options: Mapping[str, Any]) -> list[Place]:
    """The one place at a path or URL, or all that match it as a glob."""
    text, options = os.fspath(address).removeprefix("file://"), _tidied(options)
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme in WEB:
        return [_on_the_web(text, options)]
    if is_url and (scheme not in BUCKET_STORES or "@" in rest.partition("/")[0]):
        raise InputError(
            f"Cannot read this {scheme}:// address. Use s3://bucket/key, gs://bucket/key or "
            "https://, and give credentials in storage_options."
        )
    found: list[Place]
    if is_url:
        bucket, *steps = rest.rstrip("/").split("/")
        found = [RemotePlace(f"{scheme}://{bucket}", "", "", options)]
        if "**" in steps:
            raise InputError("A glob in a bucket takes * for each level, and no **.")
        for depth, step in enumerate(steps, 1):
            is_wild = glob.has_magic("/".join(steps[:depth]))
            found = [
                place.child(name)
                for place in found
                for name in (_matching(place, step) if is_wild else [step])
            ]
    else:
        path = Path(text).expanduser()
        matches = [path] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        found = [LocalPlace.at(match) for match in matches]
    if not found:
        fault = "matches nothing" if glob.has_magic(text) else "does not exist"
        raise InputError(
            f"{without_credentials(text)} {fault}. Pass the path of a file or store of counts."
        )
    return found


def _matching(folder: Place, pattern: str) -> list[str]:
    with reading(folder):
        return [name for name in folder.names() if name == pattern or fnmatchcase(name, pattern)]


def _on_the_web(url: str, options: Mapping[str, Any]) -> RemotePlace:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    if login:
        basic = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        options = {**options, "headers": {"Authorization": basic, **options.get("headers", {})}}
    key = unquote(parts.path).strip("/")
    return RemotePlace(f"{parts.scheme}://{host}", key, parts.query, options)


def _tidied(options: Mapping[str, Any]) -> dict[str, Any]:
    """Unset variables give None, and a key read from a file ends in a line break."""
    tidied = {name: value for name, value in options.items() if value is not None}
    for name, value in tidied.items():
        if isinstance(value, Mapping):
            tidied[name] = _tidied(value)
        elif isinstance(value, str):
            tidied[name] = value.strip()
    return tidied


def _texts(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts(value)
        elif isinstance(value, str) and len(value) > 3 and not re.search("endpoint|region", name):
            yield value
