"""Awkward input costs memory in proportion to its size."""

import gzip
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import biggae
from biggae.io import text
from tests.helpers import prepared


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_hub_is_not_expanded_once_for_each_of_its_edges(tmp_path):
    """A wheel: its rim keeps the leaves warm when their spokes are held out."""
    leaves = np.arange(1, 20_001)
    wheel = np.hstack([[0 * leaves, leaves], [leaves, np.roll(leaves, 1)]])

    def job():
        biggae.fit(wheel, tmp_path / "z", dim=4, steps=1)
        biggae.recommend(tmp_path / "z.run", tmp_path / "links", overall=2000)

    biggae.fit(wheel[:, ::100], tmp_path / "imports", dim=4, steps=1)
    assert peak_bytes(job) < 250 << 20


def test_a_long_preamble_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 1 << 18)
    with gzip.open(tmp_path / "edges.txt.gz", "wt") as file:
        file.write("# a comment\n" * 500_000 + "# from to\n1 2\n2 3\n")
    found = []
    peak = peak_bytes(lambda: found.append(prepared(tmp_path / "g", tmp_path / "edges.txt.gz")))
    assert found[0].summary["edges"] == 2 and peak < 30 << 20


def test_a_wide_table_reads_as_a_narrow_one(tmp_path, monkeypatch):
    path = tmp_path / "edges.csv"
    path.write_text('x,src,dst\n"a,b", 1 ,2\n\n,,\n# note\nc,2,"3"\n')
    narrow = prepared(tmp_path / "narrow", path)
    monkeypatch.setattr(text, "ARROW_TO_COLUMNS", 2)
    monkeypatch.delattr(pa.csv, "read_csv")
    assert prepared(tmp_path / "wide", path).hash == narrow.hash
    path.write_text("x,src,dst\na,1,2\nb,1\n")
    with pytest.raises(biggae.UserError, match="line 3: 2 fields where 3"):
        prepared(tmp_path / "short", path)
