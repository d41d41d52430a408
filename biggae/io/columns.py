"""Which columns hold the ids, by the names that people give them."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from biggae.config import TableSettings
from biggae.errors import UserError
from biggae.io.source import NUMBER, Source, is_text

END_NAMES = [
    ("src", "dst"),
    ("source", "target"),
    ("from", "to"),
    ("start", "end"),
    ("source", "destination"),
    ("source", "dest"),
    ("src", "dest"),
    ("src", "tgt"),
    ("src", "trg"),
    ("src", "target"),
    ("head", "tail"),
    ("user", "item"),
]
NODE_NAMES = ("id", "node", "nodes", "vertex")
ATTRIBUTE_NAMES = re.compile(
    r"(combined|edge)?(weight|score|rating|count|value|confidence|time|timestamp|date|ts|type"
    r"|label|relation|interaction|year)|id|index(level\d)?|unnamed\d+|"
)


def plain_name(name: str) -> str:
    """`:START_ID(User)`, `FromNodeId` and `source_id` become `start`, `from` and `source`."""
    name = re.sub(r"^.*:(?=(start_|end_)?id\b)|\(.*\)$", "", name.casefold())
    name = re.sub(r"[\W_]", "", name)
    return re.sub(r"(?<=.)(node)?(id)?$", "", name, count=1)


def known_ends(names: Sequence[str]) -> tuple[str, str] | None:
    """The usual pair of names, if it is among `names` exactly once."""
    plain = [plain_name(name) for name in names]
    for src, dst in END_NAMES:
        if plain.count(src) == plain.count(dst) == 1:
            return names[plain.index(src)], names[plain.index(dst)]
    return None


def numbered_ends(names: Sequence[str]) -> tuple[str, str] | None:
    """The only pair like `protein1, protein2` or `gene_a, gene_b`, if there is just one."""
    by_case = {name.casefold(): name for name in names}
    pairs = [
        (name, by_case[key[:-1] + second])
        for key, name in by_case.items()
        for first, second in ("12", "ab")
        if re.search(rf"[^\W\d]\D*{first}$", key) and key[:-1] + second in by_case
    ]
    return pairs[0] if len(pairs) == 1 else None


def known_id(names: Sequence[str]) -> str | None:
    plain = [plain_name(name) for name in names]
    return next((names[plain.index(known)] for known in NODE_NAMES if known in plain), None)


def end_columns(source: Source, settings: TableSettings, used: Sequence[str]) -> tuple[str, str]:
    """The two id columns of an edge list. `used` are the columns that hold something else."""
    src = source.require(settings.src, "--src") if settings.src else None
    dst = source.require(settings.dst, "--dst") if settings.dst else None
    if not (src and dst):
        guess = _guess_ends(source, [name for name in source.columns if name not in used])
        if guess is None or (src or dst) not in (None, *guess):
            problem = "which two columns hold the ids; name them with --src and --dst"
            if len(source.columns) < 2:
                problem = "two columns of ids in it; if it has them, give the separator with --sep"
            raise UserError(f"{source.name}: cannot tell {problem}. It begins:\n{source.preview()}")
        src, dst = guess[::-1] if src == guess[1] or dst == guess[0] else guess
    if src == dst:
        raise UserError(f"--src and --dst both name column {src!r} of {source.name}")
    return src, dst


def _guess_ends(source: Source, free: list[str]) -> tuple[str, str] | None:
    if found := known_ends(free):
        return found
    if len(free) == 2:
        return free[0], free[1]
    if source.named:
        rest = [name for name in free if not ATTRIBUTE_NAMES.fullmatch(plain_name(name))]
        return (rest[0], rest[1]) if len(rest) == 2 else numbered_ends(free)
    if len(free) < 2:
        return None
    first, second, *others = (source.head.column(name) for name in free)
    if len(others) == 1 and set(second.to_pylist()) <= {"pp", "pd", "pr", "rc", "cr", "gl", "pm"}:
        return free[0], free[2]  # Cytoscape's interaction types
    # SNAP and KONECT put the ids first, then a weight and a time. NetworkX adds "{}".
    if len(others) <= 2 and not _counts_rows(first, second) and all(map(_is_attribute, others)):
        return free[0], free[1]
    return None


def _is_attribute(column: pa.Array) -> bool:
    pattern = rf"{NUMBER}|^(\{{\}})?$|^\d{{4}}-\d\d-\d\d"
    return is_text(column.type) and pc.all(pc.match_substring_regex(column, pattern)).as_py()


def _counts_rows(first: pa.Array, second: pa.Array) -> bool:
    """Whether `first` looks like a row number, rather than the start of a path."""
    values = first.to_pylist()
    counts = any(values == [str(start + row) for row in range(len(values))] for start in (0, 1))
    return counts and len(values) >= 8 and values[1:] != second.to_pylist()[:-1]


def id_column(source: Source, aliases: Sequence[str | None] = ()) -> str:
    """The id column of a node table. `aliases` are the edge list's names for it."""
    if not source.named or len(source.columns) == 1:
        return source.columns[0]
    found = known_id(source.columns) or next((a for a in aliases if a in source.columns), None)
    if found is None:
        raise UserError(
            f"{source.name} has no column 'id'; give that name to the column of node ids. "
            f"It begins:\n{source.preview()}"
        )
    return found
