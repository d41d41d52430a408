"""A RUN folder. docs/formats.md describes what is in it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from biggae.config import EdgeSet, given_value
from biggae.console import listed, log
from biggae.errors import UserError
from biggae.files import (
    PathLike,
    entries,
    exclusive,
    local_path,
    new_file,
    read_manifest,
    restore_folder,
    write_json,
)
from biggae.graph import STEMS, Graph, NodeType, Schema, Transform, checked_parquet, digest
from biggae.graph.store import write_table
from biggae.kernels.shards import Shard
from biggae.models.encoders.custom import EncoderClass, find_encoder
from biggae.models.encoders.fingerprint import computes_alike, fingerprint, reads_alike
from biggae.models.gae import GAE
from biggae.models.presets.base import Preset
from biggae.models.presets.registry import stored_preset
from biggae.runs.checkpoints import (
    LATEST,
    RANKER,
    UNTRAINED,
    Checkpoints,
    Damaged,
    Progress,
    Tensors,
    load_into,
    model_weights,
    weights_name,
)
from biggae.runs.migrations import FORMAT_VERSION, upgraded

MANIFEST = "run.json"
LOCK = ".lock"
FITTED_GRAPH = "graph"  # where `fit` keeps the GRAPH
_LEFTOVERS = (LOCK, ".graph.lock", ".graph.biggae-previous")
_OWN_FILES = re.compile(rf"metrics\.jsonl|launch\.json|inherited\.parquet|ids-{STEMS}\.parquet")


class Run:
    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path, self.manifest = path, manifest
        self.encoder: EncoderClass | None = None
        self.schema = Schema.from_json(manifest)
        self.preset = stored_preset(manifest["plan"], self.schema)
        self.transform: Transform | None = manifest["transform"]
        self.checkpoints = Checkpoints(path / "checkpoints")

    @classmethod
    def find(cls, path: Path) -> Self | None:
        manifest = read_manifest(path / MANIFEST, "run", FORMAT_VERSION)
        return cls(path, upgraded(manifest)) if manifest else None

    @classmethod
    def open(cls, given: PathLike, encoder: Any = None) -> Self:
        """`encoder` is the user's own, if the run has one."""
        path = local_path(given)
        run = cls.find(path)
        if run is None and any((path / name).exists() for name in ("model.json", "messages.npy")):
            raise UserError(f"{given} is a MODEL, and this needs the RUN that it was exported from")
        if run is None and (path / MANIFEST).exists():
            raise UserError(
                f"{path / MANIFEST} is damaged; restore it, or train again with --overwrite"
            )
        if run is None:
            problem = f"has no readable {MANIFEST}" if path.exists() else "does not exist"
            raise UserError(f"{given} {problem}; make a RUN folder with `biggae train`")
        run.encoder = find_encoder(encoder)
        run.check_unedited(run.encoder)
        return run

    @classmethod
    def create(
        cls,
        path: Path,
        graph: Graph,
        preset: Preset,
        transform: Transform | None,
        asked: dict[str, Any],
        encoder: EncoderClass | None = None,
    ) -> Self:
        """Start a run, in place of any that is there. Files that are not a run's stay."""
        Checkpoints(path / "checkpoints").discard()
        for name in filter(_OWN_FILES.fullmatch, entries(path)):
            (path / name).unlink()
        manifest = {
            "format": "biggae.run",
            "version": FORMAT_VERSION,
            "graph": {"path": _relative(graph.path, path), "hash": graph.hash},
            "asked": asked,
            "plan": preset.as_json(),
            **graph.schema.as_json(),
            "transform": transform if preset.feature_width else None,
            "encoder": encoder and fingerprint(preset.encoder_spec(encoder, graph.schema)),
        }
        write_json(path / MANIFEST, manifest)
        return cls(path, manifest)

    def check_unedited(self, encoder: EncoderClass | None, training: bool = False) -> None:
        """Refuse a class that computes something else than when it was trained.

        Its source also decides dropout and the starting weights, which matter in `training` alone.
        """
        before, preset = self.manifest.get("encoder"), self.preset
        if not (before and encoder and encoder.__name__ == preset.encoder):
            return
        now = fingerprint(preset.encoder_spec(encoder, self.schema))
        if not computes_alike(before, now) or (training and not reads_alike(before, now)):
            raise UserError(
                f"--encoder {preset.encoder} has changed since {self.path} was trained with it; "
                "undo the edit, or give --overwrite to train again"
            )
        if not reads_alike(before, now):
            log.warning(
                f"the --encoder {preset.encoder} has been edited since {self.path} was trained; if "
                "that changes what it computes, train again with --overwrite"
            )

    def begin(self, graph: Graph, inherited: np.ndarray | None) -> None:
        """Store what the weights belong to, before the first checkpoint."""
        for ntype in graph.node_types:
            with new_file(self.path / f"ids-{ntype.stem}.parquet") as partial:
                write_table(pa.table({"id": graph.ids(ntype)}), partial)
        if inherited is not None:
            with new_file(self.path / "inherited.parquet") as partial:
                write_table(pa.table({"pair_hash": inherited}), partial)

    def set_preset(self, preset: Preset, **asked: Any) -> None:
        """With any flags that have changed. The weights must stay valid under it."""
        self.preset, self.manifest["plan"] = preset, preset.as_json()
        self.manifest["asked"] |= asked
        self._store()

    def note(self, **facts: Any) -> None:
        self.manifest |= facts
        self._store()

    def point_at(self, graph: Graph) -> None:
        """Follow a GRAPH that has moved."""
        self.manifest["graph"]["path"] = _relative(graph.path, self.path)
        self._store()

    def _store(self) -> None:
        """In today's format."""
        if self.manifest != read_manifest(self.path / MANIFEST, "run", FORMAT_VERSION):
            write_json(self.path / MANIFEST, self.manifest)

    @cached_property
    def graph(self) -> Graph:
        path = Path(os.path.normpath(self.path.resolve() / self.manifest["graph"]["path"]))
        mend = "move a RUN and its GRAPH together, or run the training command with its new place"
        if not path.exists():
            raise UserError(f"{self.path} was trained on {path}, which is gone; {mend}")
        graph = Graph.open(path)
        if not graph.is_known_by(self.manifest["graph"]["hash"]):
            raise UserError(f"{path} has changed since {self.path} was trained on it; train again")
        return graph

    @property
    def space(self) -> str:
        """The name of its vector space. --init-from passes it on."""
        asked = self.manifest["asked"]
        flags = {
            name: asked[name] for name in asked.keys() - {"decoder"} if given_value(asked[name])
        }
        trained = self.manifest["graph"]["hash"], flags, self.progress.kept_step
        return self.manifest.get("space") or digest(trained)[:16]

    def ids(self, ntype: NodeType) -> pa.ChunkedArray:
        return _column(self.path / f"ids-{ntype.stem}.parquet", "id")

    @cached_property
    def inherited(self) -> np.ndarray | None:
        path = self.path / "inherited.parquet"
        return _column(path, "pair_hash").to_numpy() if path.exists() else None

    @cached_property
    def progress(self) -> Progress:
        steps = self.checkpoints.steps()
        if not steps:
            raise UserError(f"{self.path} has no checkpoint yet; run the training command again")
        try:
            progress = self.checkpoints.progress(steps[0])
        except Damaged as damaged:
            log.warning(f"{damaged.path} is damaged; using the checkpoint before it")
            progress = self.checkpoints.progress(steps[:2][-1])
        if not progress.finished:
            log.warning(f"training of {self.path} is unfinished, at step {progress.step:,}")
        return progress

    def weights(self, name: str | None = None, shard: Shard | None = None) -> Tensors:
        """The kept model, or one that `controls` or `answering` names, with this shard of its
        table.
        """
        return self.checkpoints.read(self.file_of(name), shard)[0]

    def file_of(self, name: str | None) -> str:
        if name in (UNTRAINED, LATEST):
            return name
        return weights_name(self.progress.kept_step if name is None else int(name))

    def answering(self, edges: EdgeSet) -> str:
        """The name of the weights that go with these edges."""
        return LATEST if edges == "all" and self._has_caught_up else str(self.progress.kept_step)

    @cached_property
    def _has_caught_up(self) -> bool:
        step = self.progress.kept_step
        if not (self.preset.recency and catches_up(self.graph, self.preset, self.progress.step)):
            return False
        if self.checkpoints.has(LATEST) and self.checkpoints.facts(LATEST)["step"] == step:
            return True
        log.warning(f"{self.path} has not learned its newest edges; run the training command again")
        return False

    def has_ranker(self, kept_step: int | None = None) -> bool:
        return self._current_ranker(kept_step) is not None

    def ranker(self) -> Tensors:
        if (tensors := self._current_ranker()) is None:
            raise UserError(
                f"the pair decoder of {self.path} is unfinished or damaged; run the training "
                "command again"
            )
        return tensors

    def _current_ranker(self, kept_step: int | None = None) -> Tensors | None:
        """The pair decoder's network, if it is whole, and of the kept step or carried over."""
        try:
            tensors, facts = self.checkpoints.read(RANKER)
        except Damaged:
            return None
        kept_step = self.progress.kept_step if kept_step is None else kept_step
        return tensors if facts.get("step", kept_step) == kept_step else None

    def model(self, graph: Graph, weights: Tensors) -> GAE:
        model = self.preset.build_model(graph.schema, self.encoder)
        load_into(model_weights(model), {key: weights[key] for key in weights.keys() - {"table"}})
        return model

    def controls(self) -> dict[str, str]:
        """What training is compared with, by the baseline's name."""
        if not self.manifest["asked"]["init_from"]:
            return {"untrained": "0"}
        stored = {"untrained": UNTRAINED} if self.checkpoints.has(UNTRAINED) else {}
        return stored | ({"carried": "0"} if self.checkpoints.has(weights_name(0)) else {})

    def metrics(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        rows = []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(ValueError):  # a kill may cut the last line short
                rows.append(json.loads(line))
        return rows

    def log(self, row: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def rewind(self, step: int) -> None:
        """Forget what came after a step."""
        self.checkpoints.rewind(step)
        rows = [json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step]
        with new_file(self.path / "metrics.jsonl") as partial:
            partial.write_text("".join(rows))


def catches_up(graph: Graph, preset: Preset, steps: int) -> bool:
    """Whether answers get weights of their own, after training of so many steps."""
    held = graph.summary["val_edges"] + graph.summary["test_edges"]
    return bool(preset.recency and (steps or preset.focus == 0) and held)


def _column(path: Path, name: str) -> pa.ChunkedArray:
    with checked_parquet(path, "restore it, or train again with --overwrite") as file:
        return file.read()[name]


def _check_run_folder(path: Path, overwrite: bool) -> None:
    """Refuse a folder that is neither a RUN nor empty."""
    restore_folder(path / FITTED_GRAPH)
    names = [name for name in entries(path) if name not in _LEFTOVERS]
    if (path / FITTED_GRAPH / "graph.json").exists():
        names.remove(FITTED_GRAPH)
    if not names or Run.find(path):
        return
    if not Checkpoints(path / "checkpoints").steps():
        raise UserError(
            f"{path} holds {listed(names, 3)} and is not a RUN; choose a new or empty folder"
        )
    if not overwrite:
        raise UserError(
            f"{path / MANIFEST} is missing or is damaged; give --overwrite to train again"
        )


@contextmanager
def locked(path: Path, overwrite: bool) -> Iterator[None]:
    """Claim a folder for one job's RUN."""
    _check_run_folder(path, overwrite)
    created = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        with exclusive(path / LOCK, f"another job is training in {path}"):
            yield
    finally:
        if created:
            with suppress(OSError):  # a refused job leaves nothing behind
                path.rmdir()


def _relative(target: Path, start: Path) -> str:
    return os.path.relpath(target.resolve(), start.resolve())
