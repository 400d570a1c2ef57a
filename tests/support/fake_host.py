"""A host for `TrainingRun` with verl's loop and no verl. Its weights are the list of the batches that it has learnt.

Whatever would hang, run out of memory or be silently wrong on a real host is noted in `violations`.
"""

import json
import zipfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count

from verl_opd.objectives.logged import LoggedSums
from verl_opd.runs.checkpoints import TRACKER_FILE
from verl_opd.runs.folder import PositionKL, Sample
from verl_opd.runs.learning import Updates
from verl_opd.services.service import Status
from verl_opd.training.host import Host, RowCounts
from verl_opd.training.reports import AgentReport
from verl_opd.training.run import TrainingRun

TOKENS_OF_A_ROW = 3
_OF_RANKS = ("score", "compare", "old pass", "reference pass", "update", "save weights")
_uids = count()


class Killed(BaseException):
    pass


@dataclass
class Row:
    uid: str
    prompt: int
    is_given: bool = False
    version: int | None = None  # of the weights that answered; None until it is finished
    is_scored: bool = False
    horizon: int | None = None


class FakeHost:
    def __init__(self, spec, loop_spec, keys, react, prompts):
        """`keys` are those under `trainer`. `react` is called at each event, before it takes effect."""
        self.spec, self.loop_spec, self.keys, self.react = spec, loop_spec, keys, react
        self.training_prompts, self.validation_prompts, self.tokenizer = prompts, 2, None
        self.scheduled_steps = self.keys.total_training_steps
        self.last_step = min(self.scheduled_steps, prompts // self.loop_spec.batch_size * self.keys.total_epochs)
        self.step = self.batch_in_step = self.position = self.steps_done = 0
        self.weights, self.queue, self.updates = [], [], Updates()
        self.is_awake, self.version, self.has_taken_a_batch = False, None, False
        self.events, self.violations, self.logged, self.infos, self.staleness = [], [], {}, [], []
        # What a test may change.
        self.signal, self.outcome, self.broken_teachers = None, Updates(applied=1), {}
        self.ranks_hang = self.server_hangs = self.is_listening = self.rewards_are_equal = False
        self.silence, self.failures, self.warnings, self.validation_score = 0.0, Counter(), [], lambda step: step
        self.horizons, self.answer_metrics = {}, lambda step: {}
        self.run = TrainingRun(spec, self.loop_spec, Host(self, self, self, self))

    def event(self, name):
        self.events.append(name)
        if name in _OF_RANKS or name in ("take updates", "send"):
            self.require(not self.ranks_hang, f"{name} would wait for a rank for ever")
        if name in _OF_RANKS and not self.loop_spec.has_separate_engines:
            self.require(not self.is_awake, f"{name} has no memory while the rollout engines are awake")
        self.react(self, name)

    def require(self, holds, text):
        if not holds:
            self.violations.append(f"Step {self.step}: {text}")
            raise Killed(text)

    # verl's loop, with the forwarding of `integration.driver.trainer`.

    def launch(self):
        self.run.start([])
        self.wake(self.step)
        self.run.fit(self._fit)

    def _fit(self):
        run, keys = self.run, self.keys
        if keys.val_before_train:
            self.logged[self.step] = run.validate(self._validate)
            if keys.val_only:
                return
        self.step += 1
        if self.queue:
            self._dispatch(self.queue)
        run.training_begins()
        while self.step <= self.last_step:
            is_last, metrics = self.step == self.last_step, {}
            run.step_begins()
            run.step(metrics, partial(self._step, metrics))
            if keys.save_freq > 0 and (is_last or self.step % keys.save_freq == 0):
                run.save()
            run.step_ends(partial(self.wake, self.step))
            if keys.test_freq > 0 and (is_last or self.step % keys.test_freq == 0):
                metrics |= run.validate(self._validate)
            self.event("metrics")
            metrics |= {"critic/score/mean": -1.0, "response_length/mean": TOKENS_OF_A_ROW}
            run.logging(metrics)
            self.event("log")
            self.logged[self.step] = metrics
            self.step += 1

    def _step(self, metrics):
        run, updater, rows = self.run, self.run.updater, []
        run.send_batch()
        for number in range(self.loop_spec.batches_per_step):
            self.batch_in_step = number
            size = self.loop_spec.batch_size // self.loop_spec.batches_per_step
            batch = run.sample(partial(self._take, self.queue, size))
            run.sampled(self.rest)
            batch = run.share_out(batch, partial(self._pass, "balance"))
            needs_reference = updater.needs_reference
            batch = updater.old_log_probs(batch, partial(self._pass, "old pass"), partial(self._pass, "bypass"))
            if needs_reference:
                self._pass("reference pass", batch)
            self.event("advantages")
            updater.note_advantages(self.rewards_are_equal)
            rows += updater.update(metrics, partial(self._update, batch, metrics))
        self.steps_done, self.has_taken_a_batch = self.step, False
        return rows

    def _validate(self):
        rows = [Row(f"v{next(_uids)}", prompt) for prompt in range(self.validation_prompts)]
        if self.spec.given:
            self.run.dispatch_validation()
        self.event("dispatch validation")
        batch = self.run.sample(partial(self._take, rows, len(rows)))
        self.require({row.version for row in batch} == {self.step}, "the validation is of other weights")
        return {"val-core/score": self.validation_score(self.step)}

    def _dispatch(self, rows):
        if self.spec.given:
            for row, is_given in zip(rows, self.run.dispatch({row.uid: str(row.prompt) for row in rows}), strict=True):
                row.is_given = is_given
        if self.run.horizon:
            for row, tokens in zip(rows, self.run.horizon.limits(len(rows)), strict=True):
                row.horizon = tokens
        self.event("dispatch")

    def _take(self, rows, size):
        for _ in range(100):
            self.event("wait")
            self.run.waiting()
            for row in [] if self.server_hangs else rows:
                if row.version is None and (row.is_given or self.is_awake):
                    row.version = self.version
            if all(row.version is not None for row in rows[:size]):
                batch, rows[:size] = rows[:size], []
                self.require(len(batch) == size, "too few prompts were sent")
                self.has_taken_a_batch |= rows is self.queue
                return batch
        self.require(False, "the rollouts would never come")

    def _pass(self, name, batch):
        self.event(name)
        return batch

    def _update(self, batch, metrics, info):
        self.event("update")
        self.require(all(row.is_scored for row in batch) or not self.spec.teachers, "no teacher has scored the batch")
        self.infos.append(info)
        self.horizons.setdefault(self.step, set()).update(row.horizon for row in batch)
        self.staleness += [self.step - 1 - row.version for row in batch if not row.is_given]
        self.updates.add(self.outcome)
        self.weights += [[[row.prompt, row.is_given] for row in batch]] * self.outcome.applied
        self.event("updated")
        metrics["actor/loss"] = len(self.weights)
        return batch

    # Loop

    def resolved_config(self):
        trainer = {name: getattr(self.keys, name) for name in ("keep_best", "test_freq", "total_training_steps")}
        data = {"max_response_length": self.spec.max_response_length}
        return {"trainer": trainer, "data": data, "verl_opd": {"fingerprints": {}}}

    def timed(self, name):
        return nullcontext()

    def queued_prompts(self):
        return {row.uid: row.version is not None for row in self.queue}

    def send_prompts(self, count):
        rows = [Row(f"t{next(_uids)}", (self.position + place) % self.training_prompts) for place in range(count)]
        self.position += count
        self.queue += rows
        self._dispatch(rows)

    def take_agent_reports(self, of_validation):
        self.silence = self.silence + 60 if self.server_hangs else 0
        server = Status("the teacher", self.silence, self.silence or None, None, self.server_hangs)
        failures, self.failures = self.failures, Counter()
        return [AgentReport(counts=failures, last_failure="It returned None.", services=[server])]

    def take_workers_warnings(self):
        warnings, self.warnings = self.warnings, []
        return warnings

    def listen_for_signals(self):
        self.is_listening = True

    def received_signal(self):
        return self.signal if self.is_listening else None

    # Storage

    def data_position(self):
        return [self.position]

    def save(self, step, data_position):
        folder = self.spec.run_folder / f"global_step_{step}"
        self.event("save weights")
        _write(folder / "actor" / "model_world_size_1_rank_0.pt", self.weights)
        (folder / "actor" / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": 1}))
        self.event("save data")
        in_flight = [row.prompt for row in self.queue] if self.loop_spec.is_async else []
        _write(folder / "data.pt", [*(data_position or [self.position]), in_flight])
        self.event("save tracker")
        (folder.parent / TRACKER_FILE).write_text(str(step))
        self.event("saved")

    def load(self, checkpoint, step, with_data_position, with_prompts):
        self.event("load")
        self.require(self.version is None, "the rollout engines already have the untrained weights")
        self.step = self.steps_done = step
        self.weights, (position, in_flight) = weights_in(checkpoint), _read(checkpoint / "data.pt")
        self.position = position if with_data_position else 0
        self.queue = [Row(f"t{next(_uids)}", prompt) for prompt in in_flight if with_prompts]

    # Engines

    def wake(self, version):
        self.event("send")
        self.is_awake, self.version = True, version

    def rest(self):
        if not self.loop_spec.has_separate_engines:
            self.event("rest")
            self.require(self.is_awake, "the rollout engines are asleep already")
            self.is_awake = False

    # Ranks

    def require_alive(self):
        if self.ranks_hang:
            raise TimeoutError("A rank does not answer")

    def count_rows(self, batch):
        given = sum(row.is_given for row in batch)
        return RowCounts(len(batch) - given, given)

    def rewards(self, batch):
        return {"critic/score": [float(row.prompt) for row in batch if not row.is_given]}

    @contextmanager
    def filled_up(self, batch):
        yield batch

    def score(self, batch, is_trained_on):
        self.event("score")
        for row in batch:
            row.is_scored = True
        return self.broken_teachers

    def compare(self, batch):
        self.event("compare")
        self.require(all(row.is_scored for row in batch), "no teacher has scored the batch")

    def keep_old_policy(self):
        self.event("keep old policy")

    def take_updates(self):
        self.event("take updates")
        updates, self.updates = self.updates, Updates()
        return updates

    def learnt_rows(self, batch):
        self.event("describe")
        return _Scored(len(batch) * TOKENS_OF_A_ROW, self.step, partial(self.answer_metrics, self.step))

    compared_rows = learnt_rows


class _Scored:
    sampler_mismatch_metrics = metrics_by_teacher = alignment_metrics = dict

    def __init__(self, tokens, step, answer_metrics):
        self.tokens = self.taught_tokens = tokens
        self.step, self.answer_metrics = step, answer_metrics

    def total_teacher_kl(self):
        return self.tokens / (1 + self.step)

    def logged(self):
        return LoggedSums()

    def position_kl(self):
        return PositionKL([0], [self.step])

    def samples(self, split, count, tokenizer):
        return [Sample(split, f"of step {self.step}", [], [], None)] * (split != "given")


def weights_in(checkpoint):
    return _read(checkpoint / "actor" / "model_world_size_1_rank_0.pt")


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("content", json.dumps(content))


def _read(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("content"))
