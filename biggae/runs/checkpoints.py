"""Checkpoint storage: checksummed safetensors files, written whole or not at all."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from biggae.errors import BiggaeError, UserError
from biggae.files import entries, new_file
from biggae.io.spill import chunks
from biggae.kernels import CHUNK_ROWS, spilling_matrix
from biggae.kernels.shards import Shard
from biggae.models.gae import GAE

Tensors = dict[str, Tensor]
UNTRAINED = "untrained"  # after --init-from, the first run's step 0, carried over
START = "start"  # a table's start, while it is being computed
RANKER = "ranker"  # the pair decoder's network
LATEST = "latest"  # the kept weights, trained on the held-out edges too
FOCUS = "focus"  # the edges that an update trains on
NAMES = UNTRAINED, START, RANKER, LATEST, FOCUS
_PART = r"\.(?:shard|rows)-\d+-\d+-[0-9a-f]{8}"  # before RUN 6 a part had consecutive rows


class Damaged(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is missing or damaged; restore it, or run the training command again"
        )
        self.path = path


@dataclass
class Progress:
    """Where training stands. With the weights and the optimisers' state, it is all of it."""

    step: int = 0
    kept_step: int = 0  # whose weights are the model: the best, or the last
    kept: dict[str, Any] = field(default_factory=dict)  # that step's validation
    untrained_auc: float = 0.0  # on the validation edges
    untrained_direction: float = 0.0
    # The validation NDCG of "start" and "paths", where it is known. Before RUN 5 it was not.
    controls: dict[str, float] | None = None
    stale: int = 0  # validations since the last real gain
    bar: float | None = None  # the quality at that gain
    latest: float = 0.0  # the quality at the last validation
    loss_sum: float = 0.0  # since the last row of metrics
    loss_steps: int = 0
    seconds: float = 0.0
    asked_steps: int | None = None  # --steps
    stopped: bool = False  # by the callback
    timed_out_at: float = 0.0  # the --time-limit that ended it
    finished: bool = False

    @property
    def untrained(self) -> tuple[float, float]:
        return self.untrained_auc, self.untrained_direction


class Checkpoints:
    """`weights-STEP` holds a model. `state-STEP`, written after it, makes that step resumable.

    After several ranks, the table lies in a part from each, which those files list.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.folds = folder / "folds"  # the pair decoder's own runs, until it is trained

    def steps(self) -> list[int]:
        """Resumable steps, newest first."""
        return sorted(dict(self._files("state", parts="")), reverse=True)

    def progress(self, step: int) -> Progress:
        return Progress(**self.facts(state_name(step)))

    def state(self, step: int) -> Tensors:
        return self.read(state_name(step))[0]

    def weights(self, step: int) -> Tensors:
        return self.read(weights_name(step))[0]

    def is_sharded(self, name: int | str) -> bool:
        """Of a step, or of any weights by their name."""
        name = name if isinstance(name, str) else weights_name(name)
        return "parts" in _read(self._path(name), with_tensors=False)[1]

    def facts(self, name: str) -> dict[str, Any]:
        return _read(self._path(name), with_tensors=False)[1]["facts"]

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def read(self, name: str, shard: Shard | None = None) -> tuple[Tensors, dict[str, Any]]:
        """Its tensors and facts. Of the table, only this shard, from the parts that hold it."""
        tensors, stored = _read(self._path(name))
        parts, table = stored.get("parts", []), table_part(tensors)
        if shard and (own := [part for part in parts if part.get("shard") == asdict(shard)]):
            table = self._part(own[0])
        elif parts:
            whole = Shard(parts[-1].get("stop") or parts[-1]["shard"]["num_nodes"])
            pieces = ((self._part(part), _nodes_of(part)) for part in parts)
            table = self._dealt_out(pieces, shard or whole)
        elif table and shard and shard.world > 1:
            table = self._dealt_out([(table, torch.arange(shard.num_nodes))], shard)
        return tensors | table, stored["facts"]

    def write(
        self,
        name: str,
        tensors: Tensors,
        facts: dict[str, Any] | None = None,
        parts: list[dict[str, Any]] | None = None,
    ) -> None:
        """`parts` come from `write_part`, and hold the table."""
        _write(
            self._path(name), tensors, {"facts": facts or {}} | ({"parts": parts} if parts else {})
        )
        listed = [part["name"] for part in parts or []]
        for path in self._parts(name):
            if path.stem not in listed:
                path.unlink()

    def write_part(self, name: str, tensors: Tensors, shard: Shard) -> dict[str, Any]:
        """Its name follows its bytes, so that it never replaces one that is still listed."""
        checksum = _checksum(tensors := _on_host(tensors))
        name = f"{name}.shard-{shard.rank}-{shard.world}-{checksum:08x}"
        _write(self._path(name), tensors, {"facts": {}}, checksum)
        return {"name": name, "shard": asdict(shard)}

    def remove(self, name: str) -> None:
        for path in [self._path(name), *self._parts(name)]:
            path.unlink(missing_ok=True)

    def set_aside(self, name: str) -> None:
        for path in filter(Path.exists, [self._path(name), *self._parts(name)]):
            set_aside(path)

    @property
    def scratch(self) -> Path | None:
        """Where a large array may spill."""
        return self.folder.parent if os.access(self.folder.parent, os.W_OK) else None

    def prune(self) -> None:
        """Keep the last two, the model that each had kept, and step 0: the untrained control."""
        resumable = self.steps()[:2]
        needed = {0, *resumable}
        for step in resumable:
            with suppress(Damaged):
                needed.add(self.progress(step).kept_step)
        for prefix, kept in (("state", resumable), ("weights", needed)):
            for step, path in self._files(prefix):
                if step not in kept:
                    path.unlink()
        self.remove(START)

    def discard(self) -> None:
        for path in self._after(-1):
            path.unlink(missing_ok=True)
        for name in NAMES:
            self.remove(name)
        shutil.rmtree(self.folds, ignore_errors=True)

    def rewind(self, step: int) -> None:
        """Clear away what came after a step. Checkpoints that could not be used are set aside."""
        unusable = max(self.steps(), default=-1) > step
        for path in self._after(step):
            if unusable:
                set_aside(path)
            else:
                path.unlink()  # weights whose state was never written
        for pattern in (".*.partial", ".tmp*"):  # the second are safetensors' own
            for leftover in self.folder.glob(pattern):
                leftover.unlink()

    def _part(self, part: dict[str, Any]) -> Tensors:
        return _read(self._path(Path(part["name"]).name))[0]

    def _parts(self, name: str) -> list[Path]:
        found = map(re.compile(rf"{name}{_PART}\.safetensors").fullmatch, entries(self.folder))
        return [self.folder / match[0] for match in found if match]

    def _dealt_out(self, pieces: Iterable[tuple[Tensors, Tensor]], shard: Shard) -> Tensors:
        """The shard's rows, from tensors that come with the node of each of their rows."""
        found: Tensors = {}
        for tensors, nodes in pieces:
            for key, stored in tensors.items():
                if key not in found:
                    width = stored.shape[1:].numel()
                    room = spilling_matrix(shard.height, width, self.scratch, stored.dtype)
                    found[key] = room.view(shard.height, *stored.shape[1:])
                for at in chunks(len(nodes), CHUNK_ROWS):
                    own = shard.holds(nodes[at])
                    rows = stored[at] if own.all() else stored[at][own]
                    found[key].index_copy_(0, shard.rows_of(nodes[at][own]), rows)
        return found

    def _after(self, step: int) -> list[Path]:
        return [
            path for later, path in self._files("state") + self._files("weights") if later > step
        ]

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _files(self, prefix: str, parts: str = f"({_PART})?") -> list[tuple[int, Path]]:
        """Each step's own file comes before its parts, so that a removal takes it first."""
        # Not by glob, which finds nothing in a folder that it may not read.
        names = reversed(entries(self.folder))
        found = (re.fullmatch(rf"{prefix}-(\d+){parts}\.safetensors", name) for name in names)
        return [(int(match[1]), self.folder / match[0]) for match in found if match]


def model_weights(model: GAE) -> Tensors:
    """Its live tensors, under their stored names."""
    encoder, decoder = model.encoder.state_dict(), model.decoder.state_dict()
    if shared := decoder.keys() & {*encoder, "table"}:
        raise ValueError(f"the decoder's {sorted(shared)} need names that the encoder lacks")
    weights = encoder | decoder
    return {"blend" if name == "score_weights" else name: value for name, value in weights.items()}


def weights_name(step: int) -> str:
    return f"weights-{step:08}"


def state_name(step: int) -> str:
    return f"state-{step:08}"


def table_part(tensors: Tensors) -> Tensors:
    """Those with a row per node: the table, and its optimiser's state."""
    return {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] == "table"}


def _nodes_of(part: dict[str, Any]) -> Tensor:
    if "shard" in part:
        return Shard(**part["shard"]).nodes()
    return torch.arange(part["start"], part["stop"])


def load_into(live: Tensors, stored: Tensors) -> None:
    shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (live, stored)]
    if odd := sorted(shapes[0].items() ^ shapes[1].items()):
        raise UserError(f"the stored {odd[0][0]!r} does not fit; has the encoder's class changed?")
    for name, tensor in live.items():
        tensor.copy_(stored[name])


def set_aside(path: Path) -> None:
    names = (path.with_suffix(f".set-aside-{number}") for number in count(1))
    path.rename(next(name for name in names if not name.exists()))


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _on_host(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def _write(
    path: Path, tensors: Tensors, stored: dict[str, Any], checksum: int | None = None
) -> None:
    tensors = _on_host(tensors)
    text = json.dumps(stored | {"tensors_crc32": checksum or _checksum(tensors)})
    with new_file(path) as partial:
        partial.touch()
        usual_mode = partial.stat().st_mode  # safetensors ignores the umask
        try:
            save_file(tensors, partial, {"biggae": text, "crc32": str(zlib.crc32(text.encode()))})
        except SafetensorError as error:
            raise BiggaeError(f"cannot write {path}: {error}") from None
        partial.chmod(usual_mode)


def _read(path: Path, with_tensors: bool = True) -> tuple[Tensors, dict[str, Any]]:
    try:
        path.open("rb").close()  # safetensors would call an unreadable file missing
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys() if with_tensors else []
            tensors = {name: file.get_tensor(name) for name in names}
    except (FileNotFoundError, SafetensorError):
        raise Damaged(path) from None
    text = metadata.get("biggae", "")
    if metadata.get("crc32") != str(zlib.crc32(text.encode())):
        raise Damaged(path)
    stored = json.loads(text)
    if with_tensors and stored["tensors_crc32"] != _checksum(tensors):
        raise Damaged(path)
    return tensors, stored
