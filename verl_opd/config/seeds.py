"""The seeds that follow from `trainer.seed`."""

import copy
import hashlib

from omegaconf import DictConfig

DATA_SEED = "data.seed"
ROLLOUT_SEED = "actor_rollout_ref.rollout.seed"
_ENGINES = ("fsdp_config", "megatron")
# A config has those of one training engine.
SEED_KEYS = (
    DATA_SEED,
    ROLLOUT_SEED,
    "actor_rollout_ref.actor.data_loader_seed",
    *(f"actor_rollout_ref.{role}.{engine}.seed" for role in ("actor", "ref") for engine in _ENGINES),
    "critic.data_loader_seed",
    "critic.fsdp.seed",
    "critic.megatron.seed",
    "reward.reward_model.rollout.seed",
)
_SEEDS = 2**30  # verl and Megatron add ranks to a seed, and the sum must fit 32 bits with a sign


def derived_seed(run_seed: int, key: str) -> int:
    """A hash, since verl adds each replica's rank: with the run's seed as it is, seeds 1 and 2 would share streams."""
    return int.from_bytes(hashlib.sha256(f"{run_seed} {key}".encode()).digest()[:8], "big") % _SEEDS


def validation_seed(run_seed: int | None, data_seed: int | None) -> int | None:
    """Draws the `data.val_max_samples` prompts. Runs with any `trainer.seed`, or with none, get the same ones."""
    return 0 if run_seed is not None and data_seed == derived_seed(run_seed, DATA_SEED) else data_seed


def validation_data(config: DictConfig) -> DictConfig:
    """The section `data`, as the validation set is to be built from it."""
    data: DictConfig = copy.deepcopy(config.data)
    data.seed = validation_seed(config.trainer.seed, data.seed)
    return data
