"""The real actor worker without Ray, for code that runs on the ranks of `on_two_ranks`."""

import functools
import gc
import random
from contextlib import nullcontext

import torch

from tests.support import reference
from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS, REWARD, TEACHER, TINY
from tests.support.tiny_models import VOCAB_SIZE

# Rows without a teacher stay in the batch, and with advantages of 0 only the others have a gradient.
PARTLY_TAUGHT = (
    *("algorithm=opd_grpo", "algorithm.teacher_advantage.enabled=false", f"{LOSS}.loss_mode=reverse_kl"),
    *(f"{ACTOR}.loss_agg_mode=token-mean", f"{TEACHER}.prompt_fn=successful_sibling", *REWARD),
)
# On fixed rows, which the student has not sampled, the sampled tail's estimate need not fall with an update.
LOSS_THAT_FALLS = f"{LOSS}.tail=bucket"
PARTLY_TAUGHT_ROUTES = [0, -1, 0, -1, -1, 0]


def reference_step(student, teachers, rows, tail="sampled", **options):
    """By default, under the tail that the guards choose for these workers."""
    return reference.distillation_step(student, teachers, rows, tail=tail, **options)


def partly_taught_step(student, teacher, rows, **options):
    """The mean loss of the rows that have a teacher. Leaves the whole batch's gradient in the student."""
    taught = [row for row, route in zip(rows, PARTLY_TAUGHT_ROUTES, strict=True) if route == 0]
    loss, _ = reference_step(student, teacher, taught, **options)
    for parameter in student.parameters():
        parameter.grad *= sum(sum(row.mask) for row in taught) / sum(sum(row.mask) for row in rows)
    return loss


def random_episodes(lengths=((3, 9), (6, 2), (2, 5), (4, 7), (7, 8), (3, 1))):
    """With holes in the masks. The last row has no live token."""
    rng, rows = random.Random(0), []
    for prompt, response in lengths:
        is_live = len(rows) < len(lengths) - 1
        mask = [int(is_live and (column == 0 or rng.random() < 0.8)) for column in range(response)]
        ids = (rng.choices(range(VOCAB_SIZE), k=length) for length in (prompt, response))
        rows.append(reference.Episode(*ids, mask))
    return rows


def guarded_config(student, teacher, data_file, *overrides, launching=False):
    from verl_opd.config.guards import apply_guards
    from verl_opd.integration.launch.inspector import VerlInspector

    paths = (f"actor_rollout_ref.model.path={student}", f"{TEACHER}.model_path={teacher}")
    data = (f"data.train_files={data_file}", "data.filter_overlong_prompts=false")
    settings = ("algorithm=opd", "hardware=cpu", "trainer.n_gpus_per_node=2", f"{ACTOR}.optim.clip_grad=1e9")
    config = config_with(*settings, *TINY, *paths, *data, *overrides)
    config.actor_rollout_ref.actor.optim.total_training_steps = 10  # the trainer's job
    return apply_guards(config, VerlInspector(), launching=launching).config


@functools.cache
def _exempt_imports_from_collection():
    """verl collects garbage whenever it builds or moves a model."""
    gc.collect()
    gc.freeze()


def build_worker(config, verls_class=None):
    from verl.workers.engine_workers import ActorRolloutRefWorker

    from verl_opd.config.spec import spec_of
    from verl_opd.integration.worker.actor import worker_class
    from verl_opd.objectives.needs import Input

    _exempt_imports_from_collection()
    kind = worker_class(verls_class or ActorRolloutRefWorker, spec_of(config))
    worker = kind(config.actor_rollout_ref, "actor", config.distillation)
    if worker.spec.objective.need_of(Input.REFERENCE) and not worker.spec.student_has_adapter:
        worker.role = "actor_ref"  # verl has no such role without a rollout
    worker.init_model()
    return worker


def share_of(worker, rows, routes=None, advantages=None, order=None):
    """A new batch with this data-parallel rank's rows, and the reference model's scores if the run needs them.

    `order` shuffles the whole batch before it is shared out.
    """
    from verl.utils.tensordict_utils import get_tensordict

    from verl_opd.integration.batch import batch_layout
    from verl_opd.objectives.needs import Input
    from verl_opd.teachers.alignment.spans import Span, flattened

    engine = worker.actor.engine
    size = len(rows) // engine.get_data_parallel_size()
    share = (order or range(len(rows)))[size * engine.get_data_parallel_rank() :][:size]
    columns = {
        "prompts": [row.prompt for row in rows],
        batch_layout.TEACHER_PROMPT: [row.teacher_prompt or row.prompt for row in rows],
        batch_layout.TEACHER_RESPONSE: [row.teacher_response or [0] for row in rows],
        batch_layout.TEACHER_SPANS: [
            flattened([Span(0, len(row.teacher_response or ()), sum(row.mask))]) for row in rows
        ],
        "responses": [row.response for row in rows],
        "input_ids": [row.prompt + row.response for row in rows],
        "position_ids": [list(range(len(row.prompt + row.response))) for row in rows],
        "loss_mask": [row.mask for row in rows],
        "response_mask": [row.mask for row in rows],
        "advantages": [[advantages[place] if advantages else 0.0] * len(row.mask) for place, row in enumerate(rows)],
    }
    fields = {key: batch_layout.nested([torch.tensor(values[row]) for row in share]) for key, values in columns.items()}
    fields[batch_layout.TEACHER] = torch.tensor([[routes[row] if routes else 0] for row in share])
    batch = get_tensordict(fields | {batch_layout.ROW_ID: [f"row {row}" for row in share]})
    return _with_reference_scores(worker, batch) if worker.spec.objective.need_of(Input.REFERENCE) else batch


def _with_reference_scores(worker, batch):
    """As verl's trainer gets them: from a second engine, or from the student with its adapter off."""
    from verl.utils.tensordict_utils import assign_non_tensor

    from verl_opd.integration.batch.batch_layout import REF_SYMBOL_LOG_PROBS, nested

    asked = batch.copy()
    assign_non_tensor(asked, no_lora_adapter=not worker.ref)
    # Of the ranks that share these rows, only one is given the result.
    outputs = [None] * torch.distributed.get_world_size()
    output = (worker.compute_ref_log_prob if worker.ref else worker.compute_log_prob)(asked)
    names = [name for name in ("log_probs", REF_SYMBOL_LOG_PROBS) if output is not None and name in output]
    here = {name: [row.tolist() for row in output[name].unbind()] for name in names}
    torch.distributed.all_gather_object(outputs, here)
    scores = {name: [torch.tensor(row) for row in rows] for name, rows in (here or max(outputs, key=len)).items()}
    pairs = zip(scores.pop("log_probs"), batch["responses"].unbind(), strict=True)
    batch["ref_log_prob"] = nested([row[-len(response) - 1 : -1] for row, response in pairs])
    return batch.update({name: nested(rows) for name, rows in scores.items()})


def take_step(worker, batch, scored_as=None):
    """The loss (None on a rank that reports none), and the whole gradient under transformers' names."""
    from verl.utils.tensordict_utils import get

    gradients, engine = {}, worker.actor.engine

    def keep_gradients(step=engine.optimizer_step):
        read = _megatron_gradients if engine.engine_config.strategy == "megatron" else _fsdp_gradients
        gradients.update(read(engine))
        return step()

    engine.optimizer_step = keep_gradients
    worker.score_with_teachers(batch.copy() if scored_as is None else scored_as)
    output = worker.update_actor(batch)
    del engine.optimizer_step
    return None if output is None else get(output, "metrics")["distillation/loss"][0], gradients


def _fsdp_gradients(engine):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def whole(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()

    is_first = engine.engine_config.strategy == "fsdp"
    if is_first and not engine.engine_config.use_orig_params:
        return {}  # torch cannot gather them
    gathered = FullyShardedDataParallel.summon_full_params(engine.module, writeback=False, with_grads=True)
    with gathered if is_first else nullcontext():
        trained = {name: parameter for name, parameter in engine.module.named_parameters() if parameter.requires_grad}
        # While an adapter's B is 0, A has no gradient. Its random values come instead, since B's depends on them.
        return {name: whole(parameter if "lora_A" in name else parameter.grad) for name, parameter in trained.items()}


@torch.no_grad()
def _megatron_gradients(engine):
    """The bridge gathers and renames weights, so the gradients take their place for a moment."""
    for buffer in (buffer for chunk in engine.module for buffer in chunk.buffers + chunk.expert_parallel_buffers):
        for bucket in buffer.buckets:
            group = buffer.data_parallel_group
            shards = list(bucket.grad_data.chunk(group.size()))
            torch.distributed.all_gather(shards, shards[group.rank()].clone(), group)
    parameters = [parameter for chunk in engine.module for parameter in chunk.parameters()]
    weights = [parameter.clone() for parameter in parameters]
    for parameter in parameters:
        parameter.copy_(parameter.main_grad)
    # As arrays: this Megatron changes how tensors are pickled.
    gradients = {name: gradient.float().cpu().numpy().copy() for name, gradient in engine.get_per_tensor_param()[0]}
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.copy_(weight)
    return gradients


def under_transformers_names(gradients, model):
    """Loading Megatron's gradients as weights joins the experts' tensors, as transformers does."""
    saved = {key: torch.as_tensor(gradient) for key, gradient in gradients.items()}
    return type(model).from_pretrained(None, config=model.config, state_dict=saved).state_dict()


def assert_gradients(gradients, model, tolerance):
    for name, parameter in model.named_parameters():
        assert (gradients[name] - parameter.grad).norm() <= tolerance * parameter.grad.norm(), name


def assert_new_adapters_gradients(gradients, model, tolerance):
    """Of rank 4. With B = 0, B's gradient is alpha / rank × the base weight's, times Aᵀ."""
    ups = [key for key in gradients if "lora_B" in key]
    assert len(ups) == 7 * model.config.num_hidden_layers
    for key in ups:
        base = model.get_parameter(key.removeprefix("base_model.model.").replace("lora_B.default.", ""))
        right = 16 / 4 * base.grad @ gradients[key.replace("lora_B", "lora_A")].T
        assert (gradients[key] - right).norm() <= tolerance * right.norm(), key
