"""Which columns hold the ids, by the names that people give them."""

import re
from collections.abc import Sequence
from itertools import pairwise
from shlex import quote

import pyarrow as pa
import pyarrow.compute as pc

from biggae.config import TableSettings
from biggae.errors import UserError
from biggae.io.source import DATE, GROUPED_NUMBER, NUMBER, TYPE_SUFFIX, Source, is_text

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
    name = re.sub(rf"^.*:(?=(start_|end_)?id\b)|\(.*\)$|{TYPE_SUFFIX}", "", name.casefold())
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
        free = [name for name in source.columns if name not in used]
        readings = _readings(source, free)
        fitting = [ends for ends in readings if (src or dst) in (None, *ends)]
        if len(fitting) != 1:
            raise UserError(
                f"{source.name}: {_doubt(source, free, readings)}. It begins:\n{source.preview()}"
            )
        (guess,) = fitting
        src, dst = guess[::-1] if src == guess[1] or dst == guess[0] else guess
    if src == dst:
        raise UserError(f"--src and --dst both name column {src!r} of {source.name}")
    return src, dst


def _doubt(source: Source, free: list[str], readings: list[tuple[str, str]]) -> str:
    if len(free) < 2:
        return "cannot tell two columns of ids in it; if it has them, give the separator with --sep"
    flags = [f"--src {quote(a)} --dst {quote(b)}" for a, b in readings or [(free[0], free[1])]]
    doubt = (
        f"cannot tell which two columns hold the ids; give {', or else '.join(flags)}, or other "
        "names or positions to --src and --dst"
    )
    if source.untyped and not readings:
        doubt += ". For an adjacency matrix or list, give --format matrix or --format adjlist"
    return doubt


def _readings(source: Source, free: list[str]) -> list[tuple[str, str]]:
    """Every plausible pair of id columns, the likeliest first."""
    if found := known_ends(free):
        return [found]
    if len(free) <= 2:
        return [(free[0], free[1])] if len(free) == 2 else []
    if source.named:
        rest = [name for name in free if not ATTRIBUTE_NAMES.fullmatch(plain_name(name))]
        found = (rest[0], rest[1]) if len(rest) == 2 else numbered_ends(free)
        return [found] if found else []
    first, second, third, *more = (source.head.column(name) for name in free[:5])
    if not more and set(second.to_pylist()) <= {"pp", "pd", "pr", "rc", "cr", "gl", "pm"}:
        return [(free[0], free[2])]  # Cytoscape's interaction types
    usual = [(free[0], free[1])]  # SNAP and KONECT add a weight and a time. NetworkX adds "{}".
    if source.two_sided is not None:
        return usual
    if _is_relation(first, second, third):
        return [(free[0], free[2]), *usual]
    if _is_time(first, second, third) or _counts_rows(first, second):
        return [(free[1], free[2]), *usual]
    square = len(first) == len(free) and all(
        source.head.column(n)[i].as_py() == "0" for i, n in enumerate(free)
    )
    return (
        usual if len(more) <= 1 and all(map(_is_attribute, [third, *more])) and not square else []
    )


def _is_relation(first: pa.Array, second: pa.Array, third: pa.Array) -> bool:
    """Whether the middle column has few values, between two that are alike."""
    heads, middles, tails = (set(column.to_pylist()) for column in (first, second, third))
    if len(middles) >= 0.6 * len(tails):
        return False
    same_form = {_form(value) for value in tails} <= {_form(value) for value in heads}
    return _overlap(heads, tails) > _overlap(heads, middles) or (
        same_form and not heads & middles and len(middles) <= len(tails) / 4
    )


def _is_time(first: pa.Array, second: pa.Array, third: pa.Array) -> bool:
    """Whether the first column runs in order or holds dates, before two that are alike."""
    values = first.to_pylist()
    times, left, right = set(values), set(second.to_pylist()), set(third.to_pylist())
    if len(times & left) >= len(times) / 2 or not _is_attribute(first):
        return False
    moments = [
        all(re.match(rf"{DATE}|1\d{{9}}(\d{{3}})?(\.\d*)?$", v) for v in own)
        for own in (times, left, right)
    ]
    in_order = sum(a != b for a, b in pairwise(values)) < len(times)
    alike = _overlap(left, right) >= 0.1 and len(right) >= max(3, len(left) / 3)
    return moments == [True, False, False] or (in_order and alike)


def _overlap(first: set, second: set) -> float:
    return len(first & second) / max(1, len(first | second))


def _form(value: str) -> str:
    return re.sub(r"\d", "0", value)


def _is_attribute(column: pa.Array) -> bool:
    pattern = rf"{NUMBER}|{GROUPED_NUMBER}|^-?\d+,\d+$|^(\{{\}})?$|{DATE}"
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
