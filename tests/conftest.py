import os
from unittest.mock import patch

# One thread here and in every child, so that their bytes can be compared.
os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DGLBACKEND": "pytorch"}

import pytest
import torch
from hypothesis import settings

import biggae
from biggae.console import on_stderr
from tests.helpers import (
    communities,
    nearest_neighbours,
    of_each_kind,
    prepared,
    restricted_of_each_kind,
    shop,
    typed_of_each_kind,
)
from tests.logs import timed_of_each_kind

os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """Only a power cut could tell, and it is a quarter of a small command's time."""
    with patch("os.fsync", lambda descriptor: None):
        yield


@pytest.fixture(autouse=True)
def messages():
    """So that `capsys` has what the functions say, as the command line would show it."""
    with on_stderr():
        yield


@pytest.fixture(scope="session")
def graphs(tmp_path_factory):
    """Small graphs of each kind. Tests must leave them as they are."""
    return of_each_kind(tmp_path_factory.mktemp("graphs"), communities(), communities())


@pytest.fixture(scope="session")
def learnable(tmp_path_factory):
    """The same kinds, where training has something to add to the untrained start."""
    lists = nearest_neighbours(), nearest_neighbours(two_sided=True)
    return of_each_kind(tmp_path_factory.mktemp("learnable"), *lists, test=0.2)


@pytest.fixture(scope="session")
def runs(graphs, tmp_path_factory):
    """A short default run on each graph, and on two of them one with the pair decoder."""
    folder = tmp_path_factory.mktemp("runs")
    for kind, graph in graphs.items():
        biggae.train(graph.path, folder / kind, steps=12, dim=17, device="cpu")
    with patch("biggae.rerank.folds.WANTED_EDGES", 300):
        for kind in ("weighted", "two-sided"):
            biggae.train(
                graphs[kind].path, folder / f"{kind} pair", steps=12, dim=17, decoder="pair"
            )
    return {run.name: run for run in folder.iterdir()}


@pytest.fixture(scope="session")
def typed_graphs(tmp_path_factory):
    return typed_of_each_kind(tmp_path_factory.mktemp("typed"))


@pytest.fixture(scope="session")
def typed_runs(typed_graphs, tmp_path_factory):
    """Each keeps its last step, so that no operator is still the identity."""
    folder = tmp_path_factory.mktemp("typed-runs")
    for kind, graph in typed_graphs.items():
        steps = 40 if graph.bipartite else 200
        biggae.train(graph.path, folder / kind, steps=steps, dim=22, patience=0, device="cpu")
    return {run.name: run for run in folder.iterdir()}


@pytest.fixture(scope="session")
def shop_graph(tmp_path_factory):
    """With node types, and `buys` as its one target."""
    folder = tmp_path_factory.mktemp("shop")
    return prepared(folder / "graph", shop(), target="buys", names="name", test=0.2)


@pytest.fixture(scope="session")
def shop_run(shop_graph):
    run = shop_graph.path.with_name("run")
    biggae.train(shop_graph.path, run, steps=100, dim=17, patience=0, device="cpu")
    return run


@pytest.fixture(scope="session")
def restricted_graphs(tmp_path_factory):
    return restricted_of_each_kind(tmp_path_factory.mktemp("restricted"))


@pytest.fixture(scope="session")
def timed_graphs(tmp_path_factory):
    return timed_of_each_kind(tmp_path_factory.mktemp("timed"))
