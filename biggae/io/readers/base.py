"""What a reader is given, and how it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.config import TableSettings
from biggae.errors import UserError
from biggae.io.dialect import Recogniser
from biggae.io.source import MAX_NODES
from biggae.io.text import BLOCK, text_blocks

PLAUSIBLE_NODES, NODES_PER_EDGE = 10_000_000, 50


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # for messages
    scratch: Path
    settings: TableSettings
    known: Recogniser
    holds: str = "edges"  # or "nodes"
    bipartite: bool = False
    directed: bool = False

    def stream(self) -> Any:
        """Its bytes, decompressed."""
        return pa.input_stream(str(self.path))

    def text(self) -> str:
        blocks = text_blocks(self.path, self.name, self.settings.encoding, BLOCK)
        return "".join(block for _, block in blocks)


@contextmanager
def reading(name: str, form: str) -> Iterator[None]:
    """Around a library's reader, which may raise anything on a broken file."""
    try:
        yield
    except (UserError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise UserError(
            f"{name} is not a whole {form} file ({error!s:.300}); save it again"
        ) from None


def from_extra(module: str, extra: str, name: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UserError(f"reading {name} needs {module}; install biggae's {extra} extra") from None


def numbered_nodes(count: int, first: int, edges: int, name: str) -> pa.Array:
    """The ids of nodes that a file only counts. A wrong count must not fill the memory."""
    if count > (limit := min(MAX_NODES, max(PLAUSIBLE_NODES, NODES_PER_EDGE * edges))):
        raise UserError(
            f"{name} declares {count:,} nodes; for its {edges:,} edges the limit is {limit:,}"
        )
    return pa.array(np.arange(count) + first)
