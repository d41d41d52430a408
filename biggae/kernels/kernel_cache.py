"""Numba's cache on disk, such that nothing which befalls it costs more than a recompilation."""

import hashlib
import pickle
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def _digest_of_helpers() -> str:
    """Numba watches a kernel's own file alone, but helpers and constants come from its folder."""
    package = Path(__file__).parent.parent
    files = (path for folder in ("kernels", "rerank") for path in (package / folder).glob("*.py"))
    return _digest(*map(Path.read_bytes, sorted(files)))


_HELPERS = _digest_of_helpers()  # now, since the files may change while this code runs


class KernelCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = repr(self._impl.locator.get_source_stamp())
        version = _digest(_HELPERS.encode(), stamp.encode())
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base, version)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba's own first imports all that its compiler knows, for a third of a second."""
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # as on a full disk
            super().save_overload(sig, data)


class _Files:
    """An index for each signature. In a shared one, two ranks may both take one data file."""

    def __init__(self, folder: Path, kernel: str, version: str) -> None:
        self._folder, self._kernel, self._version = folder, kernel, version

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # unpickling a damaged file may raise anything
            checksum, code = self._file(key).load(key)
            return pickle.loads(code) if checksum == zlib.crc32(code) else None
        return None

    def save(self, key: Any, data: Any) -> None:
        for path in self._folder.glob(f"{self._kernel}.*.nb[ic]"):
            if self._version not in path.name:
                path.unlink(missing_ok=True)
        file, code = self._file(key), dumps(data)
        file.flush()  # in case its index is damaged
        file.save(key, (zlib.crc32(code), code))

    def _file(self, key: Any) -> IndexDataCacheFile:
        name = f"{self._kernel}.{self._version}.{_digest(repr(key).encode())}"
        return IndexDataCacheFile(str(self._folder), name, self._version)
