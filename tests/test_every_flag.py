"""Every flag of every command, on each kind of graph: it has its effect, or is refused by name."""

import json
import re
import shlex
from functools import cache
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest

from biggae.cli import commands
from biggae.config import TrainSettings
from biggae.graph.folder import Graph
from biggae.training.train import train_run
from tests.helpers import cli, needs_dgl, triples

KINDS = {
    "plain": "--nodes=nodes.csv",
    "two-sided": "--bipartite --src-nodes=nodes.csv --dst-nodes=nodes.csv",
    "directed": "--directed --nodes=nodes.csv",
    "relational": "--directed --relation=kind --nodes=nodes.csv",
    "typed": "--src-type=src_kind --dst-type=dst_kind --relation=kind --nodes=nodes.csv",
}
TRAINING = "--dim=8 --steps=2 --model=vgae --sampler=torch --device=cpu"
USUAL = {
    "prepare": "edges.csv {kind}",
    "train": f"graph {TRAINING}",
    "fit": f"edges.csv {{kind}} {TRAINING}",
    "score": "run pairs.csv",
    "recommend": "run {relation}",
    "similar": "run {relation}",
    "match": "run {relation}",
    "embed": "run {relation}",
}

# What follows the flag. Those in SAME must leave the result as it is, and all others change it.
SAME = {
    "--overwrite": "",
    "--json": "",
    "--time-limit": "5m",
    "--device": "cpu",
    "--format": "text",
    "--src": "1",
    "--dst": "2",
    "--sep": ",",
    "--header": "",
    "--encoding": "cp1252",
    "--one-side": "",
    "--missing": "zero",
    "--sampler": "torch",
    "--checkpoint-every": "1",
    "--exact": "",
    "--unknown": "skip",
    "--run": "{out}.elsewhere",
    "--output": "{out}",
}
VALUES = SAME | {
    "--weight": "strength",
    "--min-weight": "1 --weight=strength",
    "--nodes": "other-nodes.csv",
    "--src-nodes": "other-nodes.csv",
    "--dst-nodes": "other-nodes.csv",
    "--features": "x",
    "--tags": "about",
    "--text": "about",
    "--label": "group",
    "--names": "about",
    "--bipartite": "",
    "--directed": "",
    "--val": "0.2",
    "--test": "0.2",
    "--split-seed": "1",
    "--split-by": "source",
    "--time": "at",
    "--repeats": "--time=at",
    "--append-to": "later",
    "--val-edges": "pairs.csv",
    "--test-edges": "pairs.csv",
    "--val-negatives": "pairs.csv",
    "--test-negatives": "pairs.csv",
    "--src-type": "src_kind",
    "--dst-type": "dst_kind",
    "--target": "treats",
    "--non-edges": "pairs.csv",
    "--within": "region",
    "--type": "odd",
    "--config": "settings.toml",
    "--encoder": "tests.encoders:Convolution",
    "--preset": "paper",
    "--model": "gae",
    "--decoder": "pair",
    "--no-features": "",
    "--no-table": "",
    "--dim": "6",
    "--hidden": "6",
    "--fanout": "1",
    "--batch-size": "9",
    "--negatives": "5",
    "--temperature": "0.5",
    "--patience": "0",
    "--encoder-args": "width=3",
    "--lr": "0.1",
    "--steps": "1",
    "--seed": "1",
    "--bf16": "",
    "--half-table": "",
    "--init-from": "run",
    "--edges": "train",
    "--graph": "later",
    "--side": "dst",
    "--relation": "{other_relation}",
    "--sigma": "",
    "--k": "2",
    "--embeddings": "vectors.csv",
    "--prior": "0.01",
    "--top": "3",
    "--ids": "ids.txt",
    "--id": "4",
    "--candidates": "{candidates}",
    "--where": "region=south",
    "--overall": "5",
    "--exclude": "every-pair.csv",
    "--history": "pairs.csv",
    "--popularity": "50",
    "--explain": "",
}
EVERY, TYPED, ONE_SIDE = set(KINDS), set(KINDS) - {"plain", "two-sided"}, set(KINDS) - {"two-sided"}
UNTYPED, RELATIONS = EVERY - {"typed"}, {"relational", "typed"}
READING = "prepare fit"
ANSWERING = "embed evaluate score recommend similar match outliers report export"
REFUSED = [  # flag, commands, kinds
    ("--bipartite", READING, ONE_SIDE),  # whose node table is --nodes
    ("--one-side", READING, {"two-sided", "typed"}),
    ("--nodes", READING, {"two-sided"}),
    ("--src-nodes", READING, ONE_SIDE),
    ("--dst-nodes", READING, ONE_SIDE),
    ("--preset", "train fit", TYPED),
    ("--time", "recommend", EVERY),  # without --history
    ("--encoder-args", "train fit", EVERY),  # without --encoder
    ("--hidden", "train fit", EVERY),  # with the default preset
    ("--encoder", ANSWERING, EVERY),  # for a run without one
    ("--sigma", "embed fit", {"directed"}),
    ("--sigma", "embed", RELATIONS),
    ("--side", "embed recommend similar fit", {"plain"}),
    ("--side", "fit", RELATIONS),
    ("--side", "outliers", ONE_SIDE),
    ("--relation", "embed score recommend similar match", EVERY - RELATIONS),
    ("--relation", "score", RELATIONS),  # whose pairs have others
    ("--embeddings", "evaluate", {"relational"}),
    ("--src-type", READING, UNTYPED),  # without --dst-type
    ("--dst-type", READING, UNTYPED),
    ("--target", READING, UNTYPED),
    ("--type", "embed recommend similar outliers fit", UNTYPED),
]
CASES = [
    pytest.param(name, flag, marks=[needs_dgl] * (flag == "--encoder"))
    for name, command in commands.commands.items()
    for option in command.params
    if name != "dataset" and isinstance(option, click.Option)
    for flag in option.opts[-1:]
]


@pytest.fixture(scope="module", params=KINDS)
def kind(request, tmp_path_factory):
    """The name of a kind of graph, in a folder with its files and a run."""
    edges, numbers = triples(nodes=32, rows=200, groups=4)[0].to_pandas(), np.arange(32)
    nodes = pd.DataFrame({"id": numbers, "x": np.sin(numbers), "y": np.cos(numbers)})
    nodes = nodes.assign(group=numbers % 4, about=["big red|old", "small blue"] * 16)
    nodes = nodes.assign(region=np.where(numbers < 20, "north", "south"))
    parity = np.array(["even", "odd"])
    edges = edges.assign(src_kind=parity[edges.src % 2], dst_kind=parity[edges.dst % 2])
    if typed := request.param == "typed":
        nodes = nodes.assign(type=parity[numbers % 2])
    both_sides = pd.concat(nodes[["id", "x", "y"]].assign(side=side) for side in ("src", "dst"))
    pairs = edges[["src", "dst", "kind", "src_kind", "dst_kind"]][:12]
    pairs = pairs.assign(dst=(pairs.dst + 14) % 32)
    tables = {
        "edges": edges,
        "later": edges[20:],
        "nodes": nodes,
        "other-nodes": nodes.assign(x=0.5),
        "pairs": pairs.drop(columns=[] if typed else ["src_kind", "dst_kind"]),
        "every-pair": pd.DataFrame({"src": 4, "dst": numbers}),
        "vectors": nodes[["id", "x", "y", "type"]]
        if typed
        else both_sides[: 32 if request.param == "plain" else None],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("flags"))
        patch.setattr("biggae.rerank.folds.WANTED_EDGES", 20)
        patch.setattr("biggae.evaluation.plots._data_url", lambda figure: "")
        patch.setattr("biggae.evaluation.report._map", lambda *_: None)
        patch.setattr("biggae.models.decoders.cosine.POPULARITY_WEIGHTS", (0.07,))  # and never 0
        for name, table in tables.items():
            table.to_csv(f"{name}.csv", index=False)
        Path("ids.txt").write_text("4\n6\n8\n")
        Path("candidates.txt").write_text("5\n7\n9\n" if typed else "4\n6\n8\n")
        Path("settings.toml").write_text("seed = 1")
        for name, output in {"edges.csv": "graph", "later.csv": "later"}.items():
            assert cli("prepare", name, "-o", output, *KINDS[request.param].split()).status == 0
        settings = TrainSettings(dim=8, steps=8, patience=0, model="vgae", device="cpu")
        train_run(Graph.open("graph"), Path("run"), settings)
        yield request.param


def outcome(kind, command, flag=None):
    """What it wrote and printed, or its message."""
    out = f"out-{command}{flag}"
    words = {
        "kind": KINDS[kind],
        "out": out,
        "candidates": "candidates.txt" if command == "recommend" else "ids.txt",
        "relation": "--relation=follows" * (kind in RELATIONS),
        "other_relation": "kind" if command in READING.split() else "causes",
    }
    usual = shlex.split(USUAL.get(command, "run").format(**words))
    arguments = [word for word in usual if word.partition("=")[0] != flag]
    arguments += shlex.split(f"{flag} {VALUES[flag]}".format(**words)) if flag else []
    found = cli(command, *arguments, "--json", *["-o", out] * (command != "evaluate"))
    if found.status:
        assert found.status == 2 and not Path(out).exists(), found.stderr
        return found.stderr.partition("error: ")[2]
    printed = re.sub(
        r'"(\w*seconds|output|run|graph)": [^,]*', "", json.dumps(json.loads(found.stdout))
    )
    files = [Path(out)] if Path(out).is_file() else sorted(Path(out).rglob("*"))
    stored = ".parquet", ".npy", ""  # the others hold times and paths
    return printed, [
        path.read_bytes() for path in files if path.suffix in stored and path.is_file()
    ]


without_it = cache(outcome)


@pytest.mark.parametrize(("command", "flag"), CASES)
def test_it_works_or_is_refused_by_name(kind, command, flag):
    found = outcome(kind, command, flag)
    refused = any(
        flag == own and command in names.split() and kind in kinds for own, names, kinds in REFUSED
    )
    if refused:
        assert flag in found
    else:
        assert not isinstance(found, str), found
        given = re.sub(r"=\w*kind", "", KINDS[kind]).split() if command in READING else []
        assert (found == without_it(kind, command)) == (flag in [*SAME, *given])
