"""The training loop: load, step, validate, save."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict

import torch
from torch import Tensor

from biggae.console import log
from biggae.console import progress as progress_bar
from biggae.errors import BiggaeError, Interrupted
from biggae.kernels import spare_like
from biggae.runs.checkpoints import Progress, Tensors, state_name, weights_name
from biggae.runs.folder import Run
from biggae.training.deadline import Deadline, in_words
from biggae.training.saving import JointCheckpoints
from biggae.training.stopping import CheckpointClock, stop_signals
from biggae.training.trainer import Trainer
from biggae.training.validation import FIGURES, Validation

SYNC_EVERY = 10  # steps between looks at the loss, the clock and signals
FORECAST_AFTER = 5  # steps, of which the first loads the kernels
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
        deadline: Deadline | None = None,
    ) -> None:
        self.trainer, self.preset, self.run, self.progress = trainer, trainer.preset, run, progress
        self._steps, self._checkpoint_every = steps, checkpoint_every
        self._checkpoints, self._callback = checkpoints, callback
        self._losses: list[Tensor] = []
        self._best: Tensors = {}
        self._best_is_saved = True
        self._began = time.monotonic() - progress.seconds
        self.clock, self._deadline = CheckpointClock(), deadline or Deadline()
        self._step_seconds = deque[float](maxlen=SYNC_EVERY)
        self._look_seconds = self._steps_in_a_pass = 0.0

    def begin(self) -> None:
        """Validate and store the untrained model."""
        row = self._validate()
        self.progress.controls = {}
        if self.preset.for_links and "val_ndcg" in row:
            paths = self.trainer.ndcg_of_paths() if self._keeps_best else {}
            self.progress.controls = {"start": row["val_ndcg"]} | paths
        self._checkpoint()

    def keep_this_step(self) -> None:
        """In place of a best step whose weights are lost."""
        progress, trainer = self.progress, self.trainer
        found = trainer.validate(trainer.model, trainer.table, progress.untrained)
        progress.kept_step, progress.kept = progress.step, found.figures
        self._checkpoints.write(
            weights_name(progress.step), trainer.weights(), {"step": progress.step}
        )
        self._checkpoint()

    @property
    def last_step(self) -> float:
        """Under --time-limit, time takes the budget's place, if validation can end it sooner."""
        if self._steps is not None:
            return self._steps
        unbounded = self._deadline.limit < math.inf and self._keeps_best
        return math.inf if unbounded else self.preset.step_budget

    @property
    def is_done(self) -> bool:
        progress, limit = self.progress, self._deadline.limit
        is_stale = self._steps is None and 0 < self.preset.patience <= progress.stale
        timed_out = max(progress.timed_out_at, progress.finished * progress.seconds) >= limit
        return progress.stopped or timed_out or is_stale or progress.step >= self.last_step

    def train(self) -> None:
        progress, preset, last = self.progress, self.preset, self.last_step
        steps, first = self.trainer.steps(progress.step), progress.step
        with (
            self.trainer.threads(),
            closing(steps),
            stop_signals() as signals,
            progress_bar("train", int(last) if last < math.inf else None, "steps", first) as meter,
        ):
            while not self.is_done:
                self._step(steps)
                meter.update()
                if progress.step == first + FORECAST_AFTER:
                    self._forecast()
                validate = preset.validates_at(progress.step)
                save = progress.step % (self._checkpoint_every or math.inf) == 0
                sync = progress.step % SYNC_EVERY == 0 or progress.step == last
                if not (validate or save or sync):
                    continue
                stop, overdue, is_late = self._sync(signals)
                is_late &= progress.step < last
                progress.timed_out_at = self._deadline.limit if is_late else 0.0
                if validate or is_late:
                    meter.set_postfix(self._validate(), refresh=False)
                if self.is_done:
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

    def _step(self, steps: Iterator[Tensor]) -> None:
        started = time.monotonic()
        self._losses.append(next(steps))
        self.progress.step += 1
        self._step_seconds.append(time.monotonic() - started)
        self._steps_in_a_pass = self.trainer.graph.num_nodes / self.trainer.seeds_per_step

    def _summed_loss(self) -> float:
        """A GPU lags behind the host. The wait for it is part of these steps' time."""
        started, count = time.monotonic(), len(self._losses)
        loss = float(torch.stack(self._losses).double().sum())
        for place in range(-count, 0):
            self._step_seconds[place] += (time.monotonic() - started) / count
        return loss

    def _seconds_left(self) -> float:
        """For steps, if a last look and a checkpoint of the best step and the last must follow."""
        pass_seconds = self._steps_in_a_pass * statistics.median(self._step_seconds)
        return self._deadline.left(pass_seconds) - self._look_seconds - 2 * self.clock.latest

    def _forecast(self) -> None:
        self._summed_loss()
        each = statistics.median(self._step_seconds)
        each += self._look_seconds / self.preset.validate_every
        steps = min(self.last_step - self.progress.step, max(0, self._seconds_left()) / each)
        log.info(
            f"training should take about {in_words(steps * each)} more, for "
            f"{self.progress.step + steps:,.0f} steps"
            + ", or less if validation levels off"
            * (self._keeps_best and self._steps is None)
        )

    def _sync(self, signals: list[int]) -> tuple[int, bool, bool]:
        """Read the losses. Agree on a signal, an overdue checkpoint, and whether time is up."""
        loss = self._summed_loss()
        is_late = self._seconds_left() < SYNC_EVERY * statistics.median(self._step_seconds)
        report = [loss, max(signals, default=0), self.clock.overdue, is_late]
        reports = torch.stack(self.trainer.ranks.gather(torch.tensor(report, dtype=torch.float64)))
        self.progress.loss_sum += float(reports[:, 0].mean())
        self.progress.loss_steps += len(self._losses)
        self._losses.clear()
        if not math.isfinite(self.progress.loss_sum):
            raise self._diverged("the loss is")
        return int(reports[:, 1].max()), bool(reports[0, 2]), bool(reports[0, 3])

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
            started = time.monotonic()
            found = trainer.validate(trainer.model, trainer.table, progress.untrained)
            self._look_seconds = time.monotonic() - started
            if progress.step == 0:
                progress.untrained_auc = found.auc or 0
                progress.untrained_direction = found.auc_direction or 0
            figures = found.figures
            row |= {f"val_{key}": figures[key] for key in FIGURES if key in figures}
            budget = self.preset.step_budget if self._deadline.limit == math.inf else math.inf
            count_staleness(progress, found.quality, self.preset.validate_every, budget)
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
        self.progress.finished = self.is_done
        with self.clock.saving():
            self._save(self._checkpoints)
            self.trainer.ranks.meet()  # no rank leaves before the checkpoint is safe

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


def count_staleness(progress: Progress, quality: float, validate_every: int, budget: float) -> None:
    # The first steps can spoil a smoothed table for a while, so a climb back is waited for, if at
    # its pace it would arrive within the budget.
    climb, looks = quality - progress.latest, (budget - progress.step) / validate_every
    arrives = quality + climb * looks > (progress.bar or 0)
    recovering = progress.kept_step == 0 and climb > REAL_GAIN and arrives
    progress.latest = quality
    if progress.bar is None or quality > progress.bar + REAL_GAIN:
        progress.stale, progress.bar = 0, quality
    elif not recovering and progress.step % validate_every == 0:  # extra early looks cost nothing
        progress.stale += 1
