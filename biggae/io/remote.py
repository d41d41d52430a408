"""Objects on S3 and Google Cloud Storage, through Arrow's file systems and their credentials.

Inputs are copied to a scratch folder, since they are read more than once. Outputs are written
there whole before any byte is sent.
"""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from biggae.errors import BiggaeError, UserError
from biggae.files import without_credentials

CONNECTIONS = 8


def is_remote(given: Any) -> bool:
    return isinstance(given, str) and re.match(r"(s3|gs|gcs)://", given) is not None


def matches(key: str, pattern: str) -> bool:
    """As a glob does on a disk: `*` stays within a folder's name, and `**` is any folders."""
    (name, deeper, rest), (first, more, later) = key.partition("/"), pattern.partition("/")
    if first == "**":
        return not more or matches(key, later) or (bool(deeper) and matches(rest, pattern))
    same = name == first or fnmatchcase(name, first)
    return same and deeper == more and (not more or matches(rest, later))


def _quoted(url: str) -> str:
    """Arrow takes only a well-formed URI. What is percent-encoded already stays so."""
    return quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", url), safe="%/:@?&=+*")


@contextmanager
def _storage(
    url: str, action: str, kind: type[BiggaeError] = UserError
) -> Iterator[tuple[Any, str]]:
    from pyarrow.fs import FileSystem

    try:
        filesystem, path = FileSystem.from_uri(_quoted(url))
    except (OSError, pa.ArrowException):  # whose message would repeat the credentials
        raise UserError(
            f"cannot open {without_credentials(url)}; check the bucket, its region and the "
            "URL's options"
        ) from None
    try:
        yield filesystem, path
    except (OSError, pa.ArrowException) as error:
        raise kind(
            f"cannot {action} {without_credentials(url)}: {error}. Check the credentials and "
            "the connection"
        ) from None


def listing(url: str) -> tuple[str, list[Any]]:
    """The folder that the URL's objects share, and the objects: itself, a folder's or a glob's."""
    from pyarrow.fs import FileSelector

    with _storage(url, "list") as (filesystem, path):
        folder, star, _ = path.partition("*")
        if not star and (found := filesystem.get_file_info(path)).is_file:
            return path.rpartition("/")[0], [found]
        folder = folder.rpartition("/")[0] if star else path
        inside = filesystem.get_file_info(
            FileSelector(folder, allow_not_found=True, recursive=True)
        )
    files = [info for info in inside if info.is_file]
    if star and not any("/_delta_log/" in info.path for info in files):
        files = [info for info in files if matches(info.path, path)]
    elif star:
        raise UserError(
            f"{without_credentials(url)} reaches into a Delta Lake table; name the table's folder"
        )
    if not files:
        raise UserError(f"{without_credentials(url)} does not exist; check the bucket and the key")
    return folder, sorted(files, key=lambda info: info.path)


def download(url: str, scratch: Path) -> Path:
    """A local copy of the object, or a folder of the objects."""
    from pyarrow.fs import copy_files

    (folder, files), target = listing(url), Path(mkdtemp(dir=scratch))
    names = [PurePosixPath(info.path).relative_to(folder) for info in files]
    if any(".." in name.parts for name in names):
        raise UserError(
            f"{without_credentials(url)} holds a key with '..' in it; rename that object"
        )
    with _storage(url, "read") as (filesystem, path), ThreadPoolExecutor(CONNECTIONS) as pool:

        def copy(name: PurePosixPath) -> None:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            copy_files(f"{folder}/{name}", str(target / name), source_filesystem=filesystem)

        list(pool.map(copy, names))
    return target / names[0] if files[0].path == path else target


@contextmanager
def mirrored(url: str, scratch: Path, beside: Callable[[Path], list[Path]]) -> Iterator[Path]:
    """A local stand-in for an output, with what is there now. It is sent if the block succeeds.

    `beside` names its companions, which travel first.
    """
    from pyarrow.fs import FileType, copy_files

    with _storage(url, "read") as (filesystem, path):
        folder, _, name = path.rpartition("/")
        if not folder or filesystem.get_file_info(path).type == FileType.Directory:
            raise UserError(
                f"{without_credentials(url)} is a folder; give the name of a file to write"
            )
        if filesystem.get_file_info(folder.partition("/")[0]).type == FileType.NotFound:
            raise UserError(f"the bucket of {without_credentials(url)} does not exist")
        files = *beside(scratch / name), scratch / name
        places = {file: f"{folder}/{file.name}" for file in files}
        for local, key in places.items():
            if filesystem.get_file_info(key).is_file:
                copy_files(key, str(local), source_filesystem=filesystem)
    yield scratch / name
    # An object appears only when its last part has arrived. One call sends all, so that no signal
    # closes the stream half way. `copy_files` would say nothing of a part that failed.
    with _storage(url, "write", BiggaeError) as (filesystem, _):
        for local in filter(Path.exists, places):
            with pa.memory_map(str(local)) as mapped:
                whole = mapped.read_buffer()
                with filesystem.open_output_stream(places[local], compression=None) as stream:
                    stream.write(whole)
