"""Start, resume or extend a run."""

import os
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from biggae.config import TrainSettings, flag
from biggae.console import say, warn
from biggae.errors import BiggaeError, UserError
from biggae.graph.folder import Graph, Transform
from biggae.graph.lineage import inherit
from biggae.recipes.plan import Plan, Shape, continued, resolve
from biggae.runs.checkpoints import Damaged, Progress, Tensors
from biggae.runs.folder import Run, locked
from biggae.runs.transfer import check_compatible, transferred_weights
from biggae.training.loop import Loop, is_done
from biggae.training.ranks import Ranks, join_ranks
from biggae.training.sizing import Needs, gibibytes, place
from biggae.training.start import initialise
from biggae.training.trainer import Trainer

_FREE_TO_CHANGE = ("steps", "device", "sampler", "checkpoint_every")


def train_run(
    graph: Graph,
    output: Path,
    settings: TrainSettings,
    overwrite: bool = False,
    changes: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`changes` replaces fields of the resolved plan, for ablations."""
    with join_ranks(settings.device) as ranks, locked(output) if ranks.leads else nullcontext():
        ranks.check_same("graph", graph.hash)
        ranks.check_same(
            "set of flags", [_asked(settings), settings.steps, settings.checkpoint_every]
        )
        # torchrun restarts a job with the same flags, and that must not begin it again.
        overwrite = overwrite and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        run = Run.find(output) if ranks.leads else None
        run = None if overwrite else run
        agreed = None
        if ranks.leads:
            plan, transform = _plan(graph, settings, run, output)
            agreed = [asdict(replace(plan, **changes or {})), transform]
        stored, transform = ranks.exchange(agreed)[0]
        try:
            trainer = _trainer(graph, Plan.from_json(stored), transform, ranks, settings)
            if ranks.leads and run is None:
                run = Run.create(output, graph, trainer.plan, transform, _asked(settings))
            loop = _resumed_or_begun(trainer, run, settings)
            if not loop.progress.finished:
                loop.train()
        except torch.cuda.OutOfMemoryError:
            raise BiggaeError(
                "the GPU is out of memory; lower --batch-size, --fanout or --dim"
            ) from None
        return _summary(loop, output)


def _asked(settings: TrainSettings) -> dict[str, Any]:
    asked = {name: value for name, value in asdict(settings).items() if name not in _FREE_TO_CHANGE}
    return asked | {"init_from": settings.init_from and Path(settings.init_from).resolve().name}


def _plan(
    graph: Graph, settings: TrainSettings, run: Run | None, output: Path
) -> tuple[Plan, Transform | None]:
    """The run's own plan if it is being continued, else a new one."""
    mend = "choose another output, or give --overwrite to train again"
    if run and run.manifest["graph"]["hash"] != graph.hash:
        raise UserError(f"{output} was trained on another graph than {graph.path}; {mend}")
    asked = _asked(settings)
    changed = [name for name in asked if run and run.manifest["asked"].get(name) != asked[name]]
    if run and not changed:
        run.point_at(graph)
        return run.plan, run.transform

    if settings.init_from is None:
        transform = graph.transform
        plan = resolve(settings, Shape.of(graph, transform))
    else:
        earlier = Run.open(settings.init_from)
        if earlier.path.resolve() == output.resolve():
            raise UserError("--init-from names the output; write the new run to another folder")
        check_compatible(earlier, graph)
        _ = earlier.graph, earlier.progress  # fail before the output is touched
        transform = earlier.transform
        plan = continued(settings, Shape.of(graph, transform), earlier.plan)
    if run and (plan != run.plan or "init_from" in changed):
        before = run.manifest["asked"]
        differences = (f"{flag(name)} was {before.get(name) or 'not given'}" for name in changed)
        raise UserError(f"{output} has other settings ({', '.join(differences)}); {mend}")
    return plan, transform


def _trainer(
    graph: Graph, plan: Plan, transform: Transform | None, ranks: Ranks, settings: TrainSettings
) -> Trainer:
    needs = Needs.of(plan, graph)
    home = place(needs, ranks.device, settings.sampler)
    say(plan.describe())
    memory = gibibytes(needs.on_host(ranks.world))
    say(f"{ranks.world} rank(s) on {ranks.device.type}; about {memory} of memory")
    return Trainer(graph, plan, ranks, transform=transform, sampler=settings.sampler, home=home)


def _resumed_or_begun(trainer: Trainer, run: Run | None, settings: TrainSettings) -> Loop:
    """Rank 0 restores or initialises its tensors, and the others copy them."""
    started, ranks = time.monotonic(), trainer.ranks
    restored = _restore(trainer, run) if run else None
    if run and restored is None:
        _begin(trainer, run, settings)
    stored = ranks.exchange(restored and asdict(restored))[0]
    for tensor in (*trainer.weights().values(), *trainer.optimiser_state().values()):
        ranks.broadcast(tensor)
    progress = Progress(**stored) if stored else Progress(seconds=time.monotonic() - started)
    if settings.steps is not None and settings.steps < progress.step:
        raise UserError(
            f"--steps {settings.steps} is fewer than the {progress.step:,} already taken; choose "
            "another output, or give --overwrite to train again"
        )
    progress.finished &= is_done(progress, trainer.plan, settings.steps)
    loop = Loop(trainer, run, progress, settings.steps, settings.checkpoint_every)
    if not stored:
        loop.begin()
    elif progress.finished:
        say("this run is already finished; a larger --steps trains it further")
    else:
        say(f"resuming from step {progress.step:,}")
    return loop


def _restore(trainer: Trainer, run: Run) -> Progress | None:
    """Load the newest whole checkpoint, if there is one."""
    checkpoints = run.checkpoints
    for step in checkpoints.steps():
        try:
            progress = checkpoints.progress(step)
            if progress.kept_step != step:
                checkpoints.weights(progress.kept_step)
            _load(trainer.weights(), checkpoints.weights(step))
            state = checkpoints.state(step)
        except Damaged as damaged:
            warn(f"{damaged.path} is missing or damaged; falling back to the checkpoint before")
            continue
        _load(trainer.optimiser_state(), state)
        trainer.inherited = run.inherited
        run.rewind(step)
        return progress
    return None


def _begin(trainer: Trainer, run: Run, settings: TrainSettings) -> None:
    run.rewind(-1)
    if settings.init_from is None:
        initialise(trainer)
    else:
        earlier = Run.open(settings.init_from)
        trainer.inherited = inherit(earlier.graph, earlier.inherited, trainer.graph)
        _load(trainer.weights(), transferred_weights(earlier, trainer.graph, "train"))
    run.begin(trainer.graph, trainer.inherited)


def _load(live: Tensors, stored: Tensors) -> None:
    for name, tensor in live.items():
        tensor.copy_(stored[name])


def _summary(loop: Loop, output: Path) -> dict[str, Any]:
    progress, plan = loop.progress, loop.plan
    kept = f"kept step {progress.kept_step:,}"
    if progress.step > progress.kept_step == 0:
        kept += ", which no later step clearly beat"
    if progress.kept:
        share, popularity = progress.kept["blend"]
        kept += f" (validation AUC {progress.kept['auc']:.3f}, MRR {progress.kept['mrr']:.3f})"
        kept += f"; table share {share:g}" if plan.feature_width and plan.table_width else ""
        kept += f"; popularity weight {popularity:g}" if plan.popularity else ""
    say(f"{output}: {progress.step:,} steps in {progress.seconds:.1f} s, {kept}")
    if progress.kept and not plan.validates_at(progress.step):
        say(
            f"step {progress.step:,} was not validated, so it could not be kept; to have the last "
            f"step judged, make --steps a multiple of {plan.validate_every:,}"
        )
    return {
        "run": str(output),
        "steps": progress.step,
        "kept_step": progress.kept_step,
        "validation": progress.kept,
        "seconds": progress.seconds,
        "checkpoint_seconds": loop.checkpoint_seconds,
        "nodes_without_training_edges": loop.trainer.graph.summary["nodes_without_training_edges"],
        "settings": asdict(plan),
    }
