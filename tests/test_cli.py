import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import biggae
from biggae.training import sizing
from tests.helpers import (
    ROOT,
    cli,
    communities,
    embedded_bytes,
    files_in,
    finish,
    needs_dgl,
    read_embeddings,
    refusal,
    start,
)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for table, name in zip(communities(), ("edges", "nodes"), strict=True):
        pq.write_table(table, f"{name}.parquet")
    return tmp_path


def test_help_needs_no_torch():
    found = finish(start("-X", "importtime", "-m", "biggae", "--help"))
    assert "recommend" in found.stdout
    assert " click" in found.stderr and " torch" not in found.stderr


def test_fit_prints_one_json_object_and_writes_the_contracted_file(here):
    flags = "--nodes", here / "nodes.parquet", "--dim=12", "--steps=10", "--json"
    output = here / "z.parquet"
    found = finish(start("-m", "biggae", "fit", here / "edges.parquet", "-o", output, *flags))
    result = json.loads(found.stdout)
    assert result["nodes"] == 200 and 0.75 < result["test"]["auc"] <= 1
    assert f"biggae recommend {output}.run" in found.stderr
    schema = pq.read_schema(output)
    assert schema.types == [pa.int64(), pa.list_(pa.float32(), 12)]
    assert schema.metadata[b"biggae.metric"] == b"inner_product"
    ids, z = read_embeddings(output)
    assert ids == list(range(200)) and np.isfinite(z).all()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("prepare absent.csv -o g", "absent.csv does not exist"),
        ("prepare edges.parquet -o g --src from", "no column 'from'"),
        ("prepare null.parquet -o g", "null.parquet, row 2, column 'dst'"),
        ("prepare cut.parquet -o g", "not a whole parquet file"),
        ("prepare edges.parquet -o mine", "'notes.txt'"),
        ("prepare edges.parquet -o mine --overwrite", "'notes.txt'"),
        ("prepare edges.parquet -o nodes.parquet", "is a file"),
        ("prepare edges.parquet -o g --val 0.6 --test 0.4", "no training edges"),
        ("prepare ftp://host/edges -o g", "needs a file system"),
        ("fit edges.parquet -o z --dim 0", "--dim"),
        ("fit edges.parquet -o z --lr nan", "--lr"),
        ("fit edges.parquet -o z --fanout 10,x", "--fanout"),
        ("fit edges.parquet -o z --hidden 8", "no hidden layer"),
        ("fit edges.parquet -o z --depth 3", "--depth"),
        ("fit edges.parquet -o z --config mine/notes.txt", "config file"),
        ("fit edges.parquet -o z --run mine", "not a RUN"),
        ("fit edges.parquet -o nodes.parquet --overwrite", "biggae did not write it"),
        ("fit edges.parquet -o edges.parquet", "is an input"),
        ("fit absent.csv -o z", "does not exist"),
        ("train mine -o run", "biggae prepare"),
        ("embed mine -o z", "biggae train"),
        ("dataset reddit -o d", "choose cora"),
    ],
)
def test_a_mistake_is_one_message_and_changes_no_file(here, command, words):
    pq.write_table(pa.table({"src": [1, 2], "dst": [2, None]}), "null.parquet")
    (here / "cut.parquet").write_bytes((here / "edges.parquet").read_bytes()[:-9])
    (here / "mine").mkdir()
    (here / "mine/notes.txt").write_text("my own notes")
    before = files_in(here), sorted(here.iterdir())
    assert words in refusal(*command.split())
    assert (files_in(here), sorted(here.iterdir())) == before


def test_a_graph_is_reused_refused_or_overwritten(here):
    command = "prepare", "edges.parquet", "-o", "g"
    assert cli(*command).status == 0
    assert "reusing" in cli(*command).stderr
    assert "--val" in refusal(*command, "--val=0.2")
    pq.write_table(communities(seed=1)[0], "edges.parquet")
    assert "the edge list" in refusal(*command)
    assert json.loads(cli(*command, "--val=0", "--overwrite", "--json").stdout)["val_edges"] == 0


def test_flags_take_precedence_over_a_config_file(graphs, here):
    (here / "c.toml").write_text("dim = 6\nbatch-size = 32\nfanout = [3, 2]\nsteps = 1\n")
    found = cli("train", graphs["bare"].path, "-o", "run", "--config=c.toml", "--dim=8", "--json")
    plan = json.loads(found.stdout)["settings"]
    assert (plan["dim"], plan["batch_size"], plan["fanouts"]) == (8, 32, [3, 2])


def test_a_plan_that_cannot_fit_is_refused_before_it_starts(graphs, here, monkeypatch):
    monkeypatch.setattr(sizing, "available_bytes", lambda: 100 << 20)
    assert "--batch-size" in refusal("train", graphs["bare"].path, "-o", "run")
    assert not (here / "run").exists()


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_deleting_derived_arrays_changes_no_result(here, preset):
    biggae.prepare("edges.parquet", "g", nodes="nodes.parquet", weight="strength")
    results = []
    for run in ("a", "b"):
        biggae.train("g", run, preset=preset, dim=8, steps=5)
        results.append((embedded_bytes(run), biggae.evaluate(run)))
        shutil.rmtree("g/derived")
    assert results[0] == results[1]


def test_control_characters_in_ids_do_not_reach_the_terminal(here):
    (here / "e.csv").write_text("src,dst\n\x1b[2Ja,b\nb,c\n")
    found = cli("prepare", "e.csv", "-o", "g")
    assert "[2Ja" in found.stderr and "\x1b" not in found.stderr


@needs_dgl
def test_the_library_changes_nothing_in_its_process_and_prints_nothing(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "DGLBACKEND"}
    guest = start(ROOT / "tests/guest.py", cwd=tmp_path, env=env | {"OMP_NUM_THREADS": "2"})
    assert finish(guest) == (0, "", "")
