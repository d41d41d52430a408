"""biggae in the manner of scikit-learn."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from biggae import api
from biggae.config import ModelSettings, PairSettings, PrepareSettings
from biggae.errors import UserError
from biggae.evaluation.evaluate import auc_on_new_edges
from biggae.files import PathLike, entries, local_path, new_folder
from biggae.graph import Graph
from biggae.runs.folder import FITTED_GRAPH, Run
from biggae.serving.directory import Directory
from biggae.serving.edge_lists import read_pairs
from biggae.serving.export import open_model
from biggae.serving.model import TrainedModel

_REBUILT = shutil.ignore_patterns("derived")


@dataclass(kw_only=True, eq=False, repr=False)
class GraphAutoEncoder(BaseEstimator):
    """Parameters are the flags of `biggae train` and `biggae prepare`; None leaves the default.

    A graph is a path, an Arrow table, a pandas or Polars frame, a scipy sparse matrix, a NetworkX
    or DGL graph, or a 2 × E `edge_index`. Rows of embeddings follow `ids_`, which is sorted; in a
    bipartite graph the src side comes first, and `sides_` says which is which. They are the rows
    that `embed` writes, so a directed graph has each node as a source, and again as a target.
    With node types the rows come type by type, and `types_` has each row's.
    """

    preset: str = "default"
    model: str = "gae"
    dim: int | None = None
    hidden: int | None = None
    fanout: str | int | tuple[int, ...] | None = None
    batch_size: int | None = None
    lr: float | None = None
    steps: int | None = None
    seed: int = 0
    device: str = "auto"
    no_features: bool = False
    no_table: bool = False
    bipartite: bool = False
    weight: str | None = None
    val: float | None = None
    test: float | None = None
    split_seed: int = 0
    encoder: Any = None
    decoder: str = "dot"
    directed: bool = False
    relation: str | None = None
    negatives: int | None = None
    temperature: float | None = None
    patience: int | None = None
    encoder_args: dict[str, Any] | None = None
    time_limit: str | float | None = None
    time: str | None = None
    repeats: bool = False

    def fit(self, graph: Any, y: None = None, *, callback: Any = None, **inputs: Any) -> Self:
        """`inputs` are further settings of `biggae.prepare`, such as `nodes` or `src`."""
        folder = TemporaryDirectory(prefix="biggae-")
        training = self.get_params()
        preparing = {
            name: training.pop(name) for name in PrepareSettings.declared() & training.keys()
        }
        api.prepare(graph, Path(folder.name, FITTED_GRAPH), **preparing | inputs)
        api.train(Path(folder.name, FITTED_GRAPH), folder.name, callback=callback, **training)
        self._folder = folder  # removed with this estimator
        return self._open(Path(folder.name))

    def transform(self, graph: Any = None, **inputs: Any) -> np.ndarray:
        """Embeddings of the fitted graph, or of another in the order of its sorted ids."""
        check_is_fitted(self)
        if graph is None:
            return _all_vectors(self.trained_)
        names = "bipartite", "weight", "directed", "relation", "time", "repeats"
        alike = {name: getattr(self, name) for name in names}
        inputs = alike | {"val": 0, "test": 0} | inputs
        with TemporaryDirectory(prefix="biggae-", ignore_cleanup_errors=True) as folder:
            api.prepare(graph, Path(folder, "graph"), **inputs)
            settings = ModelSettings(graph=f"{folder}/graph", encoder=self.encoder, device="cpu")
            return _all_vectors(open_model(self.run_, settings))

    def fit_transform(self, graph: Any, y: None = None, **inputs: Any) -> np.ndarray:
        """`fit`, and then the embeddings of that graph."""
        return self.fit(graph, **inputs).transform()

    def vectors(
        self, ids: Any, side: str | None = None, relation: Any = None, type: Any = None
    ) -> np.ndarray:
        """The embeddings of some nodes of the fitted graph, by id or name."""
        check_is_fitted(self)
        directory = self.trained_.directory
        sides = directory.sides(relation, side, type)
        sides = sides if directory.schema.has_ntypes else sides[:1]
        return self.trained_.vectors(*directory.require(pa.array(ids), sides, guess=False))

    def score(self, graph: Any = None, y: None = None, **reading: Any) -> float:
        """The AUC of edges that `fit` has not seen, or else of its own validation edges."""
        check_is_fitted(self)
        if graph is not None:
            settings = PairSettings.build(reading)
            edges = read_pairs(self.trained_.directory, graph, settings, all_known=False)
            return auc_on_new_edges(self.trained_, edges)
        if not (found := self.evaluate()["val"]) or found["auc"] is None:
            raise UserError("the graph has no validation edges; give edges to score on")
        return found["auc"]

    def evaluate(self) -> dict[str, Any]:
        """What `biggae.evaluate` gives for the fitted run."""
        check_is_fitted(self)
        return api.evaluate(self.run_, encoder=self.encoder)

    def save(self, path: PathLike) -> None:
        """Write a RUN folder with its graph inside, which every command takes."""
        check_is_fitted(self)
        target, run = local_path(path), Run.open(self.run_)
        if entries(target):
            raise UserError(f"{target} is not empty; choose a new folder")
        with new_folder(target) as folder:
            shutil.copytree(run.path, folder, ignore=_REBUILT, dirs_exist_ok=True)
            if not (folder / FITTED_GRAPH).exists():
                shutil.copytree(run.graph.path, folder / FITTED_GRAPH, ignore=_REBUILT)
            Run.open(folder).point_at(Graph.open(folder / FITTED_GRAPH))

    @classmethod
    def load(cls, path: PathLike, encoder: Any = None) -> Self:
        """Open any RUN folder."""
        run = Run.open(path)
        stored = run.graph.manifest["request"]["settings"] | run.manifest["asked"]
        stored |= {"bipartite": run.schema.bipartite, "repeats": run.graph.repeats}
        stored |= {} if run.preset.recency or run.graph.repeats else {"time": None}
        stored |= {"steps": run.progress.asked_steps, "encoder": encoder}
        known = cls().get_params().keys() & stored.keys()
        return cls(**{name: stored[name] for name in known})._open(run.path)

    def __getstate__(self) -> dict[str, Any]:
        """With the run's files, since a copy may outlive its folder or cross to another machine."""
        state = {
            k: v for k, v in super().__getstate__().items() if k not in ("_folder", "trained_")
        }
        if "run_" in state:
            with TemporaryDirectory(prefix="biggae-") as folder:
                self.save(folder)
                files = (path for path in Path(folder).rglob("*") if path.is_file())
                state["run_"] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(files := state.get("run_"), dict):
            self._folder = TemporaryDirectory(prefix="biggae-")
            for name, content in files.items():
                Path(self._folder.name, name).parent.mkdir(parents=True, exist_ok=True)
                Path(self._folder.name, name).write_bytes(content)
            self._open(Path(self._folder.name))

    @cached_property
    def trained_(self) -> TrainedModel:
        """What `biggae.load` gives for the fitted run."""
        check_is_fitted(self)
        return api.load(self.run_, encoder=self.encoder)

    def _open(self, path: Path) -> Self:
        self.__dict__.pop("trained_", None)
        directory = Directory.of(Run.open(path).graph)
        sides = directory.sides(None)
        ids = [directory.tables[side.ntype.name]["id"].to_numpy() for side in sides]
        self.run_ = path.resolve()
        mixed = len({own.dtype for own in ids}) > 1
        self.ids_ = np.concatenate(ids, dtype=object if mixed else None)
        self.sides_ = np.repeat([side.name for side in sides], list(map(len, ids)))
        self.types_ = np.repeat([side.ntype.name for side in sides], list(map(len, ids)))
        return self


def _all_vectors(model: TrainedModel) -> np.ndarray:
    sides = model.directory.sides(None)
    return np.vstack([model.vectors(side, side.ntype.nodes) for side in sides])
