"""Every setting, declared once with its help. The command line builds its flags from these."""

import codecs
import json
import math
import numbers
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from importlib.util import find_spec
from typing import Any, Literal, Self

from biggae.errors import UserError
from biggae.files import PathLike, local_path

MAX_DIM = 8192
FORMATS = (
    *("text", "parquet", "arrow", "node-link", "jsonl", "xlsx", "npy", "mtx", "matrix", "adjlist"),
    *("edgelist", "sif", "pajek", "dimacs", "metis", "openke", "graphml", "gexf", "gml"),
    "ntriples",
)

EdgeSet = Literal["train", "all"]


def setting(
    help: str,
    value_type: type = str,
    default: Any = None,
    *,
    metavar: str | None = None,
    choices: tuple[str, ...] = (),
    bounds: tuple[float, float] = (-math.inf, math.inf),
    twice: Literal["overrides", "adds", "refused"] | None = None,
    in_fit: bool = True,
) -> Any:
    """A dataclass field. `value_type` is `object` for an input: a path, or in Python also a table.

    `twice` is what a repeated flag does. A second input is meant to be read too, so it is refused.
    """
    details = {"help": help, "value_type": value_type, "metavar": metavar, "choices": choices}
    twice = twice or ("refused" if value_type is object else "overrides")
    details |= {"bounds": bounds, "twice": twice, "in_fit": in_fit}
    return field(default=default, metadata=details)


def given_value(value: Any) -> Any:
    """A switch that was left out is stored as false, as null, or not at all."""
    return None if value is False else value


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise UserError(
            f"there is no setting {unknown[0]!r}; choose from {', '.join(sorted(known))}"
        )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(kw_only=True)
class Settings:
    """Settings that check their types and ranges on construction."""

    @classmethod
    def declared(cls) -> set[str]:
        return {field.name for field in fields(cls)}

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        """Construct from keyword arguments, of which None means "not given"."""
        refuse_unknown(values, cls.declared())
        return cls(**{name: value for name, value in values.items() if value is not None})

    @classmethod
    def of_fit(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the settings of `fit` that are for this stage."""
        names = {declared.name for declared in fields(cls) if declared.metadata["in_fit"]}
        return {name: values[name] for name in names & values.keys()}

    def inputs(self) -> dict[str, Any]:
        """The files and tables that were given."""
        names = (field.name for field in fields(self) if field.metadata["value_type"] is object)
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        values = ((field.name, getattr(self, field.name), field.default) for field in fields(self))
        return {
            name: value
            for name, value, usual in values
            if value is not usual and not (isinstance(value, str | int) and value == usual)
        }

    def __post_init__(self) -> None:
        for declared in fields(self):
            if (value := getattr(self, declared.name)) is not None:
                setattr(self, declared.name, _checked(declared.name, value, **declared.metadata))


def _checked(
    name: str, value: Any, value_type: type, choices: tuple, bounds: tuple, **_: Any
) -> Any:
    if value_type is object:
        return value
    if value_type is dict:
        return _arguments(name, value)
    if value_type is str and not isinstance(value, str):
        value = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(value_type, value_type)
    if not isinstance(value, accepted) or isinstance(value, bool) != (value_type is bool):
        raise UserError(f"{flag(name)} takes a value of type {value_type.__name__}, not {value!r}")
    if choices and value not in choices:
        raise UserError(f"{flag(name)} takes {' or '.join(choices)}, not {value!r}")
    value = value_type(value)
    low, high = bounds
    if value_type in (int, float) and not (math.isfinite(value) and low <= value <= high):
        limit = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{flag(name)} must be a finite number, {limit}; got {value}")
    return value


def _arguments(name: str, given: Any) -> dict[str, Any] | None:
    """From a mapping, or from KEY=VALUE with values in JSON or as bare text. A run stores them."""
    try:
        if not isinstance(given, Mapping):
            pairs = (word.split("=", 1) for word in ([given] if isinstance(given, str) else given))
            given = {key.strip(): _parsed(text) for key, text in pairs}
        text = json.dumps(dict(given), allow_nan=False, sort_keys=True, default=lambda n: n.item())
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            f"{flag(name)} takes KEY=VALUE, with numbers, text, true, false, null or lists; "
            f"got {given!r:.200}"
        ) from None
    return json.loads(text) or None


def _parsed(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise UserError(f"--encoding {name!r} is unknown; try cp1252 or utf-16") from None
    return codecs.lookup(name).name


@dataclass(kw_only=True)
class TableSettings(Settings):
    """How to read a table of pairs."""

    format: str | None = setting(
        "Format of the edge list, where its name and first line do not say.", choices=FORMATS
    )
    src: str | None = setting("Column of one end: a name, or a position from 1.", metavar="COL")
    dst: str | None = setting("Column of the other end.", metavar="COL")
    sep: str | None = setting(
        "Field separator: one character, '::', 'tab' or 'space'.", metavar="S"
    )
    header: bool | None = setting("Whether the first row of a text file names the columns.", bool)
    encoding: str = setting("Encoding of text files.", default="utf-8", metavar="E")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sep is not None:
            self.sep = {"tab": "\t", "\\t": "\t", "space": " "}.get(self.sep, self.sep)
            if not re.fullmatch(r'::|[^"\r\n\0]', self.sep) or not self.sep.isascii():
                raise UserError(
                    f"--sep takes one character, '::', 'tab' or 'space', not {self.sep!r}"
                )
        self.encoding = _checked_encoding(self.encoding)


@dataclass(kw_only=True)
class PrepareSettings(TableSettings):
    weight: str | None = setting("Column of edge weights. Repeated pairs add up.", metavar="COL")
    min_weight: float | None = setting("Drop rows that weigh less.", float, metavar="W")
    nodes: Any = setting("Node table: ids, features, a label, names.", object, metavar="NODES")
    features: str | None = setting(
        "Feature columns: names, patterns (f*) or positions (2-9), split by commas. "
        "[default: every usable one]",
        metavar="COLS",
        twice="adds",
    )
    tags: str | None = setting(
        "Columns like Action|Comedy, or of lists: a feature per tag.", metavar="COLS", twice="adds"
    )
    text: str | None = setting(
        "Columns of titles or descriptions: a feature per word.", metavar="COLS", twice="adds"
    )
    label: str | None = setting(
        "Column of classes, or of lists of them. [default: 'label', or lists in 'labels']",
        metavar="COL",
    )
    names: str | None = setting("Column of display names.", metavar="COL")
    missing: str = setting(
        "What a missing feature row or value gets.", default="error", choices=("error", "zero")
    )
    bipartite: bool = setting("The two columns hold different kinds of node.", bool, False)
    one_side: bool = setting("They hold one kind, whatever their names suggest.", bool, False)
    directed: bool = setting("(a, b) and (b, a) are different edges.", bool, False)
    relation: str | None = setting("Column of edge types. An edge is then a triple.", metavar="COL")
    src_type: str | None = setting(
        "Column of the src nodes' types. An id is then unique within its type.", metavar="COL"
    )
    dst_type: str | None = setting("Column of the dst nodes' types.", metavar="COL")
    target: str | None = setting(
        "With node types, the relations to predict; the others are context. [default: all]",
        metavar="R",
        twice="adds",
    )
    non_edges: Any = setting(
        "Pairs known to be no link. Training uses them, and answers leave them out.",
        object,
        metavar="PAIRS",
    )
    within: str | None = setting(
        "Column of the node table. Negatives and answers share a node's value.", metavar="COL"
    )
    src_nodes: Any = setting("Node table of the src side.", object, metavar="NODES")
    dst_nodes: Any = setting("Node table of the dst side.", object, metavar="NODES")
    val: float | None = setting(
        "Share of edges for validation. [default: 0.05, at most 20,000]", float, bounds=(0, 1)
    )
    test: float | None = setting(
        "Share of edges for testing. [default: 0.10, at most 20,000]", float, bounds=(0, 1)
    )
    split_seed: int = setting("Seed of the split.", int, 0, bounds=(0, 2**63 - 1))
    split_by: str | None = setting(
        "'source' holds out a share of each source's edges. [default: graph]",
        choices=("graph", "source"),
    )
    time: str | None = setting(
        "Column of times. The newest edges are held out, and recent ones count most.", metavar="COL"
    )
    repeats: bool = setting(
        "With --time, a pair that comes again is a new event, and may be an answer.", bool, False
    )
    append_to: str | None = setting(
        "Add the edges to this GRAPH's, read with its flags. Nothing is held out unless asked.",
        metavar="GRAPH",
        twice="refused",
    )
    val_edges: Any = setting("Your own validation edges.", object, metavar="FILE")
    test_edges: Any = setting("Your own test edges.", object, metavar="FILE")
    val_negatives: Any = setting("Your own validation non-edges.", object, metavar="FILE")
    test_negatives: Any = setting("Your own test non-edges.", object, metavar="FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_by == "graph":
            self.split_by = None  # as graphs from before the flag store it
        if self.min_weight is not None and not (self.weight or self.append_to):
            raise UserError("--min-weight needs --weight to name the column")
        if (self.val or 0) + (self.test or 0) >= 1:
            raise UserError("--val and --test leave no training edges; keep their sum below 1")
        for split in ("val", "test"):
            if getattr(self, split) is not None and getattr(self, f"{split}_edges") is not None:
                raise UserError(f"--{split} and --{split}-edges both set that split; give one")
        if self.bipartite and self.one_side:
            raise UserError("--bipartite and --one-side contradict each other; give one")
        sided = self.src_nodes is not None or self.dst_nodes is not None
        if sided and not (self.bipartite or self.append_to):
            raise UserError("--src-nodes and --dst-nodes need --bipartite; else use --nodes")
        if self.bipartite and self.nodes is not None:
            raise UserError("with --bipartite, give --src-nodes or --dst-nodes, not --nodes")


@dataclass(kw_only=True)
class EncoderSettings(Settings):
    encoder: Any = setting("Your own encoder, made of DGL layers.", object, metavar="MODULE:CLASS")


@dataclass(kw_only=True)
class DeviceSettings(EncoderSettings):
    device: str = setting("auto, cpu, cuda or cuda:N.", default="auto", metavar="D")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise UserError(f"--device takes auto, cpu, cuda or cuda:N, not {self.device!r}")


@dataclass(kw_only=True)
class TrainSettings(DeviceSettings):
    """What the user asked of training. The preset fills in what is left as None."""

    preset: str = setting(
        "'default' predicts links best; 'nodes' gives the best features for a classifier or a "
        "clustering; 'paper' is Kipf and Welling's model.",
        default="default",
        choices=("default", "nodes", "paper"),
    )
    model: str = setting("Plain or variational.", default="gae", choices=("gae", "vgae"))
    decoder: str = setting(
        "'pair' adds a learned second stage that sees paths. It ranks better, and takes longer.",
        default="dot",
        choices=("dot", "pair"),
    )
    encoder_args: dict[str, Any] | None = setting(
        "An argument of your own encoder. May be repeated.", dict, metavar="KEY=VALUE", twice="adds"
    )
    no_features: bool = setting("Ignore the graph's features.", bool, False)
    no_table: bool = setting("Learn from features alone, with no row per node.", bool, False)
    dim: int | None = setting("Width of the embeddings.", int, bounds=(1, MAX_DIM))
    hidden: int | None = setting(
        "The paper's hidden width, or your own encoder's input width.", int, bounds=(1, MAX_DIM)
    )
    fanout: str | None = setting(
        "Neighbours per hop, from the output inwards. One value serves all hops; -1 takes all.",
        metavar="10,10",
    )
    batch_size: int | None = setting("Edges per step per rank.", int, bounds=(1, 2**30))
    negatives: int | None = setting(
        "Uniform negatives that a batch shares. Others follow in proportion.",
        int,
        bounds=(1, 2**14),
    )
    # Below 0.02, exp(cosine / T) would leave the kernels' range.
    temperature: float | None = setting("Of the loss's softmax.", float, bounds=(0.02, 100))
    lr: float | None = setting("Learning rate.", float, bounds=(0, math.inf))
    steps: int | None = setting(
        "Run exactly this many steps, with no early stop.", int, bounds=(0, math.inf)
    )
    time_limit: str | None = setting(
        "The best model that this much time buys: 90m, 1h30m, 45s, or a number of seconds.",
        metavar="TIME",
    )
    patience: int | None = setting(
        "Validations without a gain until it stops. 0 keeps the last step.", int, bounds=(0, 2**31)
    )
    seed: int = setting("Seed of training.", int, 0, bounds=(0, 2**63 - 1))
    sampler: str = setting(
        "What samples neighbours.", default="auto", choices=("auto", "dgl", "torch")
    )
    bf16: bool | None = setting(
        "Multiply matrices in bfloat16. [default: large ones, on a processor that has it]", bool
    )
    half_table: bool = setting("Store the table in 16 bits.", bool, False)
    checkpoint_every: int | None = setting(
        "Checkpoint by steps too, not only by time.", int, metavar="STEPS", bounds=(1, math.inf)
    )
    init_from: str | None = setting(
        "Start from this run's weights, by id.", metavar="RUN", twice="refused"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fanout is not None:
            self.fanout = self.fanout.replace(" ", "")
            if not re.fullmatch(r"(-1|[1-9]\d{0,8})(,(-1|[1-9]\d{0,8})){0,15}", self.fanout):
                raise UserError(
                    f"--fanout takes up to 16 positive numbers or -1, such as 10,10; "
                    f"got {self.fanout!r}"
                )
        _ = self.seconds
        if self.sampler == "dgl" and find_spec("dgl") is None:
            raise UserError("--sampler dgl needs DGL installed; give --sampler torch")
        if self.encoder_args and self.encoder is None:
            raise UserError("--encoder-args are for your own encoder; give --encoder")
        if self.no_features and self.no_table:
            raise UserError("--no-features and --no-table leave nothing to learn from; drop one")

    @property
    def seconds(self) -> float:
        """Of --time-limit."""
        if self.time_limit is None:
            return math.inf
        units = {"d": 86_400, "h": 3600, "m(?:in)?": 60, "s": 1}
        pattern = "".join(rf"(?:([0-9]+(?:\.[0-9]+)?){unit})?" for unit in units)
        text = self.time_limit.replace(" ", "").lower()
        found = re.fullmatch(pattern, text + "s" * text.replace(".", "").isdigit())
        amounts = zip(found.groups("0") if found else (), units.values(), strict=False)
        if not (seconds := sum(float(amount) * unit for amount, unit in amounts)):
            raise UserError(
                f"--time-limit takes a time such as 90m, 1h30m or 45s; got {self.time_limit!r:.40}"
            )
        return seconds


@dataclass(kw_only=True)
class PropagationSettings(DeviceSettings):
    edges: EdgeSet = setting(
        "Which edges to propagate over, and to leave out of answers.",
        default="all",
        choices=("all", "train"),
    )


@dataclass(kw_only=True)
class EmbedSettings(PropagationSettings):
    graph: str | None = setting(
        "Embed this GRAPH, with its new nodes.", metavar="OTHER", twice="refused", in_fit=False
    )
    side: str | None = setting(
        "Write one side of a bipartite or directed graph.", choices=("src", "dst")
    )
    type: str | None = setting("Write one node type.", metavar="T", twice="refused")
    relation: str | None = setting(
        "Write the vectors that score this relation.", metavar="R", twice="refused", in_fit=False
    )
    sigma: bool = setting("Add a VGAE's standard deviation of each coordinate.", bool, False)


@dataclass(kw_only=True)
class EvaluateSettings(DeviceSettings):
    k: str = setting("Cut-offs of Hits, Recall and NDCG.", default="10,50", metavar="K,K")
    embeddings: Any = setting(
        "Judge these vectors on the same pairs.", object, metavar="OTHER", in_fit=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r" *[1-9]\d{0,3} *(, *[1-9]\d{0,3} *)*", self.k):
            raise UserError(f"--k takes numbers from 1 to 9999, such as 10,50; got {self.k!r}")

    @property
    def ks(self) -> list[int]:
        return sorted(set(map(int, self.k.split(","))))


@dataclass(kw_only=True)
class ModelSettings(PropagationSettings):
    """Which embeddings answer."""

    graph: str | None = setting("Answer on this later GRAPH.", metavar="OTHER", twice="refused")


@dataclass(kw_only=True)
class ExportSettings(EncoderSettings):
    graph: str | None = setting("Answer on this later GRAPH.", metavar="OTHER", twice="refused")


@dataclass(kw_only=True)
class MatchSettings(EncoderSettings):
    relation: str | None = setting("The relation to pair nodes by.", metavar="R", twice="refused")


@dataclass(kw_only=True)
class PairSettings(TableSettings):
    relation: str | None = setting(
        "The relation of all pairs, if they have no column of it.", metavar="R", twice="refused"
    )
    prior: float | None = setting(
        "Share of true links among the pairs, for the probability. [default: as in validation]",
        float,
        metavar="P",
        bounds=(0, 1),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prior in (0, 1):
            raise UserError(f"--prior must lie between 0 and 1; got {self.prior:g}")


@dataclass(kw_only=True)
class ScoreSettings(PairSettings, ModelSettings):
    pass


@dataclass(kw_only=True)
class SearchSettings(ModelSettings):
    top: int | None = setting(
        "Answers per node. [default: 10]", int, metavar="K", bounds=(1, 2**31)
    )
    ids: Any = setting("Only for the ids in this file.", object, metavar="FILE")
    id: Any = setting(
        "Only for this id or name. May be repeated.", object, metavar="ID", twice="adds"
    )
    side: str | None = setting("The side to answer for. [default: src]", choices=("src", "dst"))
    type: str | None = setting("The node type to answer for.", metavar="T", twice="refused")
    relation: str | None = setting("The relation to answer for.", metavar="R", twice="refused")
    candidates: Any = setting("Answer only with the ids in this file.", object, metavar="FILE")
    where: Any = setting(
        "Answer only with nodes that have this value. Repeat it for several columns, which must "
        "all hold, or for several values of one.",
        object,
        metavar="COL=VALUE",
        twice="adds",
    )
    unknown: str = setting(
        "What an id that the graph lacks gets. 'skip' leaves it out. 'popular' does too, but "
        "answers a query that is unknown with the most popular nodes.",
        default="error",
        choices=("error", "skip", "popular"),
    )
    exact: bool = setting("Search exactly. With pair, that ranks every candidate.", bool, False)
    encoding: str = setting("Encoding of the text files given.", default="utf-8", metavar="E")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.encoding = _checked_encoding(self.encoding)
        if self.ids is not None and self.id is not None:
            raise UserError("give --ids or --id, not both")

    def files(self) -> list[Any]:
        return [
            given for name, given in self.inputs().items() if name not in ("id", "where", "encoder")
        ]


@dataclass(kw_only=True)
class RecommendSettings(SearchSettings, TableSettings):
    overall: int | None = setting("The best distinct pairs of the graph.", int, bounds=(1, 2**31))
    exclude: Any = setting("Never answer with a pair of this edge list.", object, metavar="PAIRS")
    history: Any = setting(
        "Answer for the sources of these edges, new or known.", object, metavar="PAIRS"
    )
    time: str | None = setting(
        "Column of the history's times. [default: as in the graph's file, else the rows' order]",
        metavar="COL",
    )
    popularity: float | None = setting(
        "Weight of the degree term: 1 is as trained, and 0 leaves it out. [default: 1, and "
        "with dot less for a short --history]",
        float,
        bounds=(0, 1000),
    )
    explain: bool = setting(
        "Add the strongest path to each answer, and the neighbours that lead there.", bool, False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        chosen = self.ids is not None or self.id is not None
        if self.overall and (self.top or chosen or self.history is not None):
            raise UserError(
                "--overall ranks the whole graph; drop --top, --ids, --id and --history"
            )
        if self.time and self.history is None:
            raise UserError("--time names a column of --history; give that, or drop it")
        if chosen and self.history is not None:
            raise UserError("--history names the nodes to answer for; drop --ids and --id")


@dataclass(kw_only=True)
class OutlierSettings(ModelSettings):
    top: int | None = setting(
        "Only the most unusual nodes. [default: all]", int, metavar="K", bounds=(1, 2**31)
    )
    side: str | None = setting("Only one side of a bipartite graph.", choices=("src", "dst"))
    type: str | None = setting("Only one node type.", metavar="T", twice="refused")
    where: Any = setting(
        "Only nodes that have this value. Repeat it for several columns, which must all hold, or "
        "for several values of one.",
        object,
        metavar="COL=VALUE",
        twice="adds",
    )


@dataclass(kw_only=True)
class SyntheticSettings(Settings):
    nodes: int = setting("Nodes of a synthetic graph.", int, 10_000, bounds=(2, 2**31 - 1))
    edges: int | None = setting(
        "Its rows, a few of them loops or repeats. [default: 8 per node]", int, bounds=(1, math.inf)
    )
    features: int = setting("Its feature width; 0 for none.", int, 64, bounds=(0, MAX_DIM))
    communities: int | None = setting(
        "Its communities. [default: a quarter of the root of --nodes]", int, bounds=(1, math.inf)
    )
    seed: int = setting("Its seed.", int, 0, bounds=(0, 2**63 - 1))


def fit_fields() -> dict[str, Field]:
    """The flags of `fit`: those of its stages, but for any that is about other files or vectors."""
    stages = PrepareSettings, TrainSettings, EmbedSettings, EvaluateSettings
    return {f.name: f for stage in stages for f in fields(stage) if f.metadata["in_fit"]}


def read_config(path: PathLike | None) -> dict[str, Any]:
    """The settings in a TOML file, whose keys are the flags' names."""
    if path is None:
        return {}
    try:
        values = tomllib.loads(local_path(path).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"cannot read the config file {path}: {error}") from None
    return {name.replace("-", "_"): value for name, value in values.items()}
