"""Doubts that only the whole edge list settles. Above all: user 7 is not film 7."""

import re
from shlex import quote

import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import listed, log
from biggae.errors import UserError
from biggae.graph.rows import EdgeRows
from biggae.io.columns import ROLE, plain_name, type_column
from biggae.io.source import Batch
from biggae.io.spelling import as_whole_numbers

KINDS = (
    "user|customer|person|people|author|member|visitor|client|reviewer|reader|listener|student"
    "|actor|player|buyer|shopper|account|patient|employee",
    "item|movie|film|product|book|isbn|asin|sku|song|track|album|anime|game|video|show|article|news"
    "|paper|post|recipe|course|app|repo|job|ad|comic|listing|content|question|joke|beer|wine",
    "artist|band",
    "business|place|venue|poi|location|restaurant|hotel|shop|store|merchant",
    "tag|genre|category|keyword|topic",
    "group|team|club|company|subreddit|project",
    "order|basket|session|invoice|transaction|playlist",
    "drug|compound|chemical",
    "disease|symptom|phenotype",
    "gene|protein",
)
ABBREVIATIONS = {("u", "i"): ["user", "item"]}


def check_one_side(rows: EdgeRows, shared_ids: int, nodes: int, edges: int) -> None:
    """For a graph read as one side, of which `shared_ids` appear in both columns."""
    source, columns = rows.source, f"columns {listed(rows.ends)}"
    if source.two_sided is False:
        return
    first, second = names = [
        re.sub(r"(\d+|name|idx|index|key|no|num)$", "", plain_name(name)) for name in rows.ends
    ]
    names = ABBREVIATIONS.get((first, second), names)
    kinds = [next((k for k in KINDS if re.fullmatch(f"({k})s?", name)), None) for name in names]
    two_kinds = None not in kinds and kinds[0] != kinds[1]
    if two_kinds and shared_ids:
        raise UserError(
            f"{source.name}: {columns} name two kinds of thing, and {shared_ids:,} ids are in "
            "both. Give --bipartite to keep them apart, or --one-side if they are the same "
            f"nodes. It begins:\n{source.preview()}"
        )
    distinct = first not in second and second not in first and not any(map(ROLE.search, names))
    distinct &= min(map(len, names)) > 1
    numbered = all(re.search("(?i)id(:|$)", name) for name in rows.ends)
    if two_kinds or (shared_ids <= 0.01 * nodes and edges >= 10):
        log.info(f"hint: {columns} look like two kinds of node; if so, give --bipartite")
    elif (distinct and kinds[0] != kinds[1]) or (distinct and numbered) or _looks_rated(rows):
        log.warning(
            f"{columns} may hold two kinds of node, and {shared_ids:,} ids in both became one node "
            "each; give --bipartite to keep them apart, or --one-side to say that this is right"
        )


def _looks_rated(rows: EdgeRows) -> bool:
    """A column of ratings, or without a header a third one of a few values."""
    source = rows.source
    if source.named:
        return "rating" in map(plain_name, source.columns) and not any(
            map(ROLE.search, map(plain_name, rows.ends))
        )
    return len(source.columns) > 2 and 1 < len(source.head.column("3").unique()) <= 21


def check_node_types(rows: EdgeRows, bipartite: bool) -> None:
    """Where columns give each end's type, an id may be unique only within its type."""
    source, ends = rows.source, rows.ends
    kinds = [type_column(source.columns, end) or "" for end in ends]
    if not all(kinds) or not len(rows):
        return
    seen = [
        _typed_ids(batch, ends[end], kinds[end], side=end * bipartite)
        for batch in source.edges(ends, kinds)
        for end in (0, 1)
    ]
    nodes = pa.concat_tables(seen).group_by(["side", "id"])
    nodes = nodes.aggregate([("type", "min"), ("type", "max")])
    if len(shared := nodes.filter(pc.field("type_min") != pc.field("type_max"))):
        first = shared.sort_by("id").slice(0, 1).to_pylist()[0]
        doubt = (
            f"{source.name}: by the columns {listed(kinds)}, {len(shared):,} ids are of several "
            f"types, as {first['id']!r:.80} is of {listed([first['type_min'], first['type_max']])}"
            f". To keep them apart, give --src-type {quote(kinds[0])} --dst-type {quote(kinds[1])}"
        )
        if not bipartite:
            raise UserError(
                f"{doubt}, or --bipartite if each column has one type; --one-side merges them"
            )
        log.warning(doubt)  # within one column, a type may be a state that changes


def _typed_ids(batch: Batch, id_column: str, kind_column: str, side: int) -> pa.Table:
    """Each distinct id and type, where the type is given."""
    ids = as_whole_numbers(batch.ids(id_column).cast(pa.string()))
    kinds = batch.column(kind_column).cast(pa.string())
    table = pa.table({"side": pa.repeat(side, len(ids)), "id": ids, "type": kinds})
    return table.filter(pc.field("type") != "").group_by(table.column_names).aggregate([])


def check_first_row(rows: EdgeRows, nodes: int) -> None:
    """A first line of counts, or pandas' header `0,1`, looks like an edge."""
    source = rows.source
    if not source.named and len(source.columns) == 2 and len(rows) > 20:
        first, second = (source.head.column(name)[0].as_py() for name in source.columns)
        if second == str(len(rows) - 1) and first.isdecimal() and nodes - 2 <= int(first):
            raise UserError(
                f"{source.name}: its first row, {first} and {second}, may count its nodes and "
                "edges; give --header to skip it, or --no-header to keep it"
            )
        zeros = sum(source.head.column(name).to_pylist().count("0") for name in source.columns)
        if (first, second, zeros) == ("0", "1", 1) and "commas" in source.layout:
            log.warning(
                f"the first row of {source.name}, 0,1, is read as an edge; --header would skip it"
            )
