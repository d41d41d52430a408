"""A step on a GPU. `counts` needs no card; the other parts run on BIGGAE_DEVICE.

They take gowalla from BIGGAE_DATA, or else make a graph of its size.
"""

import sys
import time
from collections import Counter
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import biggae
from benchmarks.contenders import imported, now
from benchmarks.harness import (
    DEVICE,
    WORK,
    Results,
    Row,
    data_folder,
    in_process,
    markdown_table,
    run_parts,
    split_of,
)
from biggae.graph import Graph

RESULTS = Results(f"gpu-{DEVICE}")
SECONDS, WARM_UP, PROFILED = 4, 5, 20
TRITON, CUDA_GRAPH = {"BIGGAE_TRITON": "1"}, {"BIGGAE_CUDA_GRAPH": "1"}
WAYS = {"as it comes": {}, "CUDA graph": CUDA_GRAPH, "Triton": TRITON, "both": TRITON | CUDA_GRAPH}
WAYS = WAYS if DEVICE != "cpu" else {"as it comes": {}}
PAPER = {"preset": "paper", "model": "vgae"}
failures: list[str] = []


@cache
def _graph() -> Path:
    if data_folder("gowalla").exists():
        return split_of("gowalla", 0)
    folder, graph = WORK / "like-gowalla", WORK / "like-gowalla-graph"
    if not graph.exists():
        biggae.dataset("synthetic", folder, nodes=196_591, edges=950_327, features=0)
        biggae.prepare(folder / "edges.parquet", graph, val=0.05, test=0.1)
    return graph


def _measured(function: str, env: dict[str, str], **arguments: Any) -> Row | None:
    """A way that fails must not cost the others' figures."""
    measure = partial(
        in_process, f"benchmarks.gpu:{function}", env=env, graph=_graph(), **arguments
    )
    try:
        return RESULTS.once(measure, part=function, env=env, **arguments)
    except RuntimeError as error:
        failures.append(f"{arguments} {env}: {error}")
        return None


def stepping(graph: str, name: str) -> Row:
    """Steps for some seconds, and then a few under the profiler, which slows the host."""
    contender = imported(name, allocator=True)(Path(graph), None, 4096)
    for _ in range(WARM_UP):
        contender.step()
    started, taken = now(), 0
    while now() - started < SECONDS:  # which waits for the card every ten steps, as `train` does
        for _ in range(10):
            contender.step()
        taken += 10
    seconds = (now() - started) / taken
    with torch.profiler.profile() as profile:
        for _ in range(PROFILED):
            contender.step()
        now()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    times = Counter[str]()
    for kernel in kernels:
        times[kernel.name[:60]] += kernel.time_range.elapsed_us() / PROFILED
    return {
        "rate": contender.batch_size / seconds,
        "busy": times.total() / 1e6 / seconds,
        "kernels": len(kernels) / PROFILED,
        "longest": times.most_common(10),
    }


def _race(bar: tuple[str, Row | None], name: str) -> str:
    rows = [bar] + [
        (f"biggae, {way}", _measured("stepping", env, name=name)) for way, env in WAYS.items()
    ]
    lines = [
        [label, "failed", "", "", ""] if not row else [
            label, f"{row['rate']:,.0f}", f"{row['rate'] / bar[1]['rate']:.1f}×" if bar[1] else "",
            f"{row['busy']:.0%}", f"{row['kernels']:.0f}",
        ]
        for label, row in rows
    ]  # fmt: skip
    return markdown_table(["", "edges/s", "ratio", "card busy", "kernels a step"], lines)


def race() -> str:
    """The same featureless model in plain torch and in biggae, on the same card."""
    card = torch.cuda.get_device_name() if DEVICE != "cpu" else "no GPU"
    found = _race(("plain torch", _measured("stepping", {}, name="plain torch")), "biggae table")
    return f"{card}, torch {torch.__version__}, {_graph().name}\n\n{found}"


def steps() -> str:
    """The default preset against this machine's CPU, and the kernels that take the most time."""
    name = "biggae default, 128 wide"
    found = _race(("biggae, CPU", _measured("stepping", {"BIGGAE_DEVICE": "cpu"}, name=name)), name)
    last = _measured("stepping", [*WAYS.values()][-1], name=name)
    longest = [[kernel, f"{spent:.0f}"] for kernel, spent in last["longest"]] if last else []
    return f"{found}\n{markdown_table(['kernel', 'µs a step'], longest)}"


def training(graph: str) -> Row:
    with TemporaryDirectory(dir=WORK) as folder:
        started, found = time.monotonic(), biggae.train(graph, Path(folder, "run"), device=DEVICE)
        seconds = time.monotonic() - started
    ndcg = {"start": found["validation_ndcg_of"]["start"], "ndcg": found["validation"]["ndcg"]}
    return {"seconds": seconds, "steps": found["steps"]} | ndcg


def job() -> str:
    """A whole default `train`, with its start, validation and checkpoints."""
    lines = []
    for way in dict.fromkeys([*WAYS][:1] + [*WAYS][-1:]):
        if row := _measured("training", WAYS[way]):
            figures = f"{row['start']:.3f}", f"{row['ndcg']:.3f}"
            lines.append([way, f"{row['seconds']:.0f} s", f"{row['steps']:,}", *figures])
    return markdown_table(["", "time", "steps", "validation NDCG@20, start", "trained"], lines)


def counting(graph: str, flags: dict[str, Any], triton: bool) -> Row:
    stand_in, helpers = import_module("tests.stand_in"), import_module("tests.helpers")
    changes = {} if flags else {"smoothing": 0}
    with stand_in.standing_in(2**40):
        trainer = helpers.trainer_for(Graph.open(graph), changes, **stand_in.THERE, **flags)
        next(taken := trainer.steps(0))
        with stand_in.standing_in(2**40, triton), stand_in.noting() as ledger:
            next(taken)
    return {
        "launches": len(ledger.launches),
        "waits": len(ledger.waits),
        "bytes": ledger.bytes_copied,
    }


def counts() -> str:
    """What one step asks of a GPU, on the tests' stand-in for one. It needs BIGGAE_DATA."""
    typed, lines = WORK / "fb15k-237-random", []
    if not typed.exists():
        biggae.prepare(
            data_folder("fb15k-237") / "train.parquet", typed, directed=True, relation="relation"
        )
    gowalla, facebook = split_of("gowalla", 0), split_of("facebook-pages", 0)
    for label, graph, flags in (
        ("default, gowalla", gowalla, {}),
        ("default, facebook-pages", facebook, {}),
        ("default, fb15k-237", typed, {}),
        ("paper's VGAE, gowalla", gowalla, PAPER),
        ("paper's VGAE, facebook-pages", facebook, PAPER),
    ):
        count = partial(in_process, "benchmarks.gpu:counting", env={"TRITON_INTERPRET": "1"})
        rows = [
            RESULTS.once(
                partial(count, graph=graph, flags=flags, triton=on), label=label, triton=on
            )
            for on in (False, True)
        ]
        totals = (sum(row[key] for row in rows) for key in ("waits", "bytes"))
        lines.append([label, *totals, *(row["launches"] for row in rows)])
    return markdown_table(["", "waits", "bytes copied", "operators", "with Triton"], lines)


if __name__ == "__main__":
    try:
        run_parts(__doc__, RESULTS, race, steps, job, counts)
    finally:
        if failures:
            sys.exit("\n".join(failures))
