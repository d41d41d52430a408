"""Once validation has chosen a step, the weights that answer learn from the held-out edges too.

Where time matters, those are the newest, and say most. `evaluate` keeps to the weights before.
"""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from itertools import islice

from biggae.console import log
from biggae.errors import BiggaeError
from biggae.graph import Graph
from biggae.graph.views import AllEdges
from biggae.models.presets.base import Preset
from biggae.rerank.folds import Fold
from biggae.runs.checkpoints import LATEST, Damaged, Progress, load_into, weights_name
from biggae.runs.folder import catches_up
from biggae.training.focus import focused, places_of
from biggae.training.saving import JointCheckpoints
from biggae.training.trainer import Trainer

RATE = 0.5  # of the run's own


def catch_up(
    graph: Graph,
    preset: Preset,
    progress: Progress,
    checkpoints: JointCheckpoints,
    trainer_for: Callable[[Graph, Preset], Trainer],
) -> None:
    """All ranks do this together."""
    step = progress.kept_step
    if (
        isinstance(graph, Fold)
        or not catches_up(graph, preset, progress.step)
        or _is_done(checkpoints, step)
    ):
        return
    held = graph.held_chunk("val", "test")
    preset = focused(preset.slowed(RATE), len(held["src"]), checkpoints.ranks.world)
    trainer = trainer_for(AllEdges(graph), preset)
    load_into(trainer.weights(), checkpoints.read(weights_name(step))[0])
    trainer.sampler.focus_on(places_of(trainer.graph, held, preset.seed))
    with trainer.threads(), closing(trainer.steps(0)) as steps:
        deque(islice(steps, preset.step_budget), maxlen=0)
    finite = all(tensor.sum().isfinite() for tensor in trainer.weights().values())
    if not all(trainer.ranks.exchange(finite)):
        raise BiggaeError("the weights are not finite after the held-out edges; lower --lr")
    checkpoints.write(LATEST, trainer.weights(), {"step": step})
    trainer.ranks.meet()
    log.info(f"the answers have learned from the {preset.focus:,} held-out edges too")


def _is_done(checkpoints: JointCheckpoints, step: int) -> bool:
    try:
        return checkpoints.has(LATEST) and checkpoints.read(LATEST)[1]["step"] == step
    except Damaged:
        return False
