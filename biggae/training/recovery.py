"""Going on from a run's checkpoints, whichever of them are damaged."""

from functools import cache, partial

from biggae.console import log
from biggae.runs.checkpoints import (
    START,
    UNTRAINED,
    Damaged,
    Progress,
    load_into,
    state_name,
    weights_name,
)
from biggae.training.saving import JointCheckpoints
from biggae.training.start import initialise
from biggae.training.trainer import Trainer


def mend_controls(trainer: Trainer, checkpoints: JointCheckpoints, carried: bool) -> None:
    """Step 0 is what `evaluate` compares with. The trainer must be as it was built.

    What --init-from `carried` over cannot be made again, so `evaluate` then does without it.
    """
    if not checkpoints.steps():
        return
    if carried:
        for name in (UNTRAINED, weights_name(0)):
            if checkpoints.has(name) and not _is_whole(checkpoints, name) and trainer.ranks.leads:
                checkpoints.files.set_aside(name)
    elif not _is_whole(checkpoints, weights_name(0)):
        log.info("computing the weights of step 0 again")
        initialise(trainer, checkpoints)
        if trainer.validates:
            trainer.validate(trainer.model, trainer.table)  # which chooses the score weights
        checkpoints.write(weights_name(0), trainer.weights(), {"step": 0})
        if trainer.ranks.leads:
            checkpoints.files.remove(START)


def restore(trainer: Trainer, checkpoints: JointCheckpoints) -> tuple[Progress | None, bool]:
    """Load the newest checkpoint that can be used, and say whether its best step is lost."""
    steps, is_whole, fallback = checkpoints.steps(), cache(partial(_is_whole, checkpoints)), None
    for step in steps:
        if progress := _loaded(trainer, checkpoints, step):
            if progress.kept_step == step or is_whole(weights_name(progress.kept_step)):
                return progress, False
            fallback = fallback or step  # unless an older one can train the best step again
    if fallback:
        return _loaded(trainer, checkpoints, fallback), True
    if steps:
        log.warning("no checkpoint is whole; setting them aside, and starting again from step 0")
    return None, False


def revalidate(trainer: Trainer, checkpoints: JointCheckpoints, progress: Progress) -> None:
    """Before RUN 5, validation had another quality, with which no later step compares."""
    if progress.kept and progress.controls is None:
        load_into(trainer.weights(), checkpoints.read(weights_name(progress.kept_step))[0])
        found = trainer.validate(trainer.model, trainer.table, progress.untrained)
        progress.kept |= {"ndcg": found.ndcg, "quality": found.quality}
        progress.bar = progress.latest = found.quality
        progress.controls = trainer.ndcg_of_paths()
        load_into(trainer.weights(), checkpoints.read(weights_name(progress.step))[0])


def _loaded(trainer: Trainer, checkpoints: JointCheckpoints, step: int) -> Progress | None:
    try:
        state, facts = checkpoints.read(state_name(step))
        load_into(trainer.weights(), checkpoints.read(weights_name(step))[0])
    except Damaged as damaged:
        log.warning(f"{damaged.path} is missing or damaged; passing over that checkpoint")
        return None
    load_into(trainer.optimiser_state(), state)
    return Progress(**facts)


def _is_whole(checkpoints: JointCheckpoints, name: str) -> bool:
    try:
        checkpoints.read(name)
    except Damaged as damaged:
        log.warning(f"{damaged.path} is missing or damaged")
        return False
    return True
