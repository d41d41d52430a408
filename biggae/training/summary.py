"""What `train` says and returns at its end."""

from pathlib import Path
from typing import Any

from biggae.config import TrainSettings
from biggae.console import log
from biggae.metrics.top import TOP
from biggae.models.presets.registry import LEAST_EDGES_FOR_PAIR
from biggae.runs.migrations import released_settings
from biggae.training.loop import Loop
from biggae.training.validation import FIGURES

CONTROLS = {"start": "the start", "paths": "counting paths"}


def summarise(loop: Loop, output: Path, settings: TrainSettings) -> dict[str, Any]:
    progress, preset = loop.progress, loop.preset
    kept = f"kept step {progress.kept_step:,}"
    if progress.step > progress.kept_step == 0:
        kept += ", which no later step clearly beat"
    if progress.kept:
        found = progress.kept
        figures = (f"{name} {found[key]:.3f}" for key, name in FIGURES.items() if key in found)
        kept += f" (validation {', '.join(figures)})"
        kept += loop.trainer.model.decoder.describe(progress.kept["blend"])
    log.info(f"{output}: {progress.step:,} steps in {progress.seconds:.1f} s, {kept}")
    if "ndcg" in progress.kept:
        enough = loop.trainer.graph.summary["train_edges"] >= LEAST_EDGES_FOR_PAIR
        can_add_pair = enough and preset.decoder == "dot" and settings.init_from is None
        _say_gains(progress.kept["ndcg"], progress.controls or {}, can_add_pair)
    if progress.timed_out_at:
        log.info("--time-limit ended it; the same command with a longer one goes on from here")
    elif progress.kept and not preset.validates_at(progress.step):
        log.info(
            f"step {progress.step:,} was not validated, so it could not be kept; to have the last "
            f"step judged, make --steps a multiple of {preset.validate_every:,}"
        )
    return {
        "run": str(output),
        "steps": progress.step,
        "kept_step": progress.kept_step,
        "validation": progress.kept,
        "validation_ndcg_of": progress.controls or {},
        "timed_out": bool(progress.timed_out_at),
        "seconds": progress.seconds,
        "checkpoint_seconds": loop.clock.spent,
        "nodes_without_training_edges": loop.trainer.graph.summary["nodes_without_training_edges"],
        "settings": released_settings(preset),
    }


def _say_gains(ndcg: float, controls: dict[str, float], can_add_pair: bool) -> None:
    gains = [
        f"{ndcg / found - 1:+.1%} against {CONTROLS[name]} ({found:.3f})"
        for name, found in controls.items()
        if found >= 0.001  # a ratio to less is noise
    ]
    if gains:
        log.info(f"the embeddings' validation NDCG@{TOP} is {' and '.join(gains)}")
    if ndcg < controls.get("paths", 0) and can_add_pair:
        log.info("counting paths gives better lists here; --decoder pair adds them to this run")
