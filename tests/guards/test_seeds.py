"""`trainer.seed` sets every seed that the user has not."""

import pytest
from omegaconf import OmegaConf

from tests.support.configs import config_with
from tests.support.runs import ACTOR, ROLLOUT
from verl_opd.config.changes import settings_of
from verl_opd.config.guards import Refused, guard_generation, guard_keys
from verl_opd.config.seeds import SEED_KEYS, derived_seed


def seeds_in(config):
    settings = settings_of(OmegaConf.to_container(config, resolve=True))
    return {key: value for key, value in settings if key.endswith("seed") and not key.startswith(("trainer", "verl_"))}


@pytest.mark.parametrize("launch", ["algorithm=opd", "algorithm=opd model_engine=megatron", "recipe=demo"])
def test_every_seed_of_verls_config_follows_it(inspector, launch):
    unset, first, second = (
        seeds_in(guard_keys(config_with(*launch.split(), f"trainer.seed={seed}"), inspector)) for seed in ("null", 0, 1)
    )
    assert unset == seeds_in(config_with(*launch.split())) and len(unset) >= 8 and set(unset) <= set(SEED_KEYS)
    assert all(len({unset[key], first[key], second[key]}) == 3 for key in unset)


def test_the_replicas_of_near_seeds_share_no_stream():
    starts = sorted(derived_seed(seed, f"{ROLLOUT}.seed") for seed in range(100))
    assert min(map(int.__sub__, starts[1:], starts)) > 4096


def test_the_users_own_seeds_stay_and_the_plan_says_so(guard):
    found = guard(
        "trainer.seed=3", f"{ROLLOUT}.seed=42", "data.seed=0", f"{ACTOR}.data_loader_seed=${{{{trainer.seed}}}}"
    )
    seeds = seeds_in(found.config)
    assert [seeds[key] for key in SEED_KEYS[:3]] == [0, 42, 3]
    assert f"seed       3, but for your own data.seed=0 and {ROLLOUT}.seed=42" in found.plan
    assert found.asked.actor_rollout_ref.actor.fsdp_config.seed == 42  # so a stored config follows another seed too
    with pytest.raises(Refused, match=r"trainer\.seed=-1 must be a whole number"):
        guard("trainer.seed=-1")


def test_seeds_draw_other_training_prompts_and_the_same_validation_prompts(guard, inspector, monkeypatch):
    drawn, read = {True: set(), False: set()}, inspector.read_prompts

    def read_and_note(files, data, student, is_train):
        dataset = read(files, data, student, is_train)
        drawn[is_train].add(str(list(dataset.dataframe["prompt"])))
        return dataset

    monkeypatch.setattr(inspector, "read_prompts", read_and_note)
    some = ("data.val_files={answered}", "data.val_max_samples=4", "data.train_max_samples=4", "data.shuffle=true")
    for seed in ("null", 1, 2):
        guard(*some, "data.train_batch_size=4", f"trainer.seed={seed}")
    assert (len(drawn[True]), len(drawn[False])) == (3, 1)


def test_generate_follows_it_too(guard, inspector):
    asked = guard("trainer.seed=5", "data.max_response_length=16").asked
    assert seeds_in(guard_generation(asked, inspector)[0])[f"{ROLLOUT}.seed"] == derived_seed(5, f"{ROLLOUT}.seed")
