"""Dedicated teachers and servers that score the student's top k, with the real workers on two ranks and no Ray."""

import asyncio
import pickle
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.simulation.stand_ins import environment
from tests.support import workers
from tests.support.agent_side import AgentSide, output_of
from tests.support.ranks import from_first_rank, on_two_ranks, selected_cases
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import BASE_STOP, CHAT_STOP, load_model
from tests.support.whole_steps import as_batch

MEGATRON, OF_TEACHER = "model_engine=megatron", "actor_rollout_ref.ref.megatron"
TP, PP, CP = (f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "context"))
DEDICATED = f"{TEACHER}.placement=dedicated distillation.n_gpus_per_node=2"
BF16 = " ".join(f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref"))


def on_megatron(students, teachers=None):
    sizes = {f"{ACTOR}.megatron.{students}": 2, f"{OF_TEACHER}.{students}": 1}
    sizes |= {f"{OF_TEACHER}.{teachers}": 2} if teachers else {}
    return " ".join([MEGATRON, *(f"{key}={size}" for key, size in sizes.items())])


@dataclass
class Case:
    support: str
    overrides: str = ""
    options: dict = field(default_factory=dict)  # of the reference
    student: str = "student"
    is_served: bool = False


CASES = {
    "full": Case("full"),
    "full, on FSDP1": Case("full", f"{ACTOR}.strategy=fsdp {ACTOR}.fsdp_config.use_orig_params=true"),
    "full, in bf16": Case("full", BF16),
    "the student's top k": Case("student_topk"),
    "the teacher's top k": Case("teacher_topk"),
    "megatron, tp from pp": Case("full", on_megatron(TP, PP)),
    "megatron, pp from tp": Case("full", on_megatron(PP, TP)),
    "megatron, cp from two replicas": Case("teacher_topk", on_megatron(CP)),
    "served": Case("student_topk", is_served=True),
    "served, other stop tokens": Case("student_topk", "", {"merged": [BASE_STOP, CHAT_STOP]}, "base_student", True),
    "served, megatron, tp": Case("student_topk", on_megatron(TP), is_served=True),
    "served, megatron, pp": Case("student_topk", on_megatron(PP), is_served=True),
    "served, megatron, cp": Case("student_topk", on_megatron(CP), is_served=True),
}


def gathered(value):
    """Megatron changes how tensors are pickled, so these hold none."""
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def forget_megatrons_groups(config):
    if "megatron" in config.actor_rollout_ref.actor:
        from megatron.core import parallel_state

        parallel_state.destroy_model_parallel()


def scored_by_dedicated_ranks(config, rows, keys):
    """The ranks first play the teacher's part, with every second row each if they are replicas."""
    from verl_opd.config.spec import spec_of
    from verl_opd.integration.worker.dedicated import DedicatedWorker
    from verl_opd.integration.worker.parcels import Shipment

    forget_megatrons_groups(config)
    worker = DedicatedWorker(spec_of(config), config.actor_rollout_ref)
    ranks = gathered(rank := worker.init_model())
    share = slice(rank, None, max(ranks) + 1)
    return Shipment.joined(gathered(worker.score(as_batch(rows[share], keys[share]), keys[share], True)[0]))


def with_chosen_scores(config, worker, rows, keys, own):
    from verl_opd.integration.batch.score_fields import STUDENTS_TOP
    from verl_opd.integration.rollout.chosen_ids import ChosenIds
    from verl_opd.integration.rollout.server_teachers import ServerTeachers

    found = worker.find_top_k(as_batch(rows[own], keys[own]))
    tops = {} if found is None else dict(zip(keys[own], (row.tolist() for row in found[STUDENTS_TOP]), strict=True))
    tops = {key: top for each in gathered(tops) for key, top in each.items()}

    async def ask():
        servers = ServerTeachers(worker.spec, {})
        side, chosen = AgentSide(config, servers), ChosenIds(worker.spec, servers, pytest.fail)
        for row, key in zip(rows, keys, strict=True):
            output = output_of(*(row[name].tolist() for name in ("prompts", "responses", "loss_mask")))
            row |= await side.fields({}, output) | {STUDENTS_TOP: torch.tensor(tops[key])}
            row |= await chosen.fields(row)

    asyncio.run(ask())


def plain_rows():
    from verl_opd.integration.batch.batch_layout import TEACHER

    for each in workers.random_episodes():
        ids = each.prompt + each.response
        lists = {"prompts": each.prompt, "responses": each.response, "input_ids": ids, "position_ids": range(len(ids))}
        lists |= {
            "loss_mask": each.mask,
            "response_mask": each.mask,
            "advantages": [0.0] * len(each.mask),
            TEACHER: [0],
        }
        yield {name: torch.tensor(values) for name, values in lists.items()}


def compute_on_rank(names, folders, url):
    results = {}
    for name in names:
        case, rows = CASES[name], list(plain_rows())
        placement = f"{TEACHER}.url={url}" if case.is_served else DEDICATED
        overrides = f"{placement} {LOSS}.support={case.support} {case.overrides}".split()
        files = folders[case.student], folders["teacher"], folders["data"]
        config = from_first_rank(lambda: workers.guarded_config(*files, *overrides, launching=case.is_served))  # noqa: B023
        config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 16
        keys, shipment = [f"row {number}" for number in range(len(rows))], None
        with patch("ray.put", pickle.dumps), patch("ray.get", pickle.loads):
            if not case.is_served:
                shipment = scored_by_dedicated_ranks(config, rows, keys)
            forget_megatrons_groups(config)
            worker = workers.build_worker(config)
            size = len(rows) // worker.actor.engine.get_data_parallel_size()
            own = slice(start := size * worker.actor.engine.get_data_parallel_rank(), start + size)
            if shipment:
                worker.receive_shipments({0: shipment})
            else:
                with_chosen_scores(config, worker, rows, keys, own)
            loss, gradients = workers.take_step(worker, as_batch(rows[own], keys[own]))
        parcels = map(pickle.loads, shipment.rows.values()) if shipment else ()
        results[name] = loss, gradients, sum(array.nbytes for parcel in parcels for array, _ in parcel.values())
    return results


@pytest.fixture(scope="module")
def results(request, tiny, tmp_path_factory):
    found, names = {}, selected_cases(request)
    with serve_model(tiny.teacher, release="latest") as server:
        for python, is_megatron in (("warm", False), ("warm_megatron", True)):
            if some := [name for name in names if (MEGATRON in CASES[name].overrides) == is_megatron]:
                arguments = tmp_path_factory.mktemp("afar"), some, vars(tiny), server.url
                variables = environment.variables(megatron=is_megatron)
                ranks = on_two_ranks(request.getfixturevalue(python), compute_on_rank, *arguments, variables=variables)
                found |= {name: [rank[name] for rank in ranks] for name in some}
    return found


@pytest.mark.parametrize("name", CASES)
def test_loss_and_every_gradient_match_plain_transformers(results, tiny, name):
    case, rows = CASES[name], workers.random_episodes()
    student, tolerance = load_model(getattr(tiny, case.student)), 0.2 if BF16 in case.overrides else 1e-4
    expected, _ = workers.reference_step(student, load_model(tiny.teacher), rows, support=case.support, **case.options)
    losses = [loss for loss, _, _ in results[name] if loss is not None]
    assert losses and losses == pytest.approx([expected] * len(losses), rel=tolerance / 10)
    _, gradients, sent = results[name][0]
    if MEGATRON in case.overrides:
        gradients = workers.under_transformers_names(gradients, student)
    workers.assert_gradients(gradients, student, tolerance)
    if not (case.is_served or case.support == "teacher_topk"):
        assert sent == sum(sum(row.mask) for row in rows) * 96 * (2 if BF16 in case.overrides else 4)
