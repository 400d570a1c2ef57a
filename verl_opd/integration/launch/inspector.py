"""Answers the guards' questions with verl's own code, so that they see models and data as the run will."""

import dataclasses
import inspect
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import hydra
import torch
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.utils import create_rl_dataset, need_critic
from verl.utils import config as verl_config
from verl.utils.fs import copy_to_local

from verl_opd.config.guards.facts import PromptCount, Registries
from verl_opd.config.model_files import ModelFiles, describe_model
from verl_opd.config.spec import CORRECTION_KEYS
from verl_opd.errors import UserError
from verl_opd.integration.contract import installed_contract
from verl_opd.integration.launch.verls_defaults import verls_defaults
from verl_opd.integration.registries.user_libraries import added_losses, import_user_libraries
from verl_opd.integration.rollout.prompt_filter import is_stock, whole_prompts_measured
from verl_opd.models.trial import PACKED, Trial, takes_boundaries, try_model, untried

_FILTER_CHUNK = 1024
_PLAIN_REWARD_MANAGERS = ("naive", "dapo", "gdpo", "remote")
_REWARD_ARGUMENTS: tuple[str, ...] = ("data_source", "solution_str", "ground_truth", "extra_info")
_REWARD_MODEL_ARGUMENTS = ("reward_router_address", "reward_model_tokenizer")


@contextmanager
def _silenced() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _try_as_verl_runs_it(files: ModelFiles, conditions: tuple[str, int, int]) -> Trial:
    """verl replaces the code of a few vision models, and tells some of those where each packed sample ends."""
    from verl_opd.integration.repairs.model_patches import apply_verls_patches

    try:
        trial = try_model(files.skeleton(), *conditions)
    except Exception as error:
        return untried(conditions[0], None, error)
    if trial.packing == PACKED or not hasattr(files.hf_config, "vision_config"):
        return trial
    skeleton = files.skeleton()
    forwards = {type(module): type(module).forward for module in skeleton.modules()}
    try:
        apply_verls_patches(skeleton, use_remove_padding=False)
        return try_model(skeleton, *conditions) if takes_boundaries(skeleton) else trial
    finally:
        for patched, forward in forwards.items():  # this may be the user's own process
            patched.forward = forward


class VerlInspector:
    """Implements `guards.facts.Inspector`."""

    def __init__(self) -> None:
        self._trials: dict[Any, Trial] = {}

    verls_defaults = staticmethod(verls_defaults)

    def breach_of_contract(self, config: DictConfig) -> str | None:
        return installed_contract().refusal_of(config)

    def untested_verl(self) -> str | None:
        return installed_contract().untested

    def fields_of(self, target: str) -> frozenset[str] | None:
        """None if it is no dataclass. verl's own check then says what is wrong with it."""
        try:
            return frozenset(field.name for field in dataclasses.fields(hydra.utils.get_class(target)))
        except Exception:
            return None

    def load_registries(self, external_lib: Any) -> Registries:
        with _silenced():
            import_user_libraries(external_lib)
        return Registries(
            tuple(core_algos.ADV_ESTIMATOR_REGISTRY), tuple(core_algos.POLICY_LOSS_REGISTRY), added_losses()
        )

    def local_copy(self, path: str) -> str:
        return str(copy_to_local(path))

    def read_model(self, model: dict[str, Any]) -> ModelFiles:
        from verl.workers.config import HFModelConfig

        with _silenced():
            return describe_model(HFModelConfig(**model))

    def try_model(self, files: ModelFiles, attention: str, longest: int) -> Trial:
        conditions = attention, longest, files.position_rows
        key = files.hf_config.to_json_string(), conditions
        if key not in self._trials:
            with _silenced():
                self._trials[key] = _try_as_verl_runs_it(files, conditions)
        return self._trials[key]

    def read_prompts(self, files: Any, data_config: Any, student: ModelFiles, is_train: bool) -> Any:
        # Detached from the whole config, which `datasets` would otherwise hash for each filter.
        unfiltered = OmegaConf.create(OmegaConf.to_container(data_config, resolve=True))
        unfiltered.filter_overlong_prompts = False
        limit = data_config.train_max_samples if is_train else data_config.val_max_samples
        with _silenced():
            return create_rl_dataset(files, unfiltered, student.tokenizer, student.processor, is_train, limit)

    is_stock = staticmethod(is_stock)

    def count_short_enough(self, config: DictConfig, dataset: Any, is_train: bool, enough: int) -> PromptCount:
        dataset.filter_overlong_prompts, dataset.num_workers, seen, fitting = True, None, 0, 0
        failed: dict[int, str] = {}
        while seen < len(dataset) and fitting < enough:
            chunk = dataset.dataframe.select(range(seen, min(seen + _FILTER_CHUNK, len(dataset))))
            # Otherwise `datasets` hashes the whole tokenizer, for a cache that nothing reads.
            uncached = {"new_fingerprint": "count", "keep_in_memory": True, "load_from_cache_file": False}
            chunk.filter, chunk.map = partial(chunk.filter, **uncached), partial(chunk.map, **uncached)
            with _silenced(), whole_prompts_measured(config, is_train) as failures:
                fitting += len(dataset.maybe_filter_out_long_prompts(chunk)) + len(failures)
            failed |= {seen + number: cause for number, cause in failures.items()}
            seen += len(chunk)
        return PromptCount(seen, fitting, failed)

    def rows_that_fit(self, config: DictConfig, dataset: Any) -> list[dict[str, Any]]:
        if config.data.filter_overlong_prompts and hasattr(dataset, "maybe_filter_out_long_prompts"):
            dataset.filter_overlong_prompts, dataset.num_workers = True, None
            with _silenced(), whole_prompts_measured(config, is_train=False):
                dataset.dataframe = dataset.maybe_filter_out_long_prompts(dataset.dataframe)
        return [dataset[index] for index in range(len(dataset))]

    def has_builtin_reward(self, data_source: str) -> bool:
        from verl.utils.reward_score import default_compute_score

        try:
            with _silenced():
                default_compute_score(data_source, "", "")
        except NotImplementedError:
            return False
        except Exception:  # it knows the source, and dislikes the empty answer
            pass
        return True

    def load_reward_function(self, config: DictConfig) -> Any:
        from verl.trainer.ppo.reward import get_custom_reward_fn

        return get_custom_reward_fn(config)

    def reward_call_problem(self, config: DictConfig, loaded: Any) -> str | None:
        """With its remedy. A user's function is not called, since it may need a server or cost money."""
        manager = config.reward.reward_manager
        if manager.source != "register" or manager.name not in _PLAIN_REWARD_MANAGERS:
            return None
        function, options = loaded.args
        names = _REWARD_ARGUMENTS + (_REWARD_MODEL_ARGUMENTS if config.reward.reward_model.enable else ())
        arguments = dict.fromkeys(names, "") | {"extra_info": {}} | options
        try:
            inspect.signature(function, follow_wrapped=False).bind(**arguments)
            if getattr(function, "__module__", None) == "verl_opd.rewards.math":
                function(**arguments)
        except TypeError as error:
            given = ", ".join(arguments)
            return f"{error}. verl passes it {given}, by name. Give it those parameters, or **kwargs for the unused."
        except UserError as error:
            return f"{error} Correct reward.custom_reward_function.reward_kwargs."
        return None

    def loggers(self) -> list[str]:
        from verl.utils.tracking import Tracking

        return list(Tracking.supported_backend)

    def run_verl_checks(self, config: DictConfig, needs_reference: bool) -> None:
        """verl's validation, then the dataclasses that it would first build inside the cluster."""
        from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

        with _silenced():
            inspect.unwrap(verl_config.validate_config)(config, needs_reference, need_critic(config))
            for section in (config.actor_rollout_ref.rollout, config.algorithm, config.distillation):
                verl_config.omega_conf_to_dataclass(section)
            correction = {key: config.algorithm.rollout_correction[key] for key in CORRECTION_KEYS}
            compute_rollout_correction_and_rejection_mask(
                -torch.ones(2, 2), -torch.ones(2, 2), torch.ones(2, 2), **correction
            )
