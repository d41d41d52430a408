"""`biggae train` for torchrun, which writes when each rank began each stage: FOLDER ARGUMENTS."""

import atexit
import gc
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from biggae import cli, tune_process

LAPS: list[tuple[float, str]] = []
_within = ["the rest"]


def _lap() -> None:
    LAPS.append((time.monotonic(), _within[-1]))


def _count(owner: Any, name: str, stage: str) -> None:
    """Its time on the main thread, but for that of the stages within it."""
    inner = getattr(owner, name)

    def counted(*arguments: Any, **keywords: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return inner(*arguments, **keywords)
        _within.append(stage)
        _lap()
        try:
            return inner(*arguments, **keywords)
        finally:
            _within.pop()
            _lap()

    setattr(owner, name, counted)


def main(folder: str, *arguments: str) -> None:
    tune_process()
    gc.set_threshold(100_000)  # as the command line sets them
    atexit.register(gc.freeze)
    import torch.distributed as dist

    from biggae.training import loop, stopping, train, trainer, validation

    stopping.MIN_CHECKPOINT_SECONDS = sys.maxsize  # that clock would run in the others' turns too
    _lap()  # the imports count with the launch
    _count(train, "initialise", "the table's start")
    _count(loop.Loop, "_step", "steps")
    _count(loop.Loop, "_checkpoint", "checkpoints")
    _count(validation.Validator, "__init__", "validation")
    _count(trainer.Trainer, "validate", "validation")
    _count(trainer.Trainer, "ndcg_of_paths", "validation")
    _count(dist.Work, "wait", "waiting")
    cli.main(["train", *arguments])
    _lap()
    Path(folder, f"laps-{os.getpid()}.json").write_text(json.dumps(LAPS))


if __name__ == "__main__":
    main(*sys.argv[1:])
