"""Which tables make up a graph with node types: from GRAPH.toml, from Python, or from flags."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from biggae.config import PrepareSettings, TableSettings, flag
from biggae.console import listed, nearest
from biggae.errors import UserError
from biggae.files import local_path
from biggae.graph.edges import GIVEN_PAIRS
from biggae.io import remote
from biggae.io.inputs import is_path
from biggae.io.objects import has_node_types, tables_by_type
from biggae.io.parts import list_files

NAMES = "src_type", "relation", "dst_type"  # which as flags are columns
_COLUMNS = {f"{name}_column": name for name in NAMES}
_OF_EDGES = {*TableSettings.declared(), *NAMES, *_COLUMNS}
_OF_EDGES |= {"weight", "min_weight", "time", "directed"}
_OF_NODES = {"features", "tags", "text", "label", "names", "missing", "encoding", "within"}
_OF_GRAPH = {"val", "test", "split_seed", "split_by", "target", "repeats", *GIVEN_PAIRS}
_UNTYPED = "bipartite", "one_side", "src_nodes", "dst_nodes"


@dataclass
class Input:
    given: Any
    settings: PrepareSettings
    own: Mapping[str, Any]  # its keys. The other settings are the whole graph's
    place: str = ""  # in a TOML file, for messages

    def name(self, key: str) -> str | None:
        """Of a type or the relation, unless a column has them."""
        return None if getattr(self.settings, key) else self.own.get(key)

    def located(self) -> AbstractContextManager[None]:
        return _located(self.place)


@dataclass
class Layout:
    name: str
    settings: PrepareSettings
    edges: list[Input]
    nodes: dict[str, Input]  # by type
    top: str  # its place in messages, if it is a TOML file with settings at the top

    def located(self) -> AbstractContextManager[None]:
        return _located(self.top)

    def inputs(self) -> dict[str, Any]:
        """Every file and table, under a name for messages."""
        found = [one.given for one in (*self.edges, *self.nodes.values())]
        found += [getattr(one.settings, name) for one in self.edges for name in GIVEN_PAIRS]
        named = {f"table {n}": given for n, given in enumerate(found, 1) if given is not None}
        shared = self.settings.inputs().items()
        return named | {name: given for name, given in shared if not self.nodes or name != "nodes"}


def layout_of(edges: Any, settings: PrepareSettings) -> Layout | None:
    """None for an edge list without node types."""
    name, folder = str(edges) if is_path(edges) else f"the {type(edges).__name__}", None
    if is_path(edges) and name.lower().endswith(".toml"):
        described, folder = _read_toml(edges), local_path(edges).parent
    elif isinstance(edges, dict) and _are_tables(edges.get("edges")):
        described = edges
    elif has_node_types(edges) and not (settings.bipartite or settings.one_side):
        described = _described(tables_by_type(edges))
    elif settings.src_type or settings.dst_type:
        described = {"edges": [{"file": edges}]}
    else:
        return None
    if refused := [key for key in _UNTYPED if getattr(settings, key) not in (None, False)]:
        typed = (
            "--src-type and --dst-type tell"
            if folder is None and is_path(edges)
            else "its types tell"
        )
        raise UserError(
            f"{name} takes no {flag(refused[0])}, since {typed} the ends apart; drop it"
        )
    return _Parser(name, folder, settings).layout(dict(described))


def _read_toml(given: Any) -> dict[str, Any]:
    try:
        return tomllib.loads(local_path(given).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"cannot read {given} as TOML in UTF-8: {error}") from None


def _are_tables(entries: Any) -> bool:
    return isinstance(entries, list) and set(map(type, entries)) == {dict}


def _described(tables: Mapping[Any, Any]) -> dict[str, Any]:
    """In the form of a TOML file."""
    described: dict[str, Any] = {"edges": [], "nodes": {}}
    for key, table in tables.items():
        if isinstance(key, str):
            described["nodes"][key] = {"file": table}
        elif isinstance(key, tuple) and len(key) == 3:
            described["edges"].append({"file": table, **dict(zip(NAMES, key, strict=True))})
        else:
            raise UserError(
                f"the key {key!r:.80} is no node type, nor (src type, relation, dst type)"
            )
    return described


class _Parser:
    def __init__(self, name: str, folder: Path | None, flags: PrepareSettings) -> None:
        """`folder` is the TOML file's, if there is one."""
        self._name, self._folder, self._flags = name, folder, flags.given()

    def layout(self, described: dict[str, Any]) -> Layout:
        edges, nodes = described.pop("edges", None), described.pop("nodes", {})
        if not _are_tables(edges):
            raise UserError(
                f"{self._name} has no [[edges]]; give each edge list such a table, in two pairs of "
                "brackets, with the keys file, src-type and dst-type"
            )
        if not isinstance(nodes, dict) or not all(isinstance(e, dict) for e in nodes.values()):
            raise UserError(
                f"{self._name}: give each node table as [nodes.TYPE], with the key file"
            )
        by_type = self._flags.get("nodes")
        if isinstance(by_type, dict) and "id" not in by_type:  # and so no table itself
            nodes = nodes | {key: nodes.get(key, {}) | {"file": by_type[key]} for key in by_type}
        elif nodes and by_type is not None:
            raise UserError(f"{self._name} has its own node tables; drop --nodes")

        with _located(self._place("")):
            top = self._keys(described, _OF_GRAPH | _OF_EDGES | _OF_NODES)
            if isinstance(top.get("target"), bool):
                raise UserError("target takes relations' names here; move it under [[edges]]")
            names = {key: top[key] for key in NAMES if key in top}
            shared = PrepareSettings.build(_as_flags(top) | self._flags)
        plain = replace(shared, **_unset([*GIVEN_PAIRS, "val", "test", "nodes"]))
        lists = [self._edges(number, entry, names, plain) for number, entry in enumerate(edges, 1)]
        tables = {ntype: self._nodes(ntype, entry, plain) for ntype, entry in nodes.items()}
        for split in ("val", "test"):
            given = any(f"{split}_edges" in one.own for one in lists)
            if given and getattr(shared, split) is not None:
                raise UserError(
                    f"{self._name}: {split} and {split}-edges both set that split; give one"
                )
        tables = {ntype: one for ntype, one in tables.items() if one.given is not None}
        return Layout(self._name, shared, lists, tables, self._place("") * bool(top))

    def _edges(self, number: int, entry: dict, names: dict, shared: PrepareSettings) -> Input:
        with _located(place := self._place(f", [[edges]] number {number}")):
            own = names | self._keys(entry, _OF_EDGES | {"file", "target", *GIVEN_PAIRS})
            if "file" not in own:
                raise UserError('it has no file; add one, as in file = "edges.csv"')
            if not isinstance(own.get("target", False), bool):
                raise UserError(f"target takes true or false, unquoted; got {own['target']!r:.80}")
            named = _unset(own.keys() & NAMES)  # in place of the whole graph's columns
            flags = _as_flags({key: own[key] for key in own.keys() - {"file", "target"}})
            found = Input(own["file"], replace(shared, **named | flags), own, place)
            for key in ("src_type", "dst_type"):
                if getattr(found.settings, key) or key in own:
                    continue
                if len(entry) == 1 and not place:
                    raise UserError("--src-type and --dst-type go together; give both")
                example = f'{_key(key)} = "user"'
                raise UserError(f"it has no {_key(key)}; name that end's type, as in {example}")
        return found

    def _nodes(self, ntype: str, entry: dict, shared: PrepareSettings) -> Input:
        with _located(place := self._place(f", [nodes.{ntype}]")):
            own = self._keys(entry, _OF_NODES | {"file"})
            if own and "file" not in own:
                raise UserError('it has no file; add one, as in file = "nodes.csv"')
            flags = {key: own[key] for key in own.keys() - {"file"}}
            return Input(own.get("file"), replace(shared, **flags), own, place)

    def _keys(self, table: dict[str, Any], known: set[str]) -> dict[str, Any]:
        found = {str(key).replace("-", "_"): value for key, value in table.items()}
        for key, value in found.items():
            if key not in known:
                raise UserError(f"there is no key {_key(key)!r:.80} here; {_mend(key, known)}")
            if key in NAMES and not (isinstance(value, str) and value):
                raise UserError(f"{_key(key)} takes a name in quotes; got {value!r:.80}")
            if key in ("file", *GIVEN_PAIRS) and self._folder:
                found[key] = self._path(key, value, self._folder)
        return found

    @staticmethod
    def _path(key: str, value: Any, folder: Path) -> Any:
        if not (isinstance(value, str) and value):
            raise UserError(f"{_key(key)} takes one path in quotes; got {value!r:.80}")
        if remote.is_remote(value):
            return value
        try:
            list_files(path := folder / local_path(value))
        except UserError as error:
            raise UserError(f"{_key(key)}: {error}. It is relative to the TOML file") from None
        return path

    def _place(self, within: str) -> str:
        return self._name + within if self._folder else ""


def _unset(names: Iterable[str]) -> dict[str, Any]:
    return dict.fromkeys(names)


def _as_flags(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {_COLUMNS.get(key, key): value for key, value in keys.items() if key not in NAMES}


def _key(name: str) -> str:
    return name.replace("_", "-")


def _mend(key: str, known: set[str]) -> str:
    homes: Sequence[tuple[set[str], str]] = (
        (_OF_GRAPH, "to the top of the file, above every table"),
        (_OF_EDGES | {"file"}, "under [[edges]]"),
        (_OF_NODES, "under [nodes.TYPE]"),
    )
    if home := next((where for keys, where in homes if key in keys), None):
        return f"move it {home}"
    if key in _UNTYPED:
        return "drop it, since src-type and dst-type tell the ends apart"
    keys = sorted(map(_key, known | ({"edges", "nodes"} if "val" in known else set())))
    close = nearest(_key(key), keys, 1)
    return f"write {close[0]!r}" if close else f"choose from {listed(keys, 40)}"


@contextmanager
def _located(place: str) -> Iterator[None]:
    """Say where in the TOML file a mistake is, and name keys in place of flags."""
    try:
        yield
    except UserError as error:
        if not place:
            raise
        keys = {flag(name): _key(name) for name in PrepareSettings.declared()}
        keys |= {flag(name): _key(key) for key, name in _COLUMNS.items()}
        text = re.sub(r"(?<= )--[a-z-]+|^--[a-z-]+", lambda m: keys.get(m[0], m[0]), str(error))
        raise UserError(f"{place}: {text}") from None
