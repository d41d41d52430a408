"""Checkpoint storage: checksummed safetensors files, written whole or not at all."""

import json
import re
import shutil
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from biggae.errors import BiggaeError, UserError
from biggae.files import entries, new_file

Tensors = dict[str, Tensor]
UNTRAINED = "untrained"  # after --init-from, the first run's step 0, carried over
START = "start"  # a table's start, while it is being computed
RANKER = "ranker"  # the pair decoder's network
NAMES = UNTRAINED, START, RANKER


class Damaged(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is missing or damaged; restore it, or run training again")
        self.path = path


@dataclass
class Progress:
    """Where training stands. With the weights and the optimisers' state, it is all of it."""

    step: int = 0
    kept_step: int = 0  # whose weights are the model: the best, or the last
    kept: dict[str, Any] = field(default_factory=dict)  # that step's validation
    untrained_auc: float = 0.0  # on the validation edges
    stale: int = 0  # validations since the last real gain
    bar: float | None = None  # the quality at that gain
    latest: float = 0.0  # the quality at the last validation
    loss_sum: float = 0.0  # since the last row of metrics
    loss_steps: int = 0
    seconds: float = 0.0
    asked_steps: int | None = None  # --steps
    stopped: bool = False  # by the callback
    finished: bool = False


class Checkpoints:
    """`weights-STEP` holds a model. `state-STEP`, written after it, makes that step resumable."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.folds = folder / "folds"  # the pair decoder's own runs, until it is trained

    def steps(self) -> list[int]:
        """Resumable steps, newest first."""
        return sorted(self._files("state"), reverse=True)

    def progress(self, step: int) -> Progress:
        return Progress(**_read(self._path("state", step), with_tensors=False)[1])

    def state(self, step: int) -> Tensors:
        return _read(self._path("state", step))[0]

    def weights(self, step: int) -> Tensors:
        return _read(self._path("weights", step))[0]

    def has(self, name: str) -> bool:
        return self._named(name).exists()

    def read(self, name: str) -> tuple[Tensors, dict[str, Any]]:
        """Tensors that belong to no step, and the facts stored with them."""
        return _read(self._named(name))

    def write(self, name: str, tensors: Tensors, facts: dict[str, Any] | None = None) -> None:
        _write(self._named(name), tensors, facts or {})

    def remove(self, name: str) -> None:
        self._named(name).unlink(missing_ok=True)

    def save_weights(self, step: int, weights: Tensors) -> None:
        _write(self._path("weights", step), weights, {"step": step})

    def save_state(self, progress: Progress, state: Tensors) -> None:
        _write(self._path("state", progress.step), state, asdict(progress))

    def prune(self) -> None:
        """Keep the last two, the model that each had kept, and step 0: the untrained control."""
        resumable = self.steps()[:2]
        needed = {0, *resumable}
        for step in resumable:
            with suppress(Damaged):
                needed.add(self.progress(step).kept_step)
        for kind, kept in (("state", resumable), ("weights", needed)):
            for step, path in self._files(kind).items():
                if step not in kept:
                    path.unlink()
        self.remove(START)

    def discard(self) -> None:
        for path in [*self._after(-1), *map(self._named, NAMES)]:
            path.unlink(missing_ok=True)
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

    def _after(self, step: int) -> list[Path]:
        files = [*self._files("state").items(), *self._files("weights").items()]
        return [path for later, path in files if later > step]

    def _named(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _path(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:08}.safetensors"

    def _files(self, kind: str) -> dict[int, Path]:
        # Not by glob, which finds nothing in a folder that it may not read.
        found = (re.fullmatch(rf"{kind}-(\d+)\.safetensors", name) for name in entries(self.folder))
        return {int(match[1]): self.folder / match[0] for match in found if match}


def load_into(live: Tensors, stored: Tensors) -> None:
    shapes = [{name: tensor.shape for name, tensor in own.items()} for own in (live, stored)]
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
        checksum = zlib.crc32(tensor.numpy().ravel().data, checksum)
    return checksum


def _write(path: Path, tensors: Tensors, facts: dict[str, Any]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps({"facts": facts, "tensors_crc32": _checksum(tensors)})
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
    return tensors, stored["facts"]
