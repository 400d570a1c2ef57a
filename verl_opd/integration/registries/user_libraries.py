"""What users have added to verl's registries through `model.external_lib`."""

from typing import Any

from omegaconf import OmegaConf
from verl.trainer.distillation.losses import DISTILLATION_SETTINGS_REGISTRY
from verl.utils.import_utils import import_external_libs

from verl_opd.config.objective import VERL_LOSS_MODES, RegisteredLoss
from verl_opd.core.divergences import DIVERGENCES


def import_user_libraries(external_lib: Any) -> None:
    import_external_libs(list(external_lib) if OmegaConf.is_list(external_lib) else external_lib)


def added_losses() -> dict[str, RegisteredLoss]:
    return {
        name: "topk" if settings.use_topk else "estimator"
        for name, settings in DISTILLATION_SETTINGS_REGISTRY.items()
        if name not in (*VERL_LOSS_MODES, *DIVERGENCES)
    }
