"""biggae in the manner of scikit-learn."""

import shutil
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
from biggae.evaluation.typed import typed_auc
from biggae.files import PathLike, entries, local_path, new_folder
from biggae.graph.folder import Graph
from biggae.runs.folder import FITTED_GRAPH, Run
from biggae.serving.export import open_model
from biggae.serving.model import TrainedModel
from biggae.serving.naming import Directory
from biggae.serving.typed import TypedModel

_REBUILT = shutil.ignore_patterns("derived")


class GraphAutoEncoder(BaseEstimator):
    """Parameters are the flags of `biggae train` and `biggae prepare`; None leaves the default.

    A graph is a path, an Arrow table, a pandas or Polars frame, a scipy sparse matrix, a NetworkX
    or DGL graph, or a 2 × E `edge_index`. Rows of embeddings follow `ids_`, which is sorted; in a
    bipartite graph the src side comes first, and `sides_` says which is which. They are the rows
    that `embed` writes, so a directed graph has each node as a source, and again as a target.
    """

    def __init__(
        self,
        *,
        preset: str = "default",
        model: str = "gae",
        dim: int | None = None,
        hidden: int | None = None,
        fanout: str | int | tuple[int, ...] | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        steps: int | None = None,
        seed: int = 0,
        device: str = "auto",
        no_features: bool = False,
        no_table: bool = False,
        bipartite: bool = False,
        weight: str | None = None,
        val: float | None = None,
        test: float | None = None,
        split_seed: int = 0,
        encoder: Any = None,
        decoder: str = "dot",
        directed: bool = False,
        relation: str | None = None,
    ) -> None:
        self.preset, self.model, self.dim, self.hidden = preset, model, dim, hidden
        self.fanout, self.batch_size, self.lr, self.steps = fanout, batch_size, lr, steps
        self.seed, self.device, self.encoder, self.decoder = seed, device, encoder, decoder
        self.no_features, self.no_table = no_features, no_table
        self.bipartite, self.weight = bipartite, weight
        self.directed, self.relation = directed, relation
        self.val, self.test, self.split_seed = val, test, split_seed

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
            return self.trained_.about_or_whole(None).z.numpy().copy()
        alike = {
            name: getattr(self, name) for name in ("bipartite", "weight", "directed", "relation")
        }
        inputs = alike | {"val": 0, "test": 0} | inputs
        with TemporaryDirectory(prefix="biggae-", ignore_cleanup_errors=True) as folder:
            api.prepare(graph, Path(folder, "graph"), **inputs)
            settings = ModelSettings(graph=f"{folder}/graph", encoder=self.encoder, device="cpu")
            return open_model(self.run_, settings).about_or_whole(None).z.numpy()

    def fit_transform(self, graph: Any, y: None = None, **inputs: Any) -> np.ndarray:
        return self.fit(graph, **inputs).transform()

    def vectors(self, ids: Any, side: str | None = None, relation: Any = None) -> np.ndarray:
        """The embeddings of some nodes of the fitted graph, by id or name."""
        check_is_fitted(self)
        model = self.trained_.about_or_whole(relation, side)
        side = "src" if side is None and model.directory.bipartite else side
        return model.z.numpy()[model.directory.require(pa.array(ids), side)[1]]

    def score(self, graph: Any = None, y: None = None, **reading: Any) -> float:
        """The AUC of edges that `fit` has not seen, or else of its own validation edges."""
        check_is_fitted(self)
        if graph is not None:
            model = self.trained_
            edges = model.edges_in(graph, PairSettings.build(reading), all_known=False)
            if isinstance(model, TypedModel):
                return typed_auc(model, edges)
            return auc_on_new_edges(model, edges)
        if not (found := self.evaluate()["val"]) or found["auc"] is None:
            raise UserError("the graph has no validation edges; give edges to score on")
        return found["auc"]

    def evaluate(self) -> dict[str, Any]:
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
        stored = (
            run.graph.manifest["request"]["settings"]
            | {"bipartite": run.graph.bipartite}
            | run.manifest["asked"]
        )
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
        graph = Run.open(path).graph
        directory = Directory.of(graph)
        if directory.directed and not directory.is_whole(None, None):
            directory = directory.doubled()
        ids = [table["id"].to_numpy() for table in directory.tables.values()]
        self.run_ = path.resolve()
        self.ids_ = np.concatenate(ids, dtype=None if ids[0].dtype == ids[-1].dtype else object)
        self.sides_ = np.repeat([side.name for side in directory.sides], list(map(len, ids)))
        return self
