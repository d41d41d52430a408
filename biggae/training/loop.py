"""The training loop: load, step, validate, save."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict

import torch
from torch import Tensor

from biggae.console import progress as progress_bar
from biggae.errors import BiggaeError, Interrupted
from biggae.kernels import kernel_threads, spare_like
from biggae.models.presets.base import Schedule
from biggae.runs.checkpoints import Progress, Tensors, state_name, weights_name
from biggae.runs.folder import Run
from biggae.training.saving import JointCheckpoints
from biggae.training.stopping import CheckpointClock, stop_signals
from biggae.training.trainer import Trainer
from biggae.training.validation import FIGURES, Validation

SYNC_EVERY = 10  # steps between looks at the loss, the clock and signals
REAL_GAIN = 0.0005

Callback = Callable[[dict[str, float]], bool | None]  # gets a row of metrics; True stops training


class Loop:
    """Only rank 0 has a `run`, whose log it writes. It tells the others when to stop."""

    def __init__(
        self,
        trainer: Trainer,
        run: Run | None,
        checkpoints: JointCheckpoints,
        progress: Progress,
        steps: int | None,
        checkpoint_every: int | None = None,
        callback: Callback | None = None,
    ) -> None:
        self.trainer, self.preset, self.run, self.progress = trainer, trainer.preset, run, progress
        self._steps, self._checkpoint_every = steps, checkpoint_every
        self._checkpoints, self._callback = checkpoints, callback
        self._losses: list[Tensor] = []
        self._best: Tensors = {}
        self._best_is_saved = True
        self._began = time.monotonic() - progress.seconds
        self.clock = CheckpointClock()

    def begin(self) -> None:
        """Validate and store the untrained model."""
        self._validate()
        self._checkpoint()

    def keep_this_step(self) -> None:
        """In place of a best step whose weights are lost."""
        progress, trainer = self.progress, self.trainer
        found = trainer.validate(trainer.model, trainer.table, progress.untrained_auc)
        progress.kept_step, progress.kept = progress.step, found.figures
        self._checkpoints.write(
            weights_name(progress.step), trainer.weights(), {"step": progress.step}
        )
        self._checkpoint()

    def train(self) -> None:
        progress, preset = self.progress, self.preset
        batches = self.trainer.batches(progress.step)
        total = preset.step_budget if self._steps is None else self._steps
        with (
            kernel_threads(preset.encoder is None),  # a user's layers are torch's to run
            closing(batches),
            stop_signals() as signals,
            progress_bar("train", total, "steps", progress.step) as meter,
        ):
            while not is_done(progress, preset, self._steps):
                progress.step += 1
                self._losses.append(self.trainer.step(*next(batches), progress.step))
                meter.update()
                validate = preset.validates_at(progress.step)
                save = progress.step % (self._checkpoint_every or math.inf) == 0
                sync = progress.step % SYNC_EVERY == 0 or progress.step == total
                if not (validate or save or sync):
                    continue
                stop, overdue = self._sync(signals)
                if validate:
                    meter.set_postfix(self._validate(), refresh=False)
                if is_done(progress, preset, self._steps):
                    break
                if save or stop or overdue:
                    self._checkpoint()
                if stop:
                    raise Interrupted(
                        f"stopped at step {progress.step:,}, after a checkpoint; run the same "
                        "command to go on",
                        stop,
                    )
            self._checkpoint()

    def _sync(self, signals: list[int]) -> tuple[int, bool]:
        """Read the losses, and agree on whether to stop and whether a checkpoint is overdue."""
        loss = float(torch.stack(self._losses).double().sum())
        report = [loss, max(signals, default=0), self.clock.overdue]
        reports = torch.stack(self.trainer.ranks.gather(torch.tensor(report, dtype=torch.float64)))
        self.progress.loss_sum += float(reports[:, 0].mean())
        self.progress.loss_steps += len(self._losses)
        self._losses.clear()
        if not math.isfinite(self.progress.loss_sum):
            raise self._diverged("the loss is")
        return int(reports[:, 1].max()), bool(reports[0, 2])

    def _diverged(self, what: str) -> BiggaeError:
        return BiggaeError(
            f"{what} not finite by step {self.progress.step:,}; the last good checkpoint is kept. "
            "Lower --lr or rescale the features, and train again with --overwrite"
        )

    def _validate(self) -> dict[str, float]:
        """Log a row of metrics, and note a new best."""
        progress, trainer, row = self.progress, self.trainer, {}
        if progress.loss_steps:
            row["loss"] = progress.loss_sum / progress.loss_steps
        progress.loss_sum, progress.loss_steps = 0.0, 0
        if trainer.validates:
            found = trainer.validate(trainer.model, trainer.table, progress.untrained_auc)
            if progress.step == 0:
                progress.untrained_auc = found.auc or 0
            figures = found.figures
            row |= {f"val_{key}": figures[key] for key in FIGURES if key in figures}
            count_staleness(progress, found.quality, self.preset.validate_every)
            if self._keeps_best and self._is_best(found, trainer.validation_noise):
                progress.kept_step = progress.step
                progress.kept = figures
                self._remember_best()
        if self.run:
            logged = {"step": progress.step, **row, "seconds": round(self._seconds(), 3)}
            self.run.log(logged)
            progress.stopped = bool(self._callback and self._callback(logged))
        progress.stopped = trainer.ranks.exchange(progress.stopped)[0]
        return row

    def _is_best(self, found: Validation, noise: float) -> bool:
        """The best of many looks is partly luck, so the untrained model yields to a clear gain."""
        margin = noise if self.progress.kept_step == 0 else 0
        return found.quality > self.progress.kept.get("quality", -math.inf) + margin

    @property
    def _keeps_best(self) -> bool:
        return self.preset.patience > 0 and self.trainer.validates

    def _remember_best(self) -> None:
        if self.progress.step > 0:  # step 0 goes to disk at once
            for name, tensor in self.trainer.weights().items():
                if name not in self._best:
                    self._best[name] = spare_like(tensor, self._checkpoints.scratch)
                self._best[name].copy_(tensor)
            self._best_is_saved = False

    def _checkpoint(self) -> None:
        self.progress.finished = is_done(self.progress, self.preset, self._steps)
        with self.clock.saving():
            self._save(self._checkpoints)
            self.trainer.ranks.exchange(None)  # no rank leaves before the checkpoint is safe

    def _save(self, checkpoints: JointCheckpoints) -> None:
        progress, weights = self.progress, self.trainer.weights()
        finite = all(tensor.sum().isfinite() for tensor in weights.values())
        if not all(self.trainer.ranks.exchange(finite)):
            raise self._diverged("the weights are")
        if not self._keeps_best:
            progress.kept_step = progress.step
        step, kept = progress.step, progress.kept_step
        if not self._best_is_saved and kept != step:
            checkpoints.write(weights_name(kept), self._best, {"step": kept})
        if step not in checkpoints.steps():
            checkpoints.write(weights_name(step), weights, {"step": step})
        progress.seconds, progress.asked_steps = self._seconds(), self._steps
        checkpoints.write(state_name(step), self.trainer.optimiser_state(), asdict(progress))
        if self.run:
            checkpoints.files.prune()
        self._best_is_saved = True

    def _seconds(self) -> float:
        return time.monotonic() - self._began


def count_staleness(progress: Progress, quality: float, validate_every: int) -> None:
    # The first steps can spoil a smoothed table for a while, so a climb back is waited for.
    recovering = progress.kept_step == 0 and quality > progress.latest + REAL_GAIN
    progress.latest = quality
    if progress.bar is None or quality > progress.bar + REAL_GAIN:
        progress.stale, progress.bar = 0, quality
    elif not recovering and progress.step % validate_every == 0:  # extra early looks cost nothing
        progress.stale += 1


def is_done(progress: Progress, schedule: Schedule, steps: int | None) -> bool:
    if progress.stopped:
        return True
    if steps is not None:
        return progress.step >= steps
    return progress.step >= schedule.step_budget or 0 < schedule.patience <= progress.stale
