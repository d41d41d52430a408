"""Several ranks, under real torchrun."""

import json
import socket
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

import biggae
from biggae.kernels.shards import Shard
from biggae.runs.folder import Run
from biggae.training.ranks import Ranks
from tests.helpers import (
    assert_learned,
    cli,
    embedded_bytes,
    finish,
    nearest_neighbours,
    prepared,
    start,
    torchrun,
    trainer_for,
)
from tests.rank_worker import FLAGS, PRESETS, WAYS, gradients_of, validation_of


def leaves(found, path=""):
    if not isinstance(found, dict | list | tuple):
        return {path: found}
    items = found.items() if isinstance(found, dict) else enumerate(found)
    return {k: v for key, inner in items for k, v in leaves(inner, f"{path}/{key}").items()}


def resplit(folder):
    """The worker's later graph, some of whose validation edges were trained on."""
    edges, nodes = nearest_neighbours()
    prepared(folder / "resplit", edges, nodes=nodes, split_seed=1)


def check_ranks_agree(folder, world):
    nodes, by_way = Run.open(folder / "default-whole").graph.num_nodes, []
    for way in WAYS:
        weights = [load_file(folder / way / f"weights-{rank}") for rank in range(world)]
        tables = [own.pop("table") for own in weights]
        assert sum(map(len, tables)) == nodes and max(map(len, tables)) <= nodes // world + 1
        for other in weights[1:]:
            assert_close(other, weights[0], rtol=0, atol=0)
        by_way.append(tables)
    assert_close(*by_way, atol=1e-3, rtol=0)
    alone = leaves(biggae.evaluate(folder / "default-whole"))
    for rank in range(world):
        found = json.loads((folder / f"evaluated-{rank}").read_text())
        assert leaves(found) == approx(alone, abs=1e-4)
    for name in PRESETS:
        parts, whole = (Run.open(folder / f"{name}-{way}") for way in ("parts", "whole"))
        assert_close(*(run.checkpoints.weights(24) for run in (parts, whole)), rtol=0, atol=0)
        assert embedded_bytes(parts.path) == embedded_bytes(whole.path)
        apart, one = (
            pq.read_table(path) for path in (folder / f"{name}-embedded", f"{whole.path}.parquet")
        )
        assert apart["id"].equals(one["id"])
        assert_close(*(torch.tensor(own["embedding"].to_pylist()) for own in (apart, one)))
        assert len(list(whole.path.glob("checkpoints/weights-00000024.shard-*"))) == world
        assert [row["step"] for row in parts.metrics()] == [row["step"] for row in whole.metrics()]


def test_ranks_average_gradients_stay_identical_and_resume_exactly(learnable, tmp_path):
    graph, world = learnable["dense"], 3  # whose shares are uneven; the other tests have two
    biggae.train(graph.path, tmp_path / "from-one", steps=6, **FLAGS)
    resplit(tmp_path)
    said = finish(torchrun(world, "-m", "tests.rank_worker", graph.path, tmp_path, "cpu")).stderr
    assert "resuming from step 6" in said
    assert_learned(tmp_path / "from-one")
    assert "is lost, so step 19 takes its place" in said and "from step 0" not in said
    assert_learned(tmp_path / "mended")
    carried, earlier = (Run.open(tmp_path / name) for name in ("carried", "default-whole"))
    assert carried.weights()["table"].equal(earlier.weights()["table"])
    check_ranks_agree(tmp_path, world)
    later = biggae.train(tmp_path / "resplit", tmp_path / "alone", init_from=earlier.path, steps=0)
    assert Run.open(tmp_path / "later").metrics()[0]["val_auc"] == approx(
        later["validation"]["auc"]
    )

    alone = []
    for rank in range(world):
        trainer = trainer_for(graph, **FLAGS)
        source = trainer.sampler
        parts = source.sampling, trainer.graph, source.blocks, source.negatives, source.features
        trainer.sampler = type(source)(*parts, rank, world)
        alone.append(gradients_of(trainer))
    assert not alone[0]["table"].equal(alone[1]["table"])
    mean = {name: sum(own[name] for own in alone) / world for name in alone[0]}
    validated = leaves(validation_of(trainer))
    order = torch.cat([Shard(graph.num_nodes, r, world).nodes() for r in range(world)]).argsort()
    for folder in map(tmp_path.joinpath, WAYS):
        began, of_table = (
            torch.cat([load_file(folder / f"{name}-{r}")["table"] for r in range(world)])[order]
            for name in ("start", "gradients")
        )
        assert_close(began, trainer.table.rows, atol=1e-4, rtol=1e-3)
        found = load_file(folder / "gradients-1") | {"table": of_table}
        assert_close(found, mean, atol=1e-4, rtol=1e-3)
        (found,) = {(folder / f"validation-{rank}").read_text() for rank in range(world)}
        assert leaves(json.loads(found)) == approx(validated, abs=1e-3)

    resumed = tmp_path / "default-parts"
    damaged = next(resumed.glob("checkpoints/weights-00000024.shard-0-*"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert biggae.train(graph.path, resumed, steps=100, **FLAGS)["steps"] == 100
    assert any(resumed.glob("checkpoints/weights-00000024.shard-0-*.set-aside-1"))
    assert_learned(resumed)


def test_the_jobs_run_with_fewer_edges_and_queries_than_ranks(tmp_path):
    one = prepared(tmp_path / "one", [("a", "b")])
    held = {"val_edges": [("a", "x")], "test_edges": [("b", "y")], "bipartite": True}
    few = prepared(tmp_path / "few", [("a", "y"), ("b", "x"), ("c", "z"), ("c", "x")], **held)
    script = tmp_path / "both.py"
    script.write_text(
        "import biggae, sys\nfor graph in sys.argv[1:]:\n"
        "    assert biggae.train(graph, graph + '.run', steps=12, device='cpu')['steps'] == 12"
    )
    finish(torchrun(2, script, one.path, few.path))
    found = finish(torchrun(2, "jobs/evaluate_ddp.py", f"{few.path}.run", "--json"))
    assert leaves(json.loads(found.stdout)) == approx(leaves(biggae.evaluate(f"{few.path}.run")))
    assert Run.open(f"{few.path}.run").progress.kept


def test_the_ranks_parts_equal_one_file(tmp_path):
    biggae.dataset("synthetic", tmp_path, nodes=20_000, edges=30_000, features=0)
    biggae.prepare(tmp_path / "edges.parquet", tmp_path / "g", nodes=tmp_path / "nodes.parquet")
    biggae.train(tmp_path / "g", tmp_path / "run", preset="paper", steps=1)
    finish(torchrun(2, "jobs/embed_ddp.py", tmp_path / "run", "-o", tmp_path / "parts"))
    biggae.embed(tmp_path / "run", tmp_path / "one.parquet")
    assert [pq.read_metadata(part).num_rows > 0 for part in (tmp_path / "parts").iterdir()] == [
        True
    ] * 2
    assert pq.read_table(tmp_path / "parts").equals(pq.read_table(tmp_path / "one.parquet"))


def test_ranks_divide_a_search(runs, tmp_path):
    script = tmp_path / "search.py"
    script.write_text(
        "import sys; from biggae.cli import main\n"
        "run, folder, *requests = sys.argv[1:]\n"
        "for number, (command, *flags) in enumerate(map(str.split, requests)):\n"
        "    main([command, run, '-o', f'{folder}/{number}', '--json', *flags])"
    )
    requests = "recommend --top=3 --explain", "similar --top=2", "recommend --id=5"
    said = finish(torchrun(2, script, runs["dense"], tmp_path, *requests)).stdout.splitlines()
    for number, (command, *flags) in enumerate(map(str.split, requests)):
        alone = cli(command, runs["dense"], "-o", tmp_path / "one.parquet", "--json", *flags)
        assert json.loads(said[number]) | {"output": ""} == json.loads(alone.stdout) | {
            "output": ""
        }
        parts, whole = (pq.read_table(tmp_path / name) for name in (str(number), "one.parquet"))
        assert parts.drop("score").equals(whole.drop("score"))
        assert parts["score"].to_numpy() == approx(whole["score"].to_numpy(), abs=1e-4)
    assert all(pq.read_metadata(part).num_rows == 300 for part in (tmp_path / "0").iterdir())
    with pytest.raises(biggae.UserError, match="run it alone"):
        biggae.recommend(runs["dense"], tmp_path / "no", overall=5, all_ranks=True)


@pytest.mark.parametrize(
    ("flag", "cause"), [("--lr=1e30", "the loss is not finite"), ("--dim=0", "--dim must be")]
)
def test_a_failure_stops_all_ranks_and_is_told_once(graphs, tmp_path, flag, cause):
    flags = "-o", tmp_path, "--preset=paper", "--device=cpu", flag
    found = finish(torchrun(2, "-m", "biggae", "train", graphs["dense"].path, *flags), status=1)
    assert found.stderr.count(cause) == 1


def test_an_error_on_rank_0_alone_stops_the_other(graphs, runs):
    flags = "-o", runs["bare"], "--device=cpu"
    found = finish(torchrun(2, "-m", "biggae", "train", graphs["dense"].path, *flags), status=1)
    assert found.stderr.count("trained on another graph") == 1


def test_two_agents_train_as_two_machines(learnable, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    launcher = (
        "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --local-addr 127.0.0.1 "
        f"--rdzv-backend c10d --rdzv-endpoint {endpoint} jobs/train_ddp.py"
    )
    flags = learnable["dense"].path, "-o", tmp_path, "--dim=16", "--steps=20", "--device=cpu"
    agents = [start(*launcher.split(), *flags) for _ in range(2)]
    assert "".join(finish(agent).stderr for agent in agents).count("2 rank(s) on cpu") == 1
    assert_learned(tmp_path)


def test_ranks_that_see_different_graphs_are_refused(graphs, tmp_path):
    with (
        patch.object(Ranks, "exchange", lambda self, value: [value, graphs["bare"].hash]),
        pytest.raises(biggae.UserError, match="rank 1 sees another graph"),
    ):
        biggae.train(graphs["dense"].path, tmp_path)
