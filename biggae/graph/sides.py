"""Whether an edge list's two columns hold one kind of node or two. User 7 is not film 7."""

import re

from biggae.console import listed, say, warn
from biggae.errors import UserError
from biggae.graph.edges import EdgeRows
from biggae.io.columns import plain_name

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
# Words for a role within one kind, as in `userID, friendID`.
_ROLE = re.compile(
    r"friend|follow|trust|neighbou?r|parent|child|cit(ing|ed)|from|to$|src|dst|source|target|dest"
    r"|start|end|head|tail|left|right|other|contact|partner|send|rec[ei]|^.?$"
)


def check_one_side(rows: EdgeRows, shared_ids: int, nodes: int, edges: int) -> None:
    """For a graph read as one side, of which `shared_ids` appear in both columns."""
    source, columns = rows.source, f"columns {listed(rows.ends)}"
    if source.two_sided is False:
        return
    first, second = names = [re.sub(r"[\d]+$|name$", "", plain_name(name)) for name in rows.ends]
    kinds = [next((k for k in KINDS if re.fullmatch(f"({k})s?", name)), None) for name in names]
    two_kinds = None not in kinds and kinds[0] != kinds[1]
    if two_kinds and shared_ids:
        raise UserError(
            f"{source.name}: {columns} name two kinds of thing, and {shared_ids:,} ids are in "
            "both. Give --bipartite to keep them apart, or --one-side if they are the same "
            f"nodes. It begins:\n{source.preview()}"
        )
    distinct = first not in second and second not in first and not any(map(_ROLE.search, names))
    numbered = all(re.search("(?i)id(:|$)", name) for name in rows.ends)
    if two_kinds or (shared_ids <= 0.01 * nodes and edges >= 10):
        say(f"hint: {columns} look like two kinds of node; if so, give --bipartite")
    elif (distinct and kinds[0] != kinds[1]) or (distinct and numbered) or _looks_rated(rows):
        warn(
            f"{columns} may hold two kinds of node, and {shared_ids:,} ids in both became one node "
            "each; give --bipartite to keep them apart, or --one-side to say that this is right"
        )


def _looks_rated(rows: EdgeRows) -> bool:
    """No header, and a third column of a few values, as users, items and stars have."""
    source = rows.source
    return (
        not source.named
        and len(source.columns) > 2
        and 1 < len(source.head.column("3").unique()) <= 11
    )
