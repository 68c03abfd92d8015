"""The loop of `fit`: steps, and what falls due between them."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jnd.training._data.batches import Arrays
from jnd.training._data.feed import Feed, SampleFeed
from jnd.training._data.trees import FlatBatch
from jnd.training._diagnosis import check_all_labels
from jnd.training._history import History
from jnd.training._inference.evaluate import Evaluator
from jnd.training._loop.bar import Bar
from jnd.training._loop.changes import Changes
from jnd.training._loop.health import Health
from jnd.training._loop.hooks import Hooks
from jnd.training._loop.recompiling import ShapeWatch
from jnd.training._loop.rescue import attach_result
from jnd.training._loop.signals import Signals
from jnd.training._loop.steppers import Stepper
from jnd.training._processes import from_each, local
from jnd.training._progress import Progress
from jnd.training._sharding import Sharding, donatable
from jnd.training._state import TrainState, model_of
from jnd.training._state_tree import masters_of
from jnd.training._steps.over_all import Outputs
from jnd.training._steps.schedule_free import at_evaluation_point, model_to_score
from jnd.training._steps.scores import Means, Scores

if TYPE_CHECKING:
    from jnd.training._checkpoints.saver import Saver

# Scores are fetched from the device after about this many seconds, or at most this many steps.
_READ_SECONDS, _READ_STEPS = 0.05, 100
# An epoch of unknown length may never end, so it makes an entry after this many steps.
LONGEST_ENTRY = 1000
# Processes tell each other of a signal after this many steps.
_SIGNAL_STEPS = 10


class LoopConfig(NamedTuple):
    """The parts of a run that do not change. `epochs` or `steps` may be infinite."""

    stepper: Stepper
    changes: Changes | None
    source: Feed
    validation: Evaluator | None
    sharding: Sharding
    hooks: Hooks
    bar: Bar
    epochs: float
    steps: float
    validate_every: int | None
    key: jax.Array
    is_augmented: bool
    logs_throughput: bool
    keeps_shards: bool


class Loop:
    """One call of `fit`. It is also the `Run` that callbacks see.

    Wherever a signal or an error can get in, the state and the progress agree once the unread
    scores have been read. So the run can be saved there, and resumes as if undisturbed.
    """

    def __init__(
        self,
        config: LoopConfig,
        state: Any,
        progress: Progress,
        saver: "Saver | None",
        signals: Signals,
    ) -> None:
        self._config, self._state, self._progress, self._saver = config, state, progress, saver
        self.step, self.scores, self.names = progress.step, dict[str, float](), list[str]()
        self._last_step = progress.first_step + config.steps
        self._signals, self._is_alone = signals, config.sharding.processes == 1
        self._unread: list[tuple[FlatBatch, Any]] = []
        self._most_unread, self._clock = 1, 0.0
        self._batches: Iterator[FlatBatch] | None = None
        self._is_stopped = self._is_save_due = False
        self._health, self._is_failing_together = Health(state, self.step), False
        self._outputs, self._shapes = self._new_outputs(), ShapeWatch()

    @property
    def state(self) -> Any:
        self._health.check(self._state, self.step)
        return self.result(donatable(self._state))

    @state.setter
    def state(self, state: Any) -> None:
        self._state = self._config.sharding.place_copy(state)

    @property
    def epoch(self) -> int:
        return self._progress.epoch + (self._progress.batches > 0)

    @property
    def history(self) -> History:
        return self._progress.history

    @property
    def first_step(self) -> int:
        return self._progress.first_step

    def stop(self) -> None:
        self._is_stopped = True

    def validated(self, model: Any) -> dict[str, float] | None:
        """The validation scores of another model, if the data can be read once more for it."""
        if (validation := self._config.validation) is None or validation.feed.is_single_use:
            return None
        return self._validation_scores(validation, self._config.sharding.place(model))

    def result(self, state: Any = None) -> Any:
        """The state as the user gets it: each process has a whole model, if it gave one."""
        state = self._state if state is None else state
        if (
            jax.process_count() > 1
            and isinstance(state, TrainState)
            and not self._config.keeps_shards
        ):
            masters = masters_of(state)
            state = state.replace(model=masters._replace(model=local(masters.model)))
        return state if self._is_alone else local(state, gather=False)

    def run(self, stack: contextlib.ExitStack) -> None:
        """Fail now if the run would fail later, and then train. `stack` ends the callbacks."""
        config, saver, first = self._config, self._saver, self.step
        stack.callback(config.bar.close)
        self._fit_last_batch()
        if saver:
            if config.stepper.criterion is not None:  # An earlier release saved the training point.
                self._state = at_evaluation_point(self._state)
            saver.begin(
                self._state, self._progress, self._first_batches, config.stepper.traced_alone
            )
        self._check_in_advance()
        with self._calling_back():
            config.hooks.start(self, stack)
        if saver:
            saver.check_memories(config.hooks.memories())
        self._signals.is_open = False
        try:
            self._train()
        except BaseException as error:
            self._signals.is_open = False
            self._rescue(error)
            raise
        if saver and self.step == first:
            saver.check_finished()

    def _fit_last_batch(self) -> None:
        """Join a last batch of one sample to the one before, if the model refuses it alone."""
        source = self._config.source
        if isinstance(source, SampleFeed) and source.ends_in_one_sample:
            try:
                self._config.stepper.names(self._state, source.sample(1))
            except ValueError:  # Any other cause comes again with the first batch.
                source.join_last_batches()

    def _check_in_advance(self) -> None:
        """Trace the steps and check the labels, which also gives the names of the scores."""
        config, progress, model = self._config, self._progress, model_of(self._state)
        validated = []
        if config.validation is not None:
            validated = [f"val_{name}" for name in config.validation.names(model)]
            check_all_labels(config.validation.criterion, model, config.validation.feed)
        names = [*progress.means.result()] or [k for k in self.history if k not in validated]
        if isinstance(config.source.dataset, Arrays):
            sample = config.source.sample()
            names = config.stepper.names(self._state, sample) or names
            if config.stepper.criterion is not None and not config.is_augmented:
                check_all_labels(config.stepper.criterion, model, config.source)
        elif not names and not self._is_over():
            sample = next(batches := self._epoch_batches())
            self._batches = itertools.chain([sample], batches)
            names = config.stepper.names(self._state, sample)
        self._later_names = ["throughput"] * config.logs_throughput + validated
        if names:
            self._set_names(names)

    def _set_names(self, trained: list[str]) -> None:
        self.names = list(dict.fromkeys(trained + self._later_names))

    def _train(self) -> None:
        self._clock = time.perf_counter()
        if self._progress.owed is not None:
            self._after_step()
        while not self._is_over():
            self._open_bar()
            if self._finish_epoch():
                self._end_epoch()
        self._read()
        self._health.check(self._state, self.step)
        # Save before adding the last, partial entry, so that a resumed run can complete it.
        self._save()
        if self._progress.owes_entry:
            self._add_entry()
        if self._saver:
            self._saver.wait()
        if self._is_alone:
            self._signals.deliver()

    def _is_over(self) -> bool:
        has_all_epochs = self._progress.epoch >= self._config.epochs
        return self._is_stopped or self.step >= self._last_step or has_all_epochs

    def _finish_epoch(self) -> bool:
        """Train on the rest of the epoch under way. False if the run is over before its end."""
        batches, self._batches = self._batches, None
        if batches is None:
            with self._interruptible():
                batches = self._epoch_batches()
        signals, stepper, unread, due = (
            self._signals,
            self._config.stepper,
            self._unread,
            self._due(),
        )
        identity = self._saver.identity if self._saver and self._progress.epoch == 0 else None
        while self.step < self._last_step and not self._is_stopped:
            # `_interruptible`, written out, since this is paid at every step.
            signals.is_open = self._is_alone
            if signals.held and self._is_alone:
                signals.deliver()
            batch = next(batches, None)
            signals.is_open = False
            if batch is None:
                return True
            # Save before the next step, so that an epoch's last step is saved with its scores.
            if self._is_save_due:
                self._save()
            if identity is not None:
                identity.note(batch, stepper.traced_alone)
            began = time.perf_counter()
            self._state, scores = stepper(self._state, batch, self.step)
            if stepper.criterion is not None:
                self._shapes.note(batch, time.perf_counter() - began)
            self.step += 1
            unread.append((batch, scores))
            if self.step == due:
                self._read()
                self._after_step()
                due = self._due()
            elif len(unread) > self._most_unread:
                self._read(leave=1)  # The devices run the latest step meanwhile.
        return False

    def _epoch_batches(self) -> Iterator[FlatBatch]:
        seed = functools.partial(self._shuffle_seed, self._progress.epoch_step)
        return self._config.source.epoch(self._progress.start, seed, self._last_step - self.step)

    def _first_batches(self, count: int) -> Iterator[FlatBatch]:
        return self._config.source.head(
            count, functools.partial(self._shuffle_seed, self.first_step)
        )

    def _shuffle_seed(self, step: int) -> Any:
        return np.asarray(_shuffle_seed(self._config.key, step))

    def _end_epoch(self) -> None:
        config = self._config
        self._read()
        has_entry = config.validate_every is None and self._progress.owes_entry
        if has_entry:
            self._add_entry()
        self._progress.end_epoch()
        if config.steps == math.inf:
            config.bar.close()
        if self._is_save_due:
            self._save()
        if not self._is_alone:
            self._deliver_together()
        if config.source.is_single_use and not self._is_over():
            done = self.step - self._progress.first_step
            raise ValueError(
                f"fit: the data ran out after {done} of {config.steps} steps, and can be read only "
                "once. Pass a function of the epoch's number that makes the batches, or epochs=1 "
                "to end with the data"
            )

    def _open_bar(self) -> None:
        config, progress = self._config, self._progress
        if config.steps == math.inf:
            title = f"epoch {progress.epoch + 1}/{config.epochs}"
            config.bar.open(title, config.source.steps, progress.batches)
        else:
            config.bar.open("steps", int(config.steps), self.step - progress.first_step)

    def _due(self) -> float:
        """The next step after which there is something to do."""
        periods = [
            *self._config.hooks.periods,
            self._config.validate_every,
            self._saver and self._saver.options.every,
            not self._is_alone and _SIGNAL_STEPS,
        ]
        multiples = (self.step + every - self.step % every for every in periods if every)
        return min([self._latest_entry(), *multiples])

    def _latest_entry(self) -> float:
        config = self._config
        may_be_endless = config.steps < math.inf and config.source.steps is None
        is_limited = may_be_endless and config.validate_every is None
        return self._progress.entry_step + LONGEST_ENTRY if is_limited else math.inf

    def _after_step(self) -> None:
        """Do what is due after the step whose scores have just been read."""
        config, saver = self._config, self._saver
        if self._progress.owed is None:
            self._progress.owed = list(self.scores.items())
        self.scores = dict(self._progress.owed)
        with self._undone_if_it_fails():
            with self._interruptible(), self._calling_back():
                config.hooks.step(self)
            every = config.validate_every
            has_entry = self.step % every == 0 if every else self.step >= self._latest_entry()
            if has_entry and self._progress.owes_entry:
                self._add_entry()
        self._progress.owed = None
        if saver and saver.options.every and self.step % saver.options.every == 0:
            self._is_save_due = True
        if has_entry and self._is_save_due:
            self._save()
        if not self._is_alone:
            self._deliver_together()

    def _add_entry(self) -> None:
        """Validate, add to the history, and tell the callbacks."""
        config, scores = self._config, self._progress.means.result() | self._outputs.scores()
        if config.validation is not None:
            self._health.check(self._state, self.step)
            with self._interruptible():
                scores |= self._validation_scores(config.validation, model_to_score(self._state))
        config.bar.update(0, lambda: scores)
        with self._undone_if_it_fails():
            by_step = config.steps < math.inf or config.validate_every is not None
            self._progress.add_entry(scores, by_step=by_step)
            self.scores, self._outputs = scores, self._new_outputs()
            with self._interruptible(), self._calling_back():
                config.hooks.scores(self)
        self._is_save_due |= bool(self._saver and self._saver.options.every is None)

    def _new_outputs(self) -> Outputs:
        metrics = dict(getattr(self._config.stepper.criterion, "metrics", ()))
        return Outputs(metrics, is_training=True, is_whole=not self._progress.owes_entry)

    def _validation_scores(self, validation: Evaluator, model: Any) -> dict[str, float]:
        return {f"val_{name}": x for name, x in validation.scores(model, self.step).items()}

    def _calling_back(self) -> contextlib.AbstractContextManager[None]:
        changes = self._config.changes
        return contextlib.nullcontext() if changes is None else changes.noticed()

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Let signals in during work that may be long, which throughput does not count."""
        self._signals.is_open = self._is_alone
        try:
            if self._is_alone:
                self._signals.deliver()
            yield
        finally:
            self._signals.is_open = False
            self._clock = time.perf_counter()

    @contextlib.contextmanager
    def _undone_if_it_fails(self) -> Iterator[None]:
        """Callbacks that are cut short all run again when the run resumes."""
        if not (hooks := self._config.hooks) or not self._saver:
            yield
            return
        before, memories = (self._state, self._progress.copy()), hooks.memories()
        try:
            yield
        except BaseException:
            self._state, self._progress = before
            hooks.remember(memories)
            raise

    def _deliver_together(self) -> None:
        """Hand on a signal that any process has had, in all of them, so that they can save."""
        signals = self._signals
        signals.held = int(from_each(np.int32(signals.held), self._config.sharding.processes).max())
        self._is_failing_together = True
        signals.deliver()
        self._is_failing_together = False

    def _read(self, leave: int = 0) -> None:
        """Count the scores of the steps taken, but for the last few."""
        config, progress, unread = self._config, self._progress, self._unread
        if (count := len(unread) - leave) <= 0:
            return
        samples = progress.samples
        for batch, scores in unread[:count]:
            terms, table, loss = config.stepper.fetch(scores, batch)
            if not math.isfinite(loss):
                self.step, self._is_failing_together = progress.step, True
                unread.clear()
                self._health.explain(loss, self._state, batch, config.stepper, progress)
            progress.means.add(terms, table)
            if isinstance(scores, Scores):
                self._outputs.add(scores.held_for, scores.held)
            progress.step += 1
            progress.batches += 1
            progress.samples += batch.rows
        del unread[:count]
        last = Means()
        last.add(terms, table)
        self.scores = last.result()
        if not self.names:
            self._set_names(list(self.scores))
        before, self._clock = self._clock, time.perf_counter()
        seconds = max(self._clock - before, 1e-9)
        if config.logs_throughput:
            self.scores["throughput"] = rate = (progress.samples - samples) / seconds
            progress.means.add([("throughput", 0)], [(rate, seconds)])
        if self._is_alone:  # Several processes must all notice a bad loss at the same step.
            self._most_unread = min(max(int(count * _READ_SECONDS / seconds), 1), _READ_STEPS)
        config.bar.update(count, self._shown_scores)

    def _shown_scores(self) -> dict[str, float]:
        """The means so far, and in a bar that spans entries the last validation too."""
        last = {k: v[-1] for k, v in self.history.items() if self.history.steps and k[:4] == "val_"}
        return self._progress.means.result() | last

    def _save(self) -> None:
        self._is_save_due = False
        if self._saver:
            self._read()
            self._health.check(self._state, self.step)
            self._saver.save(self._state, self._progress, self._config.hooks.memories())

    def _rescue(self, error: BaseException) -> None:
        """Save the state reached and put it on the error, unless it is unsound."""
        if self.step == self._progress.first_step:
            return
        can_agree = self._is_alone or self._is_failing_together
        try:
            if can_agree and not self._health.has_diverged and not self._signals.was_forced:
                self._read()
                self._health.check(self._state, self.step)
                attach_result(error, self.result(), self.history, self.step)
                if self._saver and isinstance(error, FloatingPointError):
                    self._saver.expect_mended_data()
                self._save()
            elif self._signals.was_forced:
                attach_result(error, self.result(), self.history, self.step)
            if self._saver:
                self._saver.wait()
                error.add_note(self._saver.describe())
        except Exception as other:
            error.add_note(f"The state reached could not be kept: {other}")


@jax.jit
def _shuffle_seed(key: jax.Array, step: int) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(key, step), 0))
