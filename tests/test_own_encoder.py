"""A user's DGL layers get sampling, ranks, resume, exact inference and answers."""

import json
import linecache
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import biggae
from biggae.kernels import propagation
from biggae.runs.folder import Run
from tests.helpers import (
    assert_learned,
    cli,
    communities,
    embedded_bytes,
    finish,
    read_embeddings,
    refusal,
    torchrun,
    trainer_for,
)

dgl = pytest.importorskip("dgl")

from examples.graphsage import Sage  # noqa: E402
from tests.encoders import Attention, Convolution, Spy  # noqa: E402


@pytest.mark.parametrize(
    ("encoder", "kind", "flags"),
    [
        (Sage, "dense", {}),
        (Sage, "sparse", {"model": "vgae"}),
        (Attention, "dense", {"model": "vgae"}),
        (Attention, "bare", {"preset": "paper"}),
        (Attention, "two-sided", {}),
    ],
)
def test_it_learns(learnable, tmp_path, encoder, kind, flags):
    biggae.train(learnable[kind].path, tmp_path, encoder=encoder, dim=16, steps=60, **flags)
    assert_learned(tmp_path, encoder)
    assert biggae.evaluate(tmp_path, encoder=encoder)["test"]["edges"]
    assert len(biggae.load(tmp_path, encoder=encoder).recommend([3], top=4)) == 4


def test_its_blocks_hold_training_edges_but_never_the_targets(graphs):
    trainer = trainer_for(graphs["dense"], encoder=Spy, dim=8, fanout="-1")
    batch = trainer.sampler.batch(0)
    Spy.blocks.clear()
    trainer.gradients(batch, batch)
    ends = (batch.edges.seeds[end].tolist() for end in (batch.edges.src, batch.edges.dst))
    targets = set(map(frozenset, zip(*ends, strict=True)))
    visible = set(map(frozenset, graphs["dense"].pairs("train").T.tolist())) - targets
    for block in Spy.blocks:
        sources, destinations = block.srcdata[dgl.NID], block.dstdata[dgl.NID]
        assert block.is_block and sources[: len(destinations)].equal(destinations)
        src, dst = block.edges()
        edges = set(
            map(frozenset, zip(sources[src].tolist(), destinations[dst].tolist(), strict=True))
        )
        wanted = set(destinations.tolist())
        assert edges == {e for e in visible if e & wanted} | {frozenset([n]) for n in wanted}
        degrees = [1 + sum(node in edge for edge in visible) for node in sources.tolist()]
        assert block.out_degrees().tolist() == degrees
    assert len(Spy.blocks) == 2


@pytest.mark.parametrize("encoder", [Sage, Attention, Convolution])
def test_inference_equals_the_layers_on_the_whole_dgl_graph(graphs, tmp_path, monkeypatch, encoder):
    monkeypatch.setattr(propagation, "CHUNK_ROWS", 37)
    graph, run = graphs["dense"], tmp_path / "run"
    biggae.train(graph.path, run, encoder=encoder, preset="paper", steps=3)
    biggae.embed(run, tmp_path / "z.parquet", encoder=encoder, edges="train")
    opened = Run.open(run, encoder)
    module = opened.model(graph, opened.weights()).eval().encoder.module
    src, dst = graph.pairs("train")
    whole = dgl.add_self_loop(dgl.graph((np.r_[src, dst], np.r_[dst, src]), num_nodes=200))
    h = torch.tensor(graph.features(graph.transform))
    for index, layer in enumerate(module.layers):
        h = module.layer(index, whole, h) if encoder is Attention else layer(whole, h)
    assert_close(torch.tensor(read_embeddings(tmp_path / "z.parquet")[1]).float(), h)


def test_with_dropout_it_resumes_to_the_same_bytes_under_torchrun(graphs, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys\nfrom biggae.cli import main\n"
        "for name, steps in ('whole', 8), ('parts', 3), ('parts', 8):\n"
        "    main(['train', *sys.argv[2:], '-o', f'{sys.argv[1]}/{name}', f'--steps={steps}'])\n"
    )
    flags = "--encoder=tests.encoders:Attention", "--preset=paper", "--device=cpu"
    finish(torchrun(2, script, tmp_path, graphs["bare"].path, *flags))
    whole, parts = (
        embedded_bytes(tmp_path / name, encoder=Attention) for name in ("whole", "parts")
    )
    assert whole == parts


def test_only_the_user_names_the_class(graphs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("from tests.encoders import Convolution")
    flags = "--encoder=mine:Convolution", "--steps=1", "--dim=4"
    assert cli("train", graphs["bare"].path, "-o", "run", *flags).status == 0
    del sys.modules["mine"]
    assert "give --encoder MODULE:Convolution" in refusal("recommend", "run", "-o", "links")
    assert "MODULE:Convolution" in refusal(
        "train", graphs["bare"].path, "-o", "next", "--init-from=run"
    )
    assert "mine" not in sys.modules and "mine" not in json.dumps(Run.open("run").manifest["plan"])
    assert cli("train", graphs["bare"].path, "-o", "next", "--init-from=run", *flags).status == 0
    assert cli("export", "run", "-o", "model", flags[0]).status == 0
    assert cli("recommend", "model", "-o", "links").status == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--encoder=absent:Thing", "cannot import --encoder absent:Thing"),
        ("--encoder=json:loads", "a subclass of torch.nn.Module"),
        ("--encoder=torch.nn:Linear", "needs `layers`"),
        ("--encoder=tests.encoders:TooWide", "it must be out_dim"),
        ("--encoder=tests.encoders:Spy --fanout=3,3,3", "Spy has 2 layers"),
    ],
)
def test_a_wrong_class_is_explained(graphs, tmp_path, flags, words):
    assert words in refusal("train", graphs["dense"].path, "-o", tmp_path, *flags.split())
    assert not any(tmp_path.iterdir())


def test_the_estimator_takes_it():
    edges, nodes = communities()
    model = biggae.GraphAutoEncoder(encoder=Sage, dim=8, steps=2).fit(edges, nodes=nodes)
    assert model.transform().shape == (200, 8)


EDITABLE = """
import torch
from dgl.nn import SAGEConv

SLOPE = 0.1
DROPOUT = 0.0

def bend(h):
    return torch.nn.functional.leaky_relu(h, SLOPE)

class Mine(torch.nn.Module):
    def __init__(self, in_dim, out_dim):
        super().__init__()
        self.layers = torch.nn.ModuleList([SAGEConv(in_dim, out_dim, "mean", feat_drop=DROPOUT)])
        self.register_buffer("signs", torch.ones(out_dim))

    def layer(self, index, block, h):
        scale = block.in_degrees().clamp(max=5)[:, None] * self.signs
        return bend(self.layers[index](block, h)) + scale  # note
"""


@pytest.mark.parametrize(
    ("old", "new", "refused"),
    [
        ("  # note", "\n        # a longer note\n\nSTEPS = 7", []),
        ("SLOPE = 0.1", "SLOPE = 0.5", ["fit", "embed", "train"]),
        ("return bend(", "return (", ["fit", "embed", "train"]),
        ("max=5", "max=50", ["fit", "embed", "train"]),
        ("DROPOUT = 0.0", "DROPOUT = 0.25", ["fit"]),  # which changes no answer
        ("def bend(h):", "def bend(h):\n    'A docstring.'", []),
    ],
)
def test_an_edit_is_noticed(tmp_path, monkeypatch, old, new, refused):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    biggae.dataset("synthetic", ".", nodes=100)
    commands = {
        "fit": ("edges.parquet", "-o", "z", "--dim=8", "--steps=2"),
        "embed": ("z.run", "-o", "z"),
        "train": ("z.run/graph", "-o", "next", "--init-from=z.run", "--steps=0"),
    }

    def edit(source):
        (tmp_path / "edited.py").write_text(source)
        sys.modules.pop("edited", None)
        linecache.clearcache()

    edit(EDITABLE)
    assert cli("fit", *commands["fit"], "--encoder=edited:Mine").status == 0
    edit(EDITABLE.replace(old, new))
    for name, arguments in commands.items():
        found = cli(name, *arguments, "--encoder=edited:Mine")
        assert (found.status, "Mine has changed" in found.stderr) == (
            (2, True) if name in refused else (0, False)
        )
    assert cli("fit", *commands["fit"], "--encoder=edited:Mine", "--overwrite").status == 0


def test_an_encoder_that_draws_for_itself_is_not_taken_for_an_edited_one(graphs, tmp_path):
    class Projecting(Convolution):
        def __init__(self, in_dim, out_dim):
            super().__init__(in_dim, out_dim)
            self.register_buffer("scale", torch.tensor(np.random.default_rng().random()).float())

        def layer(self, index, block, h):
            return self.layers[index](block, h) * self.scale

    for steps in (1, 2):
        biggae.train(graphs["dense"].path, tmp_path, encoder=Projecting, dim=4, steps=steps)
    assert len(biggae.load(tmp_path, encoder=Projecting).recommend([3])) == 10
