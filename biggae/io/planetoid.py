"""Cora, Citeseer and Pubmed, as Yang, Cohen and Salakhutdinov (2016) publish them."""

import collections
import hashlib
import io
import pickle
import urllib.request
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.console import log
from biggae.errors import UserError
from biggae.io.vectors import to_arrow

URL = "https://github.com/kimiyoung/planetoid/raw/master/data"
SHAPES = {"cora": (2708, 1433), "citeseer": (3327, 3703), "pubmed": (19717, 500)}
EDGES = {"cora": 5278, "citeseer": 4552, "pubmed": 44324}
SHA256 = {
    "ind.cora.allx": "9419ba2f26f5c35243db64aba110e0f35a04851609e0dc5433450676ca6b8543",
    "ind.cora.ally": "2b998f5cc7fedc86e7f97ca2498f47a1ffc1462c29e2d578b23bf3f62b6e7d71",
    "ind.cora.tx": "b9afbaa4a400df991f6f02ef677e1e44da55ffc04801fd02f9e673987829226a",
    "ind.cora.ty": "41f5ac76596a1699cc33f53084a2419e92961c42bb75f36fc38e616d348532ad",
    "ind.cora.graph": "58f13302f39dde8852dad6fe6d15b89b077b6d7f837626bce671ef80344b383d",
    "ind.cora.test.index": "297ce89af2b51a6a194181c7dbe1796c6a1cf9cd9349a88383b1b1e227867875",
    "ind.citeseer.allx": "2ac30345d95c9ec933a817ee0bdd6a5f077f8c184a20e696910192d534414668",
    "ind.citeseer.ally": "f704b2d986dde6c2669934de1f3ae5696a6cf9455c0f6b2646a2d135ea0a1c95",
    "ind.citeseer.tx": "539a8906a2da97628d212f2fdd668c109a8b3f0d36574b59e5d3fd5b5303da21",
    "ind.citeseer.ty": "55e5bd1ba1e733a04598753ad1a8d57957f4b8f89e74519f41f4f4938767e4ce",
    "ind.citeseer.graph": "d79a4ef9d3e7169aee8946145f6b7306e35bc79bffad26346cfb94e10e9912a7",
    "ind.citeseer.test.index": "2af990671580b6b2df5d158d1038f8292e30c9cd821b5453f399659b25b723d4",
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds arrays, sparse matrices and dictionaries, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        from scipy.sparse import csr_matrix

        allowed = {
            "numpy.dtype": np.dtype,
            "numpy.ndarray": np.ndarray,
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "scipy.sparse.csr.csr_matrix": csr_matrix,
            "collections.defaultdict": collections.defaultdict,
            "__builtin__.list": list,
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return allowed[f"{module}.{name}"]


def unpickle(content: bytes, name: str) -> Any:
    try:
        return _RestrictedUnpickler(io.BytesIO(content), encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise UserError(f"{name} is not a Planetoid file: {error}") from None


def _fetch(file: str, url: str) -> bytes:
    try:
        with urllib.request.urlopen(f"{url}/{file}", timeout=60) as response:
            content = response.read()
    except OSError as error:
        raise UserError(
            f"cannot download {url}/{file} ({error}); set BIGGAE_DATA to a folder with a copy"
        ) from None
    if file in SHA256 and hashlib.sha256(content).hexdigest() != SHA256[file]:
        raise UserError(f"{url}/{file} has the wrong checksum; try again later")
    return content


def download(name: str, url: str = URL) -> tuple[pa.Table, pa.Table]:
    """The edge list and the node table."""
    log.info(f"downloading {name} from {url}")
    files = [f"ind.{name}.{part}" for part in ("allx", "ally", "tx", "ty", "graph")]
    allx, ally, tx, ty, neighbours = (unpickle(_fetch(file, url), file) for file in files)
    test = np.array(_fetch(f"ind.{name}.test.index", url).split(), np.int64)
    src = np.repeat(list(neighbours), list(map(len, neighbours.values())))
    dst = np.concatenate(list(neighbours.values()))

    shape = int(max(src.max(), test.max())) + 1, allx.shape[1]
    pairs = np.unique(np.sort([src, dst], axis=0)[:, src != dst], axis=1)
    if shape != SHAPES[name] or pairs.shape[1] != EDGES[name]:
        raise UserError(
            f"{url}: {name} has {shape[0]} nodes, {shape[1]} features and {pairs.shape[1]} edges, "
            f"not {SHAPES[name][0]}, {SHAPES[name][1]} and {EDGES[name]}"
        )
    features, labels = np.zeros(shape, np.float32), np.full(shape[0], -1)
    for rows, x, y in ((np.arange(allx.shape[0]), allx, ally), (test, tx, ty)):
        features[rows], labels[rows] = x.toarray(), y.argmax(axis=1)
    nodes = {
        "id": np.arange(shape[0]),
        "features": to_arrow(features),
        "label": pa.array(labels, mask=labels < 0),
    }
    return pa.table({"src": src, "dst": dst}), pa.table(nodes)
