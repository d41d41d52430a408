"""Start, resume or extend a run."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from biggae.config import TrainSettings, flag, given_value
from biggae.console import log
from biggae.errors import BiggaeError, UserError
from biggae.graph import Graph, Transform
from biggae.kernels import CPU, choose_device
from biggae.models.encoders.custom import device_with, find_encoder
from biggae.models.presets.base import Preset, Shape
from biggae.models.presets.registry import PRESETS, continued, resolve, stored_preset
from biggae.runs.checkpoints import RANKER, START, Progress, load_into
from biggae.runs.folder import Run, locked
from biggae.runs.transfer import check_compatible
from biggae.training.catching_up import catch_up
from biggae.training.deadline import Deadline
from biggae.training.launch import Launch
from biggae.training.loop import Callback, Loop
from biggae.training.ranks import Ranks, join_ranks, repeatable
from biggae.training.recovery import mend_controls, restore, revalidate
from biggae.training.replay import wants_cuda_graph
from biggae.training.saving import JointCheckpoints
from biggae.training.second_stage import encoder_share, train_pair_decoder
from biggae.training.sizing import Needs, gibibytes, place
from biggae.training.start import initialise
from biggae.training.summary import summarise
from biggae.training.timing import describe_timing, with_timing
from biggae.training.trainer import Trainer
from biggae.training.update import Update, focus, space_and_movement, updating

_FREE_TO_CHANGE = ("steps", "time_limit", "device", "sampler", "checkpoint_every")


def train_run(
    graph: Graph,
    output: Path,
    settings: TrainSettings,
    overwrite: bool = False,
    changes: dict[str, Any] | None = None,
    callback: Callback | None = None,
    deadline: Deadline | None = None,
) -> dict[str, Any]:
    """`changes` replaces fields of the resolved preset, for ablations.

    `deadline` is that of --time-limit, for a command that began earlier or goes on afterwards.
    """
    deadline = deadline or Deadline(settings.seconds)
    check_settings(settings)
    with (
        join_ranks(_device_name(settings)) as ranks,
        locked(output, overwrite) if ranks.leads else nullcontext(),
        repeatable(ranks.device),
    ):
        ranks.check_same("graph", graph.hash)
        pacing = settings.steps, settings.time_limit, settings.checkpoint_every
        ranks.check_same("set of flags", [_asked(settings), *pacing])
        launch, run, agreed, update = Launch(ranks), None, None, updating(graph, settings)
        if ranks.leads:
            run = None if overwrite and not launch.made(output) else Run.find(output)
            preset, transform = _choose_preset(graph, settings, run, output, ranks.world, update)
            agreed = [replace(preset, **changes or {}).as_json(), transform]
        stored, transform = ranks.exchange(agreed)[0]
        preset = stored_preset(stored, graph.schema)
        if preset.decoder == "pair" and settings.init_from is None:
            deadline = replace(deadline, share=encoder_share(graph.seen_with(preset.recency)))
        try:
            trainer = _trainer(graph, preset, transform, ranks, settings)
            if ranks.leads and run is None:
                encoder = find_encoder(settings.encoder)
                run = Run.create(output, graph, preset, transform, _asked(settings), encoder)
            if run:
                run.set_preset(preset, decoder=settings.decoder)
                run.point_at(graph)
                launch.record(output)
            ranks.meet()  # the folder exists
            checkpoints = JointCheckpoints(output, ranks, graph.num_nodes)
            loop = _resumed_or_begun(
                trainer, run, checkpoints, settings, callback, deadline, update
            )
            if not loop.progress.finished:
                focus(trainer, run, checkpoints, update)
                loop.train()
            summary = summarise(loop, output, settings)
            preset, progress = trainer.preset, loop.progress
            later = partial(Trainer, ranks=ranks, transform=transform, homes=trainer.homes)
            del trainer, loop  # what follows needs their memory
            catch_up(graph, preset, progress, checkpoints, later)
        except torch.cuda.OutOfMemoryError:
            raise BiggaeError(
                "the GPU is out of memory; lower --batch-size, --fanout or --dim"
            ) from None
        if preset.decoder == "pair":
            _second_stage(graph, preset, output, ranks, settings)
        told = (
            space_and_movement(Run.open(output, settings.encoder), update) if ranks.leads else None
        )
        return summary | ranks.exchange(told)[0]


def _second_stage(
    graph: Graph, preset: Preset, output: Path, ranks: Ranks, settings: TrainSettings
) -> None:
    def train_fold(fold: Graph, folder: Path, changes: dict[str, Any]) -> None:
        plain = replace(settings, steps=None, time_limit=None, decoder="dot")
        train_run(fold, folder, plain, changes=changes)

    if settings.init_from is None:
        train_pair_decoder(graph, preset, output, ranks, settings.encoder, train_fold)
    elif ranks.leads and not (run := Run.open(output)).has_ranker():  # carried over, but damaged
        run.checkpoints.write(RANKER, Run.open(settings.init_from).ranker())


def check_settings(settings: TrainSettings) -> None:
    """Raise what `train_run` would refuse on any graph."""
    PRESETS[settings.preset].check(settings)
    choose_device(_device_name(settings))


def check_trainable(graph: Graph, output: Path, settings: TrainSettings, overwrite: bool) -> Preset:
    """Raise what `train_run` would refuse, and change nothing."""
    run = None if overwrite else Run.find(output)
    preset, _ = _choose_preset(graph, settings, run, output, 1, updating(graph, settings))
    place(Needs.of(preset, graph), choose_device(_device_name(settings)), settings.sampler)
    return preset


def _device_name(settings: TrainSettings) -> str:
    return device_with(find_encoder(settings.encoder), settings.device)


def _asked(settings: TrainSettings) -> dict[str, Any]:
    asked = {name: value for name, value in asdict(settings).items() if name not in _FREE_TO_CHANGE}
    encoder, earlier = find_encoder(settings.encoder), settings.init_from
    asked["encoder"] = encoder and encoder.__name__
    return asked | {"init_from": earlier and Path(earlier).resolve().name}


def _choose_preset(
    graph: Graph,
    settings: TrainSettings,
    run: Run | None,
    output: Path,
    ranks: int,
    update: Callable[[], Update],
) -> tuple[Preset, Transform | None]:
    """The run's own preset if it is being continued, else a new one."""
    mend = "choose another output, or give --overwrite to train again"
    if run and not graph.is_known_by(run.manifest["graph"]["hash"]):
        raise UserError(f"{output} was trained on another graph than {graph.path}; {mend}")
    asked, encoder = _asked(settings), find_encoder(settings.encoder)
    if run:
        run.check_unedited(encoder, training=True)
    before = run.manifest["asked"] if run else asked
    changed = [name for name in asked if given_value(before.get(name)) != given_value(asked[name])]
    if run and not changed:
        return run.preset, run.transform
    if run and changed == ["decoder"] and not (settings.init_from or run.has_ranker()):
        resolve(settings, Shape.of(graph, run.transform))  # which may refuse it
        return replace(run.preset, decoder=settings.decoder), run.transform

    if settings.init_from is None:
        transform, shape = graph.transform, Shape.of(graph, graph.transform, ranks)
        preset = resolve(settings, with_timing(shape, graph, settings))
    else:
        earlier = update().earlier
        if earlier.path.resolve() == output.resolve():
            raise UserError("--init-from names the output; write the new run to another folder")
        check_compatible(earlier, graph)
        # If these are damaged, it fails before the output is touched.
        earlier.weights(update().weights)
        _ = earlier.graph, earlier.preset.decoder == "pair" and earlier.ranker()
        transform = earlier.transform
        preset = continued(settings, Shape.of(graph, transform, ranks), earlier.preset)
        preset = update().planned(preset, ranks)
    if run and (preset != run.preset or "init_from" in changed):
        was = {name: value for name, value in before.items() if given_value(value) is not None}
        differences = (f"{flag(name)} was {was.get(name, 'not given')}" for name in changed)
        raise UserError(f"{output} has other settings ({', '.join(differences)}); {mend}")
    return preset, transform


def _trainer(
    graph: Graph, preset: Preset, transform: Transform | None, ranks: Ranks, settings: TrainSettings
) -> Trainer:
    needs = Needs.of(preset, graph, ranks.world)
    homes = place(needs, ranks.device, settings.sampler)
    log.info(preset.describe())
    if graph.timed:
        log.info(describe_timing(preset))
    memory = gibibytes(needs.on_host(ranks.world))
    log.info(f"{ranks.world} rank(s) on {ranks.device.type}; about {memory} of memory")
    if settings.device == "auto" and ranks.device == CPU and torch.cuda.is_available():
        log.warning("no GPU is used: that needs one for each rank, and for --encoder DGL with CUDA")
    encoder, sampler = find_encoder(settings.encoder), settings.sampler
    trainer = Trainer(
        graph, preset, ranks, transform=transform, sampler=sampler, homes=homes, encoder=encoder
    )
    if ranks.device != CPU:
        _say_where(trainer, sampler)
    return trainer


def _say_where(trainer: Trainer, sampler: str) -> None:
    places = {CPU: "the host", trainer.ranks.device: "the GPU"}
    table = f", and the table on {places[trainer.homes.table]}" if trainer.table else ""
    log.info(f"the graph is on {places[trainer.homes.graph]}{table}")
    if trainer.homes.graph == CPU:
        why = "as --sampler dgl asks" if sampler == "dgl" else "since the GPU lacks the room"
        log.info(f"the host draws each batch ahead, into pinned memory, {why}")
    if trainer.replays:
        log.info("each step is one CUDA graph")
    elif wants_cuda_graph():
        log.warning("no CUDA graph: that needs one rank, the graph on the GPU, and no --encoder")


def _resumed_or_begun(
    trainer: Trainer,
    run: Run | None,
    checkpoints: JointCheckpoints,
    settings: TrainSettings,
    callback: Callback | None,
    deadline: Deadline,
    update: Callable[[], Update],
) -> Loop:
    spent_before = deadline.spent
    mend_controls(trainer, checkpoints, carried=settings.init_from is not None)
    stored, lost_best = restore(trainer, checkpoints)
    if run:
        run.rewind(stored.step if stored else -1)
        trainer.inherited = run.inherited if stored else None
    trainer.ranks.meet()  # no rank writes while rank 0 clears away
    if stored is None:
        _begin(trainer, run, checkpoints, settings, deadline, update)
    else:
        deadline.spend(stored.seconds)
    if trainer.ranks.exchange(trainer.inherited is not None)[0] and not run:
        trainer.inherited = Run.open(checkpoints.run, settings.encoder).inherited
    progress = stored or Progress(seconds=deadline.spent - spent_before)
    if settings.steps is not None and settings.steps < progress.step:
        raise UserError(
            f"--steps {settings.steps} is fewer than the {progress.step:,} already taken; choose "
            "another output, or give --overwrite to train again"
        )
    progress.stopped &= settings.steps == progress.asked_steps
    pacing = settings.steps, settings.checkpoint_every, callback, deadline
    loop = Loop(trainer, run, checkpoints, progress, *pacing)
    progress.finished &= loop.is_done
    if lost_best:
        log.warning(
            f"the best step, {progress.kept_step:,}, is lost, so step {progress.step:,} takes its "
            "place; --overwrite would train it again"
        )
        loop.keep_this_step()
    elif stored and not progress.finished:
        revalidate(trainer, checkpoints, progress)
    pair = trainer.preset.decoder == "pair"
    if not stored:
        loop.begin()
    elif progress.finished and pair and run and not run.has_ranker(progress.kept_step):
        log.info("the encoder is finished; going on with the pair decoder")
    elif progress.finished:
        more = "a longer --time-limit" if progress.timed_out_at else "a larger --steps"
        log.info(f"this run is already finished; {more} trains it further")
    else:
        log.info(f"resuming from step {progress.step:,}")
    return loop


def _begin(
    trainer: Trainer,
    run: Run | None,
    checkpoints: JointCheckpoints,
    settings: TrainSettings,
    deadline: Deadline,
    update: Callable[[], Update],
) -> None:
    if settings.init_from is None:
        if rounds := initialise(trainer, checkpoints, deadline).cut_to:
            # So that a fold, or a step 0 that is made again, starts alike.
            cut: dict[str, Any] = {"smoothing": rounds}
            trainer.preset = replace(trainer.preset, **cut)
            if run:
                run.set_preset(trainer.preset)
    else:
        weights = {}
        if run:
            weights, trainer.inherited = update().hand_on(run), update().lineage.inherited
        if trainer.ranks.world > 1:  # each reads its own shard
            if run:
                run.checkpoints.write(START, weights)
            trainer.ranks.meet()
            weights = checkpoints.read(START)[0]
        load_into(trainer.weights(), weights)
    if run:
        run.begin(trainer.graph, trainer.inherited)
