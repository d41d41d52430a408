"""`biggae train` for torchrun, which writes where each rank's seconds went: FOLDER ARGUMENTS."""

import atexit
import gc
import json
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from biggae import cli, tune_process

SECONDS: Any = Counter()
_within = ["the rest"]
_since = time.perf_counter()


def _lap() -> None:
    global _since
    now = time.perf_counter()
    SECONDS[_within[-1]] += now - _since
    _since = now


def _count(owner: Any, name: str, stage: str) -> None:
    """Its time on the main thread, but for that of the stages within it."""
    inner = getattr(owner, name)

    def counted(*arguments: Any, **keywords: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return inner(*arguments, **keywords)
        _lap()
        _within.append(stage)
        try:
            return inner(*arguments, **keywords)
        finally:
            _lap()
            _within.pop()

    setattr(owner, name, counted)


def main(folder: str, *arguments: str) -> None:
    tune_process()
    gc.set_threshold(100_000)  # as the command line sets them
    atexit.register(gc.freeze)
    import torch.distributed as dist

    from biggae.training import loop, train, trainer, validation

    _lap()
    SECONDS.clear()  # the imports count with the launch
    _count(train, "initialise", "the table's start")
    _count(loop.Loop, "_step", "steps")
    _count(loop.Loop, "_checkpoint", "checkpoints")
    _count(validation.Validator, "__init__", "validation")
    _count(trainer.Trainer, "validate", "validation")
    _count(trainer.Trainer, "ndcg_of_paths", "validation")
    _count(dist.Work, "wait", "waiting")
    cli.main(["train", *arguments])
    _lap()
    Path(folder, f"rank-{os.environ['RANK']}.json").write_text(json.dumps(SECONDS))


if __name__ == "__main__":
    main(*sys.argv[1:])
