"""Programs written against a release keep working. Each release adds a `surface.json`."""

import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest

import biggae
from biggae.cli import commands
from tests.helpers import triples

RELEASES = [
    json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("fixtures/**/surface.json"))
]
PARAMETERS = [pair for release in RELEASES for pair in release["parameters"].items()]


def parameters_of(name):
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(attrgetter(name)(biggae)).parameters.values()
    ]


def results_of_the_commands():
    edges, short = triples(nodes=64, rows=700)[0], {"dim": 8, "steps": 4}
    return {
        "dataset": biggae.dataset("synthetic", "d", nodes=300),
        "fit": biggae.fit("d/edges.parquet", "z", nodes="d/nodes.parquet", **short),
        "fit paper": biggae.fit(edges, "p", preset="paper", model="vgae", **short),
        "fit two-sided": biggae.fit(edges, "t", bipartite=True, **short),
        "fit directed": biggae.fit(edges, "di", directed=True, **short),
        "fit relations": biggae.fit(edges, "k", directed=True, relation="kind", **short),
        "train": biggae.train("z.run/graph", "again", **short),
        "embed": biggae.embed("z.run", "z"),
        "score": biggae.score("z.run", [(1, 2)], "s"),
        "recommend": biggae.recommend("z.run", "r"),
        "similar": biggae.similar("z.run", "l"),
        "match": biggae.match("z.run", "m"),
        "report": biggae.report("z.run", "h"),
        "export": biggae.export("z.run", "e"),
    }


@pytest.mark.parametrize("release", RELEASES)
def test_names_and_flags_remain(release):
    assert set(release["names"]) <= set(biggae.__all__)
    for name, flags in release["flags"].items():
        options = commands.commands[name].params
        assert set(flags) <= {flag for o in options for flag in (*o.opts, *o.secondary_opts)}


@pytest.mark.parametrize(("name", "released"), PARAMETERS)
def test_parameters_remain_and_new_ones_are_optional(name, released):
    now = parameters_of(name)
    assert [parameter for parameter in now if parameter in released] == released
    assert all("=" in added or added.startswith("VAR_") for added in set(now) - set(released))
    positional = [parameter for parameter in released if parameter.startswith("POSITIONAL")]
    assert now[: len(positional)] == positional


def test_json_keys_remain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = json.loads(json.dumps(results_of_the_commands()))
    for command, paths in (pair for release in RELEASES for pair in release["keys"].items()):
        for path in paths:
            value = results[command]
            for key in path.split("."):
                value = value[-1] if isinstance(value, list) else value
                assert key in value, f"{command} lost {path}"
                value = value[key]


def test_the_documented_import_of_the_dense_reference(graphs):
    import biggae.nn.dense
    from biggae.data.graph import Graph
    from biggae.model.dense import DenseReference

    assert biggae.nn.dense.DenseReference is DenseReference
    assert DenseReference(Graph.open(graphs["dense"].path), dim=3).fit(steps=1).shape == (200, 3)
