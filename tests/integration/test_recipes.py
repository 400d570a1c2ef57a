"""Each FSDP recipe's settings make a step in the real actor worker, with tiny models and sizes swapped in."""

import pytest
import torch

from tests.support import workers
from tests.support.configs import config_with
from tests.support.ranks import on_ranks, selected_cases
from tests.support.runs import ACTOR, TEACHER, TINY
from tests.support.tiny_models import save_prompts
from verl_opd.paths import CONFIGS

pytestmark = pytest.mark.slow
RECIPES = [path.stem for path in sorted((CONFIGS / "recipe").glob("*.yaml")) if "megatron" not in path.stem]
RECIPES.remove("sdpo")  # it needs right answers, and has an end-to-end run


def step_on_rank(names, settings):
    """By recipe, how far the weights moved. An update whose gradient is 0 or not finite moves none."""
    from verl_opd.config.guards import apply_guards
    from verl_opd.integration.batch import batch_layout
    from verl_opd.integration.launch.inspector import VerlInspector

    results, rows = {}, workers.random_episodes()
    for name in names:
        config = config_with(f"recipe={name}", *settings)
        config.actor_rollout_ref.actor.optim.total_training_steps = 10  # the trainer's job
        worker = workers.build_worker(apply_guards(config, VerlInspector(), launching=False).config)
        before = weights_of(worker)
        batch = workers.share_of(worker, rows, advantages=[0.5, -1.0, 0.25, 1.5, -0.5, 0.0])
        batch[batch_layout.GIVEN] = torch.full((len(rows), 1), "two_stage" in name)
        if worker.spec.teachers:
            worker.score_with_teachers(batch.copy())
        worker.update_actor(batch)
        results[name] = float((weights_of(worker) - before).norm())
    return results


def weights_of(worker):
    return torch.cat([weight.full_tensor().detach().flatten() for weight in worker.actor.engine.module.parameters()])


@pytest.fixture(scope="module")
def results(request, warm, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    columns = {"data_source": ["aime24"] * 8, "reward_model": [{"ground_truth": "1"}] * 8, "response": tiny.prompts}
    data = save_prompts(folder / "data.parquet", tiny.prompts, **columns)
    settings = (
        *("hardware=cpu", *TINY, "trainer.nnodes=1", "trainer.n_gpus_per_node=1", "data.max_prompt_length=64"),
        *(f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"),
        *(f"data.train_files={data}", f"data.val_files={data}", f"{ACTOR}.ppo_mini_batch_size=8"),
        f"{ACTOR}.optim.lr_warmup_steps=0",
    )
    return on_ranks(1, warm, step_on_rank, folder, selected_cases(request), settings)[0]


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_moves_the_student(results, name):
    assert 0 < results[name] < float("inf")
