"""The loop of `fit`: steps, and what falls due between them."""

import contextlib
import itertools
import math
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jnd.training._data.batches import Arrays
from jnd.training._data.feed import Feed
from jnd.training._data.trees import FlatBatch
from jnd.training._diagnosis import check_all_labels
from jnd.training._evaluate import Evaluator
from jnd.training._history import History
from jnd.training._loop.bar import Bar
from jnd.training._loop.health import Health
from jnd.training._loop.hooks import Hooks
from jnd.training._loop.rescue import attach_result
from jnd.training._loop.signals import Signals
from jnd.training._loop.steppers import OwnStepper, UserStepper
from jnd.training._processes import from_each, local
from jnd.training._progress import Progress
from jnd.training._sharding import Sharding, donatable
from jnd.training._state import TrainState, model_of
from jnd.training._steps.scores import Means

if TYPE_CHECKING:
    from jnd.training._checkpoints.saver import Saver

# Scores are fetched from the device after about this many seconds, or at most this many steps.
_READ_SECONDS, _READ_STEPS = 0.05, 100
# An epoch of unknown length may never end, so it makes an entry after this many steps.
LONGEST_ENTRY = 1000
# Processes tell each other of a signal after this many steps.
_SIGNAL_STEPS = 10


class Plan(NamedTuple):
    """The parts of a run that do not change. `epochs` or `steps` may be infinite."""

    stepper: OwnStepper | UserStepper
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
        self, plan: Plan, state: Any, progress: Progress, saver: "Saver | None", signals: Signals
    ) -> None:
        self._plan, self._state, self._progress, self._saver = plan, state, progress, saver
        self.step, self.scores, self.names = progress.step, dict[str, float](), list[str]()
        self._last_step = progress.first_step + plan.steps
        self._signals, self._is_alone = signals, plan.sharding.processes == 1
        self._unread: list[tuple[FlatBatch, Any]] = []
        self._most_unread, self._clock = 1, 0.0
        self._batches: Iterator[FlatBatch] | None = None
        self._is_stopped = self._is_save_due = False
        self._health, self._is_failing_together = Health(state, self.step), False

    @property
    def state(self) -> Any:
        self._health.check(self._state, self.step)
        return self.result(donatable(self._state))

    @state.setter
    def state(self, state: Any) -> None:
        self._state = self._plan.sharding.place_copy(state)

    @property
    def epoch(self) -> int:
        return self._progress.epoch + (self._progress.batches > 0)

    @property
    def history(self) -> History:
        return self._progress.history

    def stop(self) -> None:
        self._is_stopped = True

    def result(self, state: Any = None) -> Any:
        """The state as the user gets it: each process has a whole model, if it gave one."""
        state = self._state if state is None else state
        if (
            jax.process_count() > 1
            and isinstance(state, TrainState)
            and not self._plan.keeps_shards
        ):
            state = state.replace(model=local(state.model))
        return state if self._is_alone else local(state, gather=False)

    def run(self, stack: contextlib.ExitStack) -> None:
        """Fail now if the run would fail later, and then train. `stack` ends the callbacks."""
        plan, saver, first = self._plan, self._saver, self.step
        stack.callback(plan.bar.close)
        self._check_in_advance()
        plan.hooks.start(self, stack)
        if saver:
            saver.check_memories(plan.hooks.memories())
            if not self._is_over():
                saver.warn_of_another_run(is_finished=False)
        self._signals.is_open = False
        try:
            self._train()
        except BaseException as error:
            self._signals.is_open = False
            self._rescue(error)
            raise
        if saver and self.step == first:
            saver.warn_of_another_run(is_finished=True)

    def _check_in_advance(self) -> None:
        """Trace the steps and check the labels, which also gives the names of the scores."""
        plan, progress, model = self._plan, self._progress, model_of(self._state)
        validated = []
        if plan.validation is not None:
            validated = [f"val_{name}" for name in plan.validation.names(model)]
            check_all_labels(plan.validation.goal, model, plan.validation.feed)
        names = [*progress.means.result()] or [k for k in self.history if k not in validated]
        if isinstance(plan.source.dataset, Arrays):
            sample = plan.source.sample()
            names = plan.stepper.names(self._state, sample) or names
            if plan.stepper.goal is not None and not plan.is_augmented:
                check_all_labels(plan.stepper.goal, model, plan.source)
            if self._saver:
                self._saver.note_program(plan.stepper.program(self._state, sample))
        elif not names and not self._is_over():
            sample = next(batches := self._epoch_batches())
            self._batches = itertools.chain([sample], batches)
            names = plan.stepper.names(self._state, sample)
        self._later_names = ["throughput"] * plan.logs_throughput + validated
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
        has_all_epochs = self._progress.epoch >= self._plan.epochs
        return self._is_stopped or self.step >= self._last_step or has_all_epochs

    def _finish_epoch(self) -> bool:
        """Train on the rest of the epoch under way. False if the run is over before its end."""
        batches, self._batches = self._batches, None
        if batches is None:
            with self._interruptible():
                batches = self._epoch_batches()
        signals, stepper, unread, due = self._signals, self._plan.stepper, self._unread, self._due()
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
            try:
                self._state, scores = stepper(self._state, batch, self.step)
            except ValueError as error:
                if not (batch.is_leftover and stepper.goal):
                    raise
                self._leave_out(error)
                continue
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
        def shuffle_seed() -> Any:
            return np.asarray(_shuffle_seed(self._plan.key, self._progress.epoch_step))

        wanted = self._last_step - self.step
        return self._plan.source.epoch(self._progress.start, shuffle_seed, wanted)

    def _leave_out(self, error: ValueError) -> None:
        warnings.warn(
            f"fit: a batch of one sample is left out, since the model refuses it ({error})",
            stacklevel=7,
        )
        self._read()
        self._progress.batches += 1
        self._progress.samples += 1
        self._plan.bar.update(self._plan.steps == math.inf, dict)

    def _end_epoch(self) -> None:
        plan = self._plan
        self._read()
        has_entry = plan.validate_every is None and self._progress.owes_entry
        if has_entry:
            self._add_entry()
        self._progress.end_epoch()
        if plan.steps == math.inf:
            plan.bar.close()
        if self._is_save_due:
            self._save()
        if not self._is_alone:
            self._deliver_together()
        if plan.source.is_single_use and not self._is_over():
            done = self.step - self._progress.first_step
            message = f"fit: the data ran out after {done} of {plan.steps} steps, so the run ends"
            warnings.warn(message, stacklevel=6)
            self.stop()

    def _open_bar(self) -> None:
        plan, progress = self._plan, self._progress
        if plan.steps == math.inf:
            title = f"epoch {progress.epoch + 1}/{plan.epochs}"
            plan.bar.open(title, plan.source.steps, progress.batches)
        else:
            plan.bar.open("steps", int(plan.steps), self.step - progress.first_step)

    def _due(self) -> float:
        """The next step after which there is something to do."""
        periods = [
            *self._plan.hooks.periods,
            self._plan.validate_every,
            self._saver and self._saver.options.every,
            not self._is_alone and _SIGNAL_STEPS,
        ]
        multiples = (self.step + every - self.step % every for every in periods if every)
        return min([self._latest_entry(), *multiples])

    def _latest_entry(self) -> float:
        plan = self._plan
        may_be_endless = plan.steps < math.inf and plan.source.steps is None
        is_limited = may_be_endless and plan.validate_every is None
        return self._progress.entry_step + LONGEST_ENTRY if is_limited else math.inf

    def _after_step(self) -> None:
        """Do what is due after the step whose scores have just been read."""
        plan, saver = self._plan, self._saver
        if self._progress.owed is None:
            self._progress.owed = list(self.scores.items())
        self.scores = dict(self._progress.owed)
        with self._undone_if_it_fails():
            with self._interruptible():
                plan.hooks.step(self)
            every = plan.validate_every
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
        plan, scores = self._plan, self._progress.means.result()
        if plan.validation is not None:
            self._health.check(self._state, self.step)
            with self._interruptible():
                validated = plan.validation.scores(model_of(self._state))
            scores |= {f"val_{name}": value for name, value in validated.items()}
        plan.bar.update(0, lambda: scores)
        with self._undone_if_it_fails():
            by_step = plan.steps < math.inf or plan.validate_every is not None
            self._progress.add_entry(scores, by_step=by_step)
            self.scores = scores
            with self._interruptible():
                plan.hooks.scores(self)
        self._is_save_due |= bool(self._saver and self._saver.options.every is None)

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
        if not (hooks := self._plan.hooks) or not self._saver:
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
        signals.held = int(from_each(np.int32(signals.held), self._plan.sharding.processes).max())
        self._is_failing_together = True
        signals.deliver()
        self._is_failing_together = False

    def _read(self, leave: int = 0) -> None:
        """Count the scores of the steps taken, but for the last few."""
        plan, progress, unread = self._plan, self._progress, self._unread
        if (count := len(unread) - leave) <= 0:
            return
        samples = progress.samples
        for batch, scores in unread[:count]:
            terms, table, loss = plan.stepper.fetch(scores, batch)
            if not math.isfinite(loss):
                self.step, self._is_failing_together = progress.step, True
                unread.clear()
                self._health.explain(loss, self._state, batch, plan.stepper.goal, progress)
            progress.means.add(terms, table)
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
        if plan.logs_throughput:
            self.scores["throughput"] = rate = (progress.samples - samples) / seconds
            progress.means.add([("throughput", 0)], [(rate, seconds)])
        if self._is_alone:  # Several processes must all notice a bad loss at the same step.
            self._most_unread = min(max(int(count * _READ_SECONDS / seconds), 1), _READ_STEPS)
        plan.bar.update(count, self._shown_scores)

    def _shown_scores(self) -> dict[str, float]:
        """The means so far, and in a bar that spans entries the last validation too."""
        last = {k: v[-1] for k, v in self.history.items() if self.history.steps and k[:4] == "val_"}
        return self._progress.means.result() | last

    def _save(self) -> None:
        self._is_save_due = False
        if self._saver:
            self._read()
            self._health.check(self._state, self.step)
            self._saver.save(self._state, self._progress, self._plan.hooks.memories())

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
