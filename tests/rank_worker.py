"""What test_ranks.py runs under torchrun: GRAPH FOLDER DEVICE."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

import biggae
from biggae.console import on_stderr
from biggae.graph.folder import Graph
from biggae.kernels import CPU, Csr, move
from biggae.training.mail import SharedMail
from biggae.training.ranks import join_ranks
from biggae.training.table import Table
from tests.helpers import trainer_for
from tests.stand_in import DEVICE, THERE, same_noise_in_each_row, standing_in
from tests.test_gpu_step import after_steps, assert_same_steps

FLAGS = {"model": "vgae", "dim": 9, "batch_size": 32, "fanout": "3"}
PRESETS = {"default": {}, "paper": {"preset": "paper", "no_features": True}}
PRESETS["nodes"] = {"preset": "nodes"}


SAMPLED = {"ALL_CANDIDATES_TO": 0, "HUBS": 20, "UNIFORM": 100}  # as in a large graph
WAYS = "memory", "sockets"


def gradients_of(trainer):
    rows, matrix, grad = trainer.gradients(*next(trainer.batches(0)))[1]()
    table = torch.zeros_like(trainer.table.rows).index_copy_(0, rows, matrix @ grad)
    return {name: p.grad for name, p in trainer.trainable().items()} | {"table": table}


def validation_of(trainer):
    with patch.multiple("biggae.metrics.top", **SAMPLED):
        vars(trainer).pop("_validator", None)
        return trainer.validate(trainer.model, trainer.table).figures | trainer.ndcg_of_paths()


def look_inside(graph, folder, ranks):
    folder.mkdir(exist_ok=True)
    trainer = trainer_for(Graph.open(graph), ranks=ranks, **FLAGS)
    shares = folder.name == "memory" and ranks.device.type == "cpu"
    assert isinstance(ranks.mail, SharedMail) == (trainer.table.shards is not None) == shares
    save_file({"table": trainer.table.rows}, folder / f"start-{ranks.rank}")
    save_file(gradients_of(trainer), folder / f"gradients-{ranks.rank}")
    (folder / f"validation-{ranks.rank}").write_text(json.dumps(validation_of(trainer)))
    if ranks.device == CPU:  # as `embed` reads shards that lie on GPUs
        entries = Csr.selecting(torch.arange(ranks.rank, 40))
        with trainer.table.shared():
            expected = trainer.table.product(entries)
        with standing_in(1 << 30):
            table = Table.of(trainer.table.rows.to(DEVICE), trainer.table.num_nodes, ranks)
            assert table.product(move(entries, DEVICE)).cpu().equal(expected)
    for step, batch in zip(range(1, 9), trainer.batches(0), strict=False):
        trainer.step(*batch, step)
    save_file(trainer.weights(), folder / f"weights-{ranks.rank}")


def check_steps_on_the_stand_in(graph, ranks):
    """With padded batches, and the table and the gradients sent as between GPUs."""
    build = partial(trainer_for, Graph.open(graph), {"smoothing": 2}, sampler="torch", **FLAGS)
    with same_noise_in_each_row():
        with standing_in(1 << 30):
            found = after_steps(build(replace(ranks, device=DEVICE), THERE["homes"]), 2)
        assert_same_steps(build(ranks), found)


def main(graph, folder, device):
    with join_ranks(device) as ranks:
        look_inside(graph, folder / "memory", ranks)
    with (
        join_ranks(device) as ranks,
        patch.dict(os.environ, LOCAL_WORLD_SIZE="1"),
        patch("biggae.training.table.CHUNK_ROWS", 300),
    ):
        look_inside(graph, folder / "sockets", ranks)
        if device == "cpu":
            check_steps_on_the_stand_in(graph, ranks)
    del ranks  # which holds the group
    for name, flags in PRESETS.items():
        flags = FLAGS | flags | {"device": device}
        biggae.train(graph, folder / f"{name}-whole", steps=24, **flags)
        for steps in (7, 24):
            biggae.train(graph, folder / f"{name}-parts", steps=steps, **flags)
        biggae.embed(folder / f"{name}-whole", folder / f"{name}-embedded", device=device)
    with patch("biggae.kernels.propagation.CHUNK_ROWS", 300):
        found = biggae.evaluate(folder / "default-whole", all_ranks=True, device=device)
    (folder / f"evaluated-{os.environ['RANK']}").write_text(json.dumps(found))
    biggae.train(graph, folder / "from-one", steps=60, **FLAGS, device=device)
    biggae.train(
        graph, folder / "carried", steps=0, init_from=folder / "default-whole", device=device
    )
    for steps in (2, 4):  # it must leave out of validation what the first run trained on
        earlier = {"init_from": folder / "default-whole", "device": device}
        biggae.train(folder / "resplit", folder / "later", steps=steps, **earlier)
    shards = {"steps": 19, "checkpoint_every": 1, "device": device, "dim": 16}
    best = biggae.train(graph, folder / "mended", **shards)["kept_step"]
    assert best < 18
    with join_ranks(device) as ranks:
        for step in {0, best} if ranks.leads else ():
            next(folder.glob(f"mended/checkpoints/weights-{step:08}.shard-0-*")).unlink()
    biggae.train(graph, folder / "mended", **shards)
    # A thread of a group that is left over can abort the process as it ends.
    threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
    assert "pt_gloo_runloop\n" not in threads


if __name__ == "__main__":
    with on_stderr():
        main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
