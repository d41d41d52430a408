"""Users' files, graphs and checkpoints outlive mistakes, races, signals and damage."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import biggae
from biggae.graph import derived, prepare
from biggae.graph.folder import Graph
from tests.helpers import cli, embedded_bytes, files_in, refusal

QUICK = "--dim=4", "--steps=2"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    biggae.dataset("synthetic", ".", nodes=200, features=2)
    return tmp_path


def during_prepare(monkeypatch, action):
    """Run `action` once, while `prepare` is at work."""
    inner = prepare.warn_of_doubts

    def hook(*arguments):
        monkeypatch.setattr(prepare, "warn_of_doubts", inner)
        action()

    monkeypatch.setattr(prepare, "warn_of_doubts", hook)


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_every_file_follows_the_umask(here, umask):
    before = os.umask(umask)
    try:
        cli("fit", "edges.parquet", "-o", "out/z.csv", *QUICK)
    finally:
        os.umask(before)
    for path in (here / "out").rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask, path


@pytest.mark.parametrize("hidden", ["checkpoints/*", "checkpoints"])
def test_an_unreadable_checkpoint_is_not_called_damaged(here, hidden):
    with tempfile.TemporaryDirectory() as folder:
        command = "train", f"{folder}/g", "-o", f"{folder}/run", *QUICK
        biggae.prepare("edges.parquet", f"{folder}/g")
        cli(*command)
        before, root = files_in(Path(folder, "run")), os.geteuid() == 0
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o777)
        for path in Path(folder, "run").glob(hidden):
            path.chmod(0)
        if root:  # who may read anything
            os.seteuid(65534)
        try:
            messages = refusal(*command), refusal("evaluate", f"{folder}/run")
        finally:
            os.seteuid(os.getuid())
            for path in Path(folder, "run").glob(hidden):
                path.chmod(0o700)
        assert all("Permission denied" in said and "damaged" not in said for said in messages)
        assert files_in(Path(folder, "run")) == before


def test_damaged_checkpoints_are_set_aside(graphs, tmp_path):
    command = "train", graphs["bare"].path, "-o", tmp_path, *QUICK
    cli(*command)
    for path in tmp_path.glob("checkpoints/state-*"):
        path.write_bytes(path.read_bytes()[:-1])
    before = files_in(tmp_path / "checkpoints")
    assert cli(*command).status == 0
    aside = [path.read_bytes() for path in tmp_path.glob("checkpoints/*.set-aside-1")]
    assert sorted(aside) == sorted(before.values())


@pytest.mark.parametrize(
    "command",
    [
        "fit edges.parquet --bipartite --dst-nodes z.parquet -o z.parquet --run other",
        "fit edges.parquet --test-edges links.parquet -o links.parquet --overwrite",
        "fit link*.parquet -o links.parquet --overwrite",
        "fit edges.parquet --nodes z.parquet.run/ids-node.parquet -o z.parquet --overwrite",
        "prepare z.parquet.run/graph/train.parquet -o z.parquet.run/graph --overwrite",
        "score z.parquet.run link*.parquet -o links.parquet",
    ],
)
def test_no_output_is_an_input(here, command):
    cli("fit", "edges.parquet", "-o", "z.parquet", *QUICK)
    biggae.recommend("z.parquet.run", "links.parquet")
    before = files_in(here)
    assert "an input of this command" in refusal(*command.split())
    assert files_in(here) == before


def test_a_file_that_only_looks_like_ours_stays(runs, here):
    biggae.recommend(runs["bare"], "links.parquet")
    pq.write_table(pq.read_table("links.parquet")[:5], "chosen.parquet")
    biggae.recommend(runs["bare"], "edited.csv")
    with Path("edited.csv").open("a") as file:
        file.write("1,2,3,4\n")
    Path("mine.csv").write_text('\ufeff"src","dst","score"\n1,2,3\n')
    for name in ("chosen.parquet", "edited.csv", "mine.csv"):
        assert "did not write it" in refusal("recommend", runs["bare"], "-o", name, "--overwrite")


@pytest.mark.parametrize(
    "mistake",
    [
        "--device=cuda:99",
        "--no-table",
        "--side=dst",
        "--init-from=z.run",
        "--batch-size=1000000000",
    ],
)
def test_a_refused_fit_leaves_the_old_run_whole(here, mistake):
    cli("fit", "edges.parquet", "-o", "z", *QUICK)
    before = files_in(here)
    refusal("fit", "edges.parquet", "-o", "z", "--overwrite", "--val=0.2", mistake)
    assert files_in(here) == before


def test_a_second_prepare_into_one_folder_is_refused(here, monkeypatch):
    def second():
        with pytest.raises(biggae.UserError, match="another job is preparing"):
            biggae.prepare("edges.parquet", "g", val=0.3)

    during_prepare(monkeypatch, second)
    assert biggae.prepare("edges.parquet", "g")["hash"] == Graph.open("g").hash


def test_a_file_put_in_the_output_meanwhile_stays(here, monkeypatch):
    Path("g").mkdir()
    during_prepare(monkeypatch, lambda: Path("g/notes.txt").write_text("mine"))
    biggae.prepare("edges.parquet", "g")
    assert Path("g/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("manifest", ["z.run/run.json", "z.run/graph/graph.json"])
@pytest.mark.parametrize("kept", [0, 40])
def test_overwrite_replaces_a_truncated_manifest(here, manifest, kept):
    command = "fit", "edges.parquet", "-o", "z", *QUICK
    cli(*command)
    os.truncate(manifest, kept)
    assert "is damaged; give --overwrite" in refusal(*command)
    assert cli(*command, "--overwrite").status == 0


def test_sigterm_leaves_nothing_behind(here, monkeypatch):
    before = sorted(here.iterdir())
    during_prepare(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    assert cli("prepare", "edges.parquet", "-o", "g").status == 128 + signal.SIGTERM
    assert sorted(here.iterdir()) == before


@pytest.mark.parametrize("large", [False, True])
def test_zeroed_bytes_in_derived_arrays_are_noticed(here, monkeypatch, large):
    monkeypatch.setattr(derived, "ALWAYS_CHECKED_BYTES", 0 if large else 1 << 30)
    cli("fit", "edges.parquet", "--nodes=nodes.parquet", "-o", "z", *QUICK)
    expected = embedded_bytes("z.run"), embedded_bytes("z.run", edges="train")
    for path in sorted(Path("z.run/graph/derived").rglob("*.npy")):
        status = path.stat()
        with path.open("r+b") as file:
            file.seek(status.st_size // 2)
            file.write(bytes(200))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert (embedded_bytes("z.run"), embedded_bytes("z.run", edges="train")) == expected, path


def test_large_derived_arrays_are_read_through_only_once(here, monkeypatch):
    monkeypatch.setattr(derived, "ALWAYS_CHECKED_BYTES", 0)
    biggae.prepare("edges.parquet", "g")
    shutil.copytree("g", "copy")
    expected = Graph.open("copy").adjacency("train").indices
    monkeypatch.setattr(derived, "file_checksum", None)
    assert np.array_equal(Graph.open("copy").adjacency("train").indices, expected)


def test_zeroed_bytes_in_stored_edges_are_named(here):
    biggae.prepare("edges.parquet", "g")
    shutil.rmtree("g/derived")
    with Path("g/train.parquet").open("r+b") as file:
        file.seek(400)
        file.write(bytes(50))
    assert "train.parquet is missing or damaged" in refusal("train", "g", "-o", "run")


@pytest.mark.parametrize(
    "manifest",
    ["z.run/graph/graph.json", "z.run/run.json", "model/model.json", "model/arrays.json"],
)
def test_no_flipped_bit_of_a_manifest_changes_an_answer(here, manifest):
    cli("fit", "edges.parquet", "--nodes=nodes.parquet", "-o", "z", *QUICK)
    biggae.export("z.run", "model")

    def answers():
        model = biggae.load(Path(manifest).parts[0])
        return model.score([(1, 2)]), model.recommend(history=[(-1, 3)])

    expected, whole, refused = answers(), Path(manifest).read_bytes(), 0
    for place in np.random.default_rng(0).integers(8 * len(whole), size=400):
        flipped = bytearray(whole)
        flipped[place // 8] ^= 1 << place % 8
        Path(manifest).write_bytes(flipped)
        try:
            assert answers() == expected
        except biggae.UserError as error:
            assert "is damaged" in str(error) or "newer biggae" in str(error)
            refused += 1
    assert refused > 350
    Path(manifest).write_bytes(whole.replace(b"\n", b"\r\n"))
    assert answers() == expected


@pytest.mark.parametrize(
    "lost",
    [
        ["model.json"],
        ["arrays.json"],
        ["model.json", "arrays.json"],
        ["messages.npy"],
        ["nodes-node.parquet"],
    ],
)
def test_a_model_that_lacks_a_file_is_still_a_model(runs, here, lost):
    biggae.export(runs["bare"], "model")
    for name in lost:
        Path("model", name).unlink()
    assert "is a MODEL" in refusal("evaluate", "model")
    assert "export it again" in refusal("recommend", "model", "-o", "links")
    assert cli("export", runs["bare"], "-o", "model", "--overwrite").status == 0


def test_anothers_model_folder_stays(runs, here):
    Path("model").mkdir()
    for name in ("model.json", "arrays.json", "embeddings.npy"):
        Path("model", name).write_text("{}")
    assert "no part of a MODEL" in refusal("export", runs["bare"], "-o", "model", "--overwrite")


@pytest.mark.parametrize("manifest", ["z.run/run.json", "z.run/graph/graph.json"])
def test_overwrite_replaces_a_lost_manifest(here, manifest):
    command = "fit", "edges.parquet", "-o", "z", *QUICK
    cli(*command)
    Path(manifest).unlink()
    assert "give --overwrite" in refusal(*command)
    assert cli(*command, "--overwrite").status == 0


def test_a_second_value_is_never_dropped(here):
    Path("more.csv").write_text("id,a,b\n" + "".join(f"{n},1,0\n" for n in range(200)))
    command = "prepare", "edges.parquet", "-o", "g", "--nodes=more.csv"
    assert "--nodes takes one value" in refusal(*command, "--nodes=nodes.parquet")
    assert "2 features" in cli(*command, "--features=a", "--features=b").stderr
