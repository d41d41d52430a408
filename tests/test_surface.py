"""Programs written against a release keep working. `fixtures/surface.json` only ever grows."""

import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest

import biggae
from biggae.cli import commands

RELEASED = json.loads((Path(__file__).parent / "fixtures/surface.json").read_text())


def test_names_and_flags_remain():
    assert set(RELEASED["names"]) <= set(biggae.__all__)
    for name, flags in RELEASED["flags"].items():
        options = commands.commands[name].params
        assert set(flags) <= {flag for o in options for flag in (*o.opts, *o.secondary_opts)}


@pytest.mark.parametrize(("name", "released"), RELEASED["parameters"].items())
def test_parameters_remain_and_new_ones_are_optional(name, released):
    now = [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(attrgetter(name)(biggae)).parameters.values()
    ]
    assert [parameter for parameter in now if parameter in released] == released
    assert all("=" in added or added.startswith("VAR_") for added in set(now) - set(released))


def test_json_keys_remain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = {
        "dataset": biggae.dataset("synthetic", "d", nodes=300),
        "fit": biggae.fit("d/edges.parquet", "z", nodes="d/nodes.parquet", dim=8, steps=4),
        "embed": biggae.embed("z.run", "z"),
        "score": biggae.score("z.run", [(1, 2)], "s"),
        "recommend": biggae.recommend("z.run", "r"),
        "match": biggae.match("z.run", "m"),
        "report": biggae.report("z.run", "h"),
    }
    for command, paths in RELEASED["keys"].items():
        for path in paths:
            value = json.loads(json.dumps(results[command]))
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
