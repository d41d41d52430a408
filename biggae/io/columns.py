"""Which columns hold the ids, by the names that people give them."""

import re
from collections.abc import Sequence
from shlex import quote

import pyarrow as pa
import pyarrow.compute as pc

from biggae.config import TableSettings
from biggae.console import log
from biggae.errors import UserError
from biggae.io.source import LOCAL_NUMBER, TYPE_SUFFIX, Source, is_text
from biggae.io.times import DATE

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
# These could be ids too, so they never mark a line as the header.
SHORT_END_NAMES = [("h", "t"), ("i", "j"), ("u", "v"), ("u", "i"), ("subject", "object")]
ROLE = re.compile(  # within one kind of node, as in `userID, friendID`
    r"friend|follow|trust|neighbou?r|parent|child|cit(ing|ed)|from|to$|src|dst|source|target|dest"
    r"|start|end|head|tail|left|right|other|contact|partner|send|rec[ei]|manager|repl"
)
MOMENT = rf"{DATE}|1\d{{9}}(\d{{3}})?(\.\d*)?$"
NODE_NAMES = ("id", "node", "nodes", "vertex")
ATTRIBUTE_NAMES = re.compile(
    r"(combined|edge)?(weight|score|rating|count|value|confidence|time|timestamp|date|ts|type"
    r"|label|relation|interaction|year)\d?|id|index(level\d)?|unnamed\d+|"
)


def plain_name(name: str) -> str:
    """`:START_ID(User)`, `FromNodeId` and `source_id` become `start`, `from` and `source`."""
    name = re.sub(rf"^.*:(?=(start_|end_)?id\b)|\(.*\)$|{TYPE_SUFFIX}", "", name.casefold())
    name = re.sub(r"[\W_]", "", name)
    return re.sub(r"(?<=.)(node)?(id)?$", "", name, count=1)


def known_ends(
    names: Sequence[str], usual: Sequence[tuple[str, str]] = END_NAMES
) -> tuple[str, str] | None:
    """The usual pair of names, if it is among `names` exactly once."""
    plain = [plain_name(name) for name in names]
    for src, dst in usual:
        if plain.count(src) == plain.count(dst) == 1:
            return names[plain.index(src)], names[plain.index(dst)]
    return None


def numbered_ends(names: Sequence[str]) -> tuple[str, str] | None:
    """The only pair like `protein1, protein2` or `gene_a, gene_b`, if there is just one."""
    by_case = {name.casefold(): name for name in names}
    pairs = [
        (name, by_case[key[:-1] + second])
        for key, name in by_case.items()
        for first, second, third in ("123", "abc")
        if key[:-1] + third not in by_case  # as the columns of a matrix go on
        if re.search(rf"[^\W\d]\D*{first}$", key) and key[:-1] + second in by_case
    ]
    return pairs[0] if len(pairs) == 1 else None


def type_column(names: Sequence[str], end: str) -> str | None:
    """The column that says what kind of node an id is, as `x_type` does for `x_id`."""

    def stem(name: str, words: str) -> tuple[str, int]:
        return re.subn(f"(node)?({words})(?=\\d?$)|^({words})", "", plain_name(name), count=1)

    wanted = stem(end, "id|name")[0], 1
    return next((name for name in names if name != end and stem(name, "type|kind") == wanted), None)


def known_id(names: Sequence[str]) -> str | None:
    plain = [plain_name(name) for name in names]
    return next((names[plain.index(known)] for known in NODE_NAMES if known in plain), None)


def end_columns(source: Source, settings: TableSettings, used: Sequence[str]) -> tuple[str, str]:
    """The two id columns of an edge list. `used` are the columns that hold something else."""
    src = source.require(settings.src, "--src") if settings.src else None
    dst = source.require(settings.dst, "--dst") if settings.dst else None
    if not (src and dst):
        free = [name for name in source.columns if name not in used]
        readings = _readings(source, free, getattr(settings, "bipartite", False))
        fitting = [ends for ends in readings if (src or dst) in (None, *ends)]
        if len(fitting) != 1:
            doubt = _doubt(source, free, readings)
            raise UserError(f"{source.name}: {doubt}. It begins:\n{source.preview()}")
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
    if not readings:
        doubt += ". For an adjacency matrix or list, give --format matrix or --format adjlist"
    return doubt


def _readings(source: Source, free: list[str], bipartite: bool) -> list[tuple[str, str]]:
    """Every plausible pair of id columns, the likeliest first."""
    if len(free) <= 2:
        return [known_ends(free) or (free[0], free[1])] if len(free) == 2 else []
    if source.named:
        found = _ends_by_name(source, free)
        return [found] if found else []
    first, second, third, *more = (source.head.column(name) for name in free[:5])
    if not more and set(second.to_pylist()) <= {"pp", "pd", "pr", "rc", "cr", "gl", "pm"}:
        return [(free[0], free[2])]  # Cytoscape's interaction types
    usual = [(free[0], free[1])]  # SNAP and KONECT add a weight and a time. NetworkX adds "{}".
    if source.two_sided is not None:
        return usual
    a, b, c = (set(column.to_pylist()) for column in (first, second, third))
    if not bipartite and _is_relation(a, b, c):
        return [(free[0], free[2]), *usual]
    moments = [all(re.match(MOMENT, value) for value in column) for column in (a, b, c)]
    later_alike = not bipartite and len(c) > 11 and _overlap(b, c) > max(0.5, 1.5 * _overlap(a, b))
    if moments == [True, False, False] or later_alike or _counts_rows(first, second):
        return [(free[1], free[2]), *usual]
    diagonal = (source.head.column(name)[row].as_py() for row, name in enumerate(free))
    square = len(first) == len(free) and all(re.fullmatch(r"0[.0]*(e\+00)?", v) for v in diagonal)
    if square or len(more) > 1 or not all(map(_is_attribute, [third, *more])):
        return []
    if not bipartite and 4 * len(b) < len(c) and not moments[2] and all(map(str.isdecimal, c)):
        log.warning(
            f"column {free[1]} of {source.name} has few values. If it is a relation, give --src "
            f"{free[0]} --dst {free[2]}"
        )
    return usual


def _ends_by_name(source: Source, free: list[str]) -> tuple[str, str] | None:
    def is_period(name: str) -> bool:
        values = map(str, source.head.column(name).drop_null().to_pylist())
        return all(re.match(rf"{MOMENT}|(19|20)\d\d$", value) for value in values)

    rest = [name for name in free if not ATTRIBUTE_NAMES.fullmatch(plain_name(name))]
    found = known_ends(free)
    if found and plain_name(found[0]) in ("from", "start"):  # which may also be when an edge held
        others = [name for name in rest if name not in found]
        if len(others) >= 2 and (numbered_ends(others) or all(map(is_period, found))):
            found, rest = None, others
    ids = [name for name in free if plain_name(name) == "id"]
    related = [
        name for name in rest if ROLE.search(plain_name(name)) and name.lower().endswith("id")
    ]
    if not found and len(ids) == len(related) == 1:
        return ids[0], related[0]  # as in `id, parent_id, depth`
    typed = [name for name in rest if name.lower().endswith("id") and type_column(free, name)]
    rest = typed if len(typed) == 2 else rest
    short = known_ends(free, SHORT_END_NAMES)
    return found or ((rest[0], rest[1]) if len(rest) == 2 else short or numbered_ends(rest))


def _is_relation(heads: set, middles: set, tails: set) -> bool:
    """Whether the outer two of three columns are alike, and the middle one is not."""
    outer, inner = _overlap(heads, tails), _overlap(heads, middles)
    if len(middles) >= 0.6 * len(tails):
        return len(tails) > 11 and outer > max(0.8, 2 * inner)
    same_form = set(map(_form, tails)) <= set(map(_form, heads))
    return outer > inner or (same_form and not inner and 4 * len(middles) <= len(tails))


def _overlap(first: set, second: set) -> float:
    return len(first & second) / max(1, len(first | second))


def _form(value: str) -> str:
    return re.sub(r"\d", "0", value)


def _is_attribute(column: pa.Array) -> bool:
    pattern = rf"{LOCAL_NUMBER}|^(\{{\}})?$|{DATE}"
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
