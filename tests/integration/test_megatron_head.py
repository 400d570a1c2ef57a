"""The logit-free head on verl's whole Megatron engine: its memory, LoRA, and models that are not what they seem."""

from unittest import TestCase

import pytest
import torch

from tests.simulation.stand_ins import environment
from tests.support import reference, workers
from tests.support.ranks import from_first_rank, on_two_ranks
from tests.support.recorder import Recorder
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import load_model, save_model
from verl_opd.errors import UserError

pytestmark = pytest.mark.slow
MODEL, TP = "actor_rollout_ref.model", f"{ACTOR}.megatron.tensor_model_parallel_size=2"
FULL, LORA = f"{LOSS}.support=full", (f"{MODEL}.lora.rank=4", f"{MODEL}.lora.merge=true")
LAYOUTS = {"tp 1": (), "tp 2": (TP,), "tp 2, full": (TP, FULL)}
ADAPTERS = {
    "beside the head": (),
    "on the head": (f"{MODEL}.lora.target_modules=[linear_fc1,output_layer]",),
    "as its own teacher": (f"{TEACHER}.placement=self", f"{TEACHER}.model_path=null"),
}


def build(folders, student, teacher, *overrides):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    paths = folders[student], folders[teacher], folders["data"]
    config = from_first_rank(workers.guarded_config, *paths, "model_engine=megatron", *overrides)
    config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 1024
    return workers.build_worker(config)


def step(worker, rows):
    """The loss, on the rank that reports it."""
    from verl.utils.tensordict_utils import get

    batch = workers.share_of(worker, rows)
    worker.score_with_teachers(batch.copy())
    output = worker.update_actor(batch)
    return None if output is None else get(output, "metrics")["distillation/loss"][0]


def peak_mib(folders, *overrides):
    """Of the update's passes over one answer of 512 tokens, in a model whose body takes little."""
    worker, recorder = build(folders, "wide", "wide", *overrides), Recorder()
    engine = worker.actor.engine

    def recorded(*arguments, passes=engine.forward_backward_batch, **options):
        with recorder:
            return passes(*arguments, **options)

    engine.forward_backward_batch = recorded
    step(worker, [reference.Episode([5], [6] * 512, [1] * 512)] * engine.get_data_parallel_size())
    return recorder.peak / 2**20


def compute_on_rank(folders):
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import GPTModel

    def loss(*overrides):
        return step(build(folders, "student", "teacher", TP, *overrides), workers.random_episodes())

    results = {name: loss(FULL, *LORA, *overrides) for name, overrides in ADAPTERS.items()}
    for name, layout in LAYOUTS.items():
        results[name] = [peak_mib(folders, *layout, f"{LOSS}.logit_free={setting}") for setting in ("true", "false")]

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError) as error:
        patch.setattr(GPTModel, "_scale_logits", lambda model, logits: 30 * torch.tanh(logits / 30))
        loss()
    results["capped"] = str(error.value)

    def double_the_logits(model, build=GPTModel.setup_embeddings_and_output_layer):
        class Doubling(tensor_parallel.ColumnParallelLinear):
            def forward(self, *arguments, **options):
                return 2 * super().forward(*arguments, **options)[0], None

        Doubling.__name__ = "ColumnParallelLinear"  # the bridge goes by the name
        build(model)
        model.output_layer.__class__ = Doubling

    GPTModel.setup_embeddings_and_output_layer = double_the_logits
    with TestCase().assertLogs("verl_opd", "WARNING") as logs:
        results["doubled"] = loss()
    assert "builds its logits" in logs.output[0]
    return results


@pytest.fixture(scope="module")
def results(warm_megatron, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    wide = save_model(folder / "wide", seed=1, vocab_size=151_936, hidden_size=32, max_position_embeddings=1024)
    folders, variables = vars(tiny) | {"wide": wide}, environment.variables(megatron=True)
    return on_two_ranks(warm_megatron, compute_on_rank, folder, folders, variables=variables)[0]


def right_loss(tiny, **options):
    models = load_model(tiny.student), load_model(tiny.teacher)
    return pytest.approx(workers.reference_step(*models, workers.random_episodes(), **options)[0], rel=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_512_tokens_take_a_tenth_of_the_memory_that_their_logits_do(results, layout):
    logit_free, with_logits = results[layout]
    print(f"{layout}: {logit_free:.0f} MiB against {with_logits:.0f}")
    assert 0 < logit_free <= with_logits / 10


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_new_adapter_leaves_the_loss_on_the_full_vocabulary_as_it_is(results, tiny, adapter):
    is_itself = adapter == "as its own teacher"
    assert results[adapter] == (pytest.approx(0, abs=1e-6) if is_itself else right_loss(tiny, support="full"))


def test_a_change_to_the_logits_that_the_guards_missed_stops_the_run(results):
    assert "changes its logits after the head" in results["capped"]


def test_an_output_layer_of_another_class_keeps_its_own_forward(results, tiny):
    assert results["doubled"] == right_loss(tiny, temperature=0.5)
