"""Timed training, of biggae or a peer. Each function here runs in a process of its own."""

import importlib.util
import math
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import DEVICE, Row, peak_mebibytes
from benchmarks.peers.inputs import DIM, FANOUT, HIDDEN
from biggae.graph.folder import Graph
from biggae.metrics import estimates

VGAE = {"preset": "paper", "model": "vgae", "hidden": HIDDEN, "dim": DIM, "fanout": str(FANOUT)}
CLASSES = {
    "DGL": "benchmarks.peers.stock_dgl:StockDgl",
    "DGL, ÂX precomputed": "benchmarks.peers.stock_dgl:PrecomputedDgl",
    "PyG": "benchmarks.peers.pyg:Pyg",
    "plain torch": "benchmarks.peers.plain_torch:PlainTorch",
    "dense reference": "benchmarks.contenders:Dense",
    "biggae VGAE": "benchmarks.contenders:BiggaeVgae",
    "biggae VGAE, single edges": "benchmarks.contenders:BiggaeSingleEdges",
    "biggae VGAE, single edges, float32": "benchmarks.contenders:BiggaeFloat32",
    "biggae table": "benchmarks.contenders:BiggaeTable",
    "biggae default": "benchmarks.contenders:Biggae",
    "biggae default, float32": "benchmarks.contenders:BiggaeWideFloat32",
    "biggae default, 128 wide": "benchmarks.contenders:BiggaeWide",
}


class Biggae:
    settings: dict[str, Any] = {"dim": DIM}  # noqa: RUF012
    changes: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self, graph: Path, nodes: Path | None, batch_size: int | None, seed: int = 0
    ) -> None:
        from biggae.config import TrainSettings
        from biggae.kernels.threads import kernel_threads
        from biggae.models.presets.base import Shape
        from biggae.models.presets.registry import resolve
        from biggae.training.ranks import join_ranks, repeatable
        from biggae.training.sizing import Needs, place
        from biggae.training.start import initialise
        from biggae.training.trainer import Trainer

        self.graph = opened = Graph.open(graph)
        asked = TrainSettings(**self.settings, batch_size=batch_size, seed=seed)
        preset = replace(resolve(asked, Shape.of(opened, opened.transform)), **self.changes)
        with join_ranks(DEVICE) as ranks:
            homes = place(Needs.of(preset, opened), ranks.device, "auto")
            self.trainer = Trainer(opened, preset, ranks, homes=homes, sampler=asked.sampler)
        initialise(self.trainer)
        self.batch_size = preset.batch_size * ranks.world
        self.negatives = f"pools of {preset.negatives}"
        self._steps, self._as_in_train = (
            self.trainer.steps(0),
            ExitStack(),
        )  # until the process ends
        self._as_in_train.enter_context(kernel_threads())
        self._as_in_train.enter_context(repeatable(ranks.device))

    def step(self) -> None:
        next(self._steps)

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        """With the first score weights: validation's choice would flatter the curve."""
        from biggae.kernels.features import FeatureStore
        from biggae.kernels.propagation import WholeGraph
        from biggae.models.layerwise import Layerwise

        graph, trainer = self.graph, self.trainer
        whole = WholeGraph(graph.adjacency("train"))
        x = FeatureStore(graph.features(graph.transform)) if graph.transform else None
        return whole.fill(
            Layerwise(
                trainer.model, whole, x, trainer.table.product if trainer.table else None
            ).embeddings
        )


class BiggaeVgae(Biggae):
    settings = VGAE
    changes = {"run_length": 4}  # noqa: RUF012  (as on the large graph, wherever it is tried)


class BiggaeSingleEdges(BiggaeVgae):
    changes = {"run_length": 1}  # noqa: RUF012  (as the peers draw them)


class BiggaeFloat32(BiggaeSingleEdges):
    settings = VGAE | {"bf16": False}  # as the peers multiply


class BiggaeTable(Biggae):
    """The model of `peers/plain_torch.py`: a table of 64 and the degree, and uniform negatives."""

    settings = {"dim": 65, "fanout": str(FANOUT)}  # noqa: RUF012
    changes = {"smoothing": 0, "hub_negatives": 0, "self_weight": 0, "table_lr": 0.4}  # noqa: RUF012
    changes |= {"near_negatives": False, "least_temperature": 0}
    changes |= {"prior_weight": 1.0, "degree_discount": 0}


class BiggaeWide(Biggae):
    settings = {"dim": 128}  # noqa: RUF012
    changes = {"smoothing": 0}  # noqa: RUF012


class BiggaeWideFloat32(BiggaeWide):
    settings = BiggaeWide.settings | {"bf16": False}


class Dense:
    negatives = "all pairs"

    def __init__(self, graph: Path, nodes: Path | None, batch_size: int, seed: int = 0) -> None:
        from biggae.models.dense import DenseReference

        opened = Graph.open(graph)
        self.batch_size = opened.summary["train_edges"]
        self.model = DenseReference(opened, True, hidden=HIDDEN, dim=DIM, seed=seed)
        self._optimiser = torch.optim.Adam(self.model.parameters(), lr=0.01)

    def step(self) -> None:
        self._optimiser.zero_grad()
        self.model.loss(with_value=False).backward()
        self._optimiser.step()

    def embeddings(self) -> Tensor:
        return self.model.encode()[0].detach()


def imported(name: str, allocator: bool) -> Any:
    """The contender's class. Imports are done here, outside every timing."""
    module, kind = CLASSES[name].split(":")
    if name.startswith("biggae"):
        os.environ["DGLBACKEND"] = "pytorch"
        for needed in ("dgl", "biggae.training.train", "biggae.graph.prepare"):
            if importlib.util.find_spec(needed):
                importlib.import_module(needed)
    else:
        torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # its first use imports for seconds
    if allocator:
        importlib.import_module("biggae").tune_process()
    return getattr(importlib.import_module(module), kind)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()


def throughput(
    name: str, graph: str, nodes: str | None, batch_size: int, seconds: float, allocator: bool
) -> Row:
    """Whole steps for `seconds`. The moments are the start, and the first and last step's ends."""
    kind = imported(name, allocator)
    started = now()
    contender = kind(Path(graph), nodes and Path(nodes), batch_size)
    contender.step()
    ready, taken = now(), 0
    while taken < 2 or time.monotonic() - ready < seconds:
        contender.step()
        taken += 1
    return {
        "moments": [started, ready, now()],
        "edges": taken * contender.batch_size,
        "negatives": contender.negatives,
        "peak_mib": peak_mebibytes(),
    }


def curve(
    name: str,
    graph: str,
    edges: str,
    nodes: str | None,
    batch_size: int | None,
    seconds: float,
    seed: int,
) -> Row:
    """Validation AUC against time from the files. The clock stops while it is measured."""
    kind, split = imported(name, allocator=True), Graph.open(graph)
    pairs = split.pairs("val"), split.pairs("val_negatives")
    with tempfile.TemporaryDirectory() as folder:
        started, path = now(), Path(graph)
        if name.startswith("biggae"):  # peers are handed the split; biggae makes it again
            path = Path(folder, "graph")
            asked = split.manifest["request"]["settings"]
            importlib.import_module("biggae").prepare(edges, path, nodes=nodes, **asked)
        contender = kind(path, nodes and Path(nodes), batch_size, seed)
        spent, points = now() - started, []
        setup = spent
        while True:
            z = contender.embeddings().numpy()
            positive, negative = (np.einsum("ij,ij->i", z[src], z[dst]) for src, dst in pairs)
            points.append([spent, estimates.auc(positive, negative).value])
            if spent >= seconds:
                return {"points": points, "peak_mib": peak_mebibytes()}
            resumed, pause = now(), min(seconds - spent, max(0.1, 0.3 * (spent - setup)))
            while now() - resumed < pause:
                contender.step()
            spent += now() - resumed


def stages(name: str, graph: str, batch_size: int) -> Row:
    """Milliseconds of a step by stage, and what its matrix products and random reads alone take."""
    contender = imported(name, allocator=True)(Path(graph), None, batch_size)
    trainer, totals = (
        contender.trainer,
        dict.fromkeys(["sample", "blocks", "model", "update"], 0.0),
    )

    def timed(owner: Any, method: str, stage: str) -> None:
        inner = getattr(owner, method)

        def call(*arguments: Any, **keywords: Any) -> Any:
            started = now()
            result = inner(*arguments, **keywords)
            totals[stage] += now() - started
            return result

        setattr(owner, method, call)

    for _ in range(30):
        contender.step()
    timed(trainer.sampler.blocks, "picker", "sample")
    timed(trainer.sampler, "batch", "blocks")
    timed(trainer, "gradients", "model")
    timed(trainer, "step", "update")
    for _ in range(100):
        contender.step()
    totals["blocks"] -= totals["sample"]
    totals["update"] -= totals["model"]
    found = {stage: 10 * total for stage, total in totals.items()}

    flops = _operations(contender)
    rows = len(trainer.sampler.batch(0).subgraph.blocks[-1].entries.columns.unique())
    matrix = trainer.table.rows if trainer.table else trainer.sampler.features.matrix
    rows *= 3 if trainer.table else 1  # a table's are read, and then read and written
    peak_flops, peak_rows = _machine_limits(
        matrix, torch.bfloat16 if trainer.bf16 else torch.float32
    )
    limit = 1000 * (flops / peak_flops + rows / peak_rows)
    return found | {"limit": limit, "gflops": peak_flops / 1e9, "million_rows": peak_rows / 1e6}


def _operations(contender: Biggae) -> float:
    """In a step's matrix products. torch makes them here, so that its profiler sees them."""
    batch, trainer = next(contender.trainer.batches(0)), contender.trainer
    with (
        patch("biggae.kernels.products.LEAST_ROWS", math.inf),
        torch.profiler.profile(with_flops=True) as profile,
    ):
        trainer.step(*batch, 1)
    flops = sum(event.flops for event in profile.key_averages() if event.key == "aten::mm")
    if trainer.sampler.sampling.in_place:  # the first layer, forwards and backwards
        entries = len(batch[0].subgraph.blocks[0].entries.columns)
        flops += 4 * entries * trainer.model.encoder.first.numel()
    return flops


def _machine_limits(matrix: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """Operations in the step's own precision, and random rows of its own matrix, a second."""
    from biggae.kernels import Csr, product

    square, products, reads = torch.randn(1024, 1024).to(dtype), [], []
    for rows in torch.randint(len(matrix), (200, 50_000)):
        sums = Csr(torch.arange(0, len(rows) + 1, 50), rows, torch.ones(len(rows)))
        for multiply in (torch.mm, product):
            started = now()
            multiply(square, square)
            products.append(now() - started)
        started = now()
        sums @ matrix
        reads.append(now() - started)
    return 2 * 1024**3 / min(products), 50_000 / min(reads)


def inference(name: str, graph: str, nodes: str, run: str) -> Row:
    """Exact embeddings into memory. biggae opens its files within the time; DGL's are loaded."""
    kind = imported(name, allocator=True)
    if name == "DGL":
        peer = kind(Path(graph), Path(nodes), 1024)
        times = []
        for batch_size in (8192, 65_536):
            started = now()
            peer.layerwise(batch_size)
            times.append(now() - started)
        return {"seconds": min(times)}
    from biggae.runs.embedding import Embeddings
    from biggae.runs.folder import Run

    started = now()
    Embeddings(Run.open(run), "train").matrix()
    return {"seconds": now() - started}
