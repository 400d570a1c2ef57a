"""A step on the real worker, with the agent worker's routing before it and the trainer's part in between."""

import asyncio
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support import workers
from tests.support.agent_side import AgentSide, output_of
from tests.support.reference import Episode


@dataclass
class Answer:
    episode: Episode
    uid: str
    number: int = 0
    reward: float = 0.0
    difficulty: float = 1.0
    source: str = "a"
    truncated: bool = False
    text: str = ""  # of its prompt, for a teacher with a template of its own
    tools: tuple = ()
    exchanges: list | None = None

    @property
    def key(self):
        return f"{self.uid}_{self.number}_0"


def three_groups():
    """Of three answers each. One of the second has failed, and the last row only fills the batch up."""
    episodes = workers.random_episodes(((3, 9), (6, 2), (2, 5), (4, 7), (7, 8), (3, 4), (5, 6), (2, 3), (4, 4), (3, 1)))
    places = [("p", 0), ("p", 1), ("p", 2), ("q", 0), ("q", 2), ("r", 0), ("r", 1), ("r", 2), ("s", 0), ("pad", 4)]
    rewards, difficulties = [1, 0, 0, 0, 1, 1, 1, 0, 1, 0], {"p": 0.5, "q": 2.0, "r": 1.0, "s": 3.0, "pad": 0.5}
    return [
        Answer(episode, uid, number, float(reward), difficulties[uid], "ab"[uid in "qs"], len(episode.response) > 6)
        for episode, (uid, number), reward in zip(episodes, places, rewards, strict=True)
    ]


def stored_rows(side, answers):
    """Each row's fields, as an agent worker leaves them."""
    for answer in answers:
        prompt, response = answer.episode.prompt, answer.episode.response
        row = {"data_source": answer.source, "raw_prompt": [{"role": "user", "content": answer.text}]}
        output = output_of(prompt, response, answer.episode.mask)
        routed = asyncio.run(side.fields(row, output, answer.tools, answer.exchanges))
        lists = {"prompts": prompt, "responses": response, "input_ids": prompt + response}
        lists |= {"position_ids": range(len(prompt + response)), "advantages": [0.0] * len(response)}
        lists |= {"rm_scores": [0.0] * (len(response) - 1) + [answer.reward]}
        lists |= dict.fromkeys(("loss_mask", "response_mask"), output.response_mask)
        objects = {"uid": answer.uid, "difficulty": answer.difficulty, "is_hard": answer.difficulty > 1}
        objects["extra_fields"] = {"truncated": answer.truncated}
        yield {name: torch.tensor(values) for name, values in lists.items()} | routed | objects


def as_batch(rows, keys):
    from verl.utils.tensordict_utils import get_tensordict

    from verl_opd.integration.batch.batch_layout import ROW_ID, nested

    columns = {name: [row[name] for row in rows] for name in rows[0]}
    tensors = {name: nested(column) for name, column in columns.items() if isinstance(column[0], torch.Tensor)}
    return get_tensordict(columns | tensors | {ROW_ID: keys})


def from_all_ranks(worker, part):
    """As lists, since Megatron changes how tensors are pickled."""
    report, gathered = worker.take_report(), [None] * dist.get_world_size()
    dist.all_gather_object(gathered, report and part(report))
    return [each for each in gathered if each]


def whole_step(worker, config, answers, update, with_old_pass=False):
    """Gives the loss, the gradients, what was logged, each teacher's metrics, and the student's passes before it."""
    from transfer_queue import KVBatchMeta
    from verl.utils.tensordict_utils import assign_non_tensor

    from verl_opd.integration.driver import row_fields, whole_batch
    from verl_opd.integration.driver.scored_batch import ScoredBatch
    from verl_opd.integration.worker.actor import UPDATE_INFO
    from verl_opd.integration.worker.report import RankReport
    from verl_opd.runs.states import FunctionStates
    from verl_opd.training.functions import Functions

    spec, engine, keys = worker.spec, worker.actor.engine, [answer.key for answer in answers]
    rows, functions, size = list(stored_rows(AgentSide(config), answers)), Functions(FunctionStates(), 0), len(keys)
    size //= engine.get_data_parallel_size()
    own, passes, infer = slice(size * engine.get_data_parallel_rank(), None), [], worker.actor.infer_batch
    worker.actor.infer_batch = lambda data: passes.append(1) or infer(data)

    def store(fields):
        for name, column in fields.items():
            for row, values in zip(rows, column.unbind(), strict=True):
                row[name] = values

    def share():
        batch = as_batch(rows[own][:size], keys[own][:size])
        if with_old_pass:
            batch.update(old_pass)
        assign_non_tensor(batch, **{UPDATE_INFO: update})
        return batch

    if with_old_pass:
        found = worker.compute_log_prob(as_batch(rows[own][:size], keys[own][:size]))
        old_pass = {name: found[name] for name in found.keys() if name.startswith("opd_")}  # noqa: SIM118
    tags = [{"is_padding": answer.uid == "pad"} for answer in answers]
    store(row_fields.row_fields(as_batch(rows, keys), KVBatchMeta(keys=keys, tags=tags), spec))
    if spec.objective.batch_functions:
        worker.score_with_teachers(share())
        worker.gather_fields(share())
        parts = from_all_ranks(worker, lambda report: _each(report.fields, lambda row: _each(row, torch.Tensor.tolist)))
        fields = {key: _each(row, torch.tensor) for part in parts for key, row in part.items()}
        call = partial(functions.on_whole_batch, update=update)
        store(whole_batch.results(as_batch(rows, keys), keys, fields, spec, call))
    loss, gradients = workers.take_step(worker, share())
    parts = from_all_ranks(worker, lambda report: (_each(report.records, torch.Tensor.tolist), report.logged))
    reports = [RankReport(records=_each(records, torch.tensor), logged=logged) for records, logged in parts]
    scored, metrics = ScoredBatch(as_batch(rows, keys), keys, reports, spec), {}
    functions.logged.add(scored.logged())
    functions.step_is_learnt(metrics)
    return SimpleNamespace(
        loss=loss, gradients=gradients, metrics=metrics | scored.metrics_by_teacher(), passes=len(passes)
    )


def _each(mapping, function):
    return {key: function(value) for key, value in mapping.items()}
