"""verl's patches of a transformers model."""

from typing import Any

from verl.models.transformers import monkey_patch

from verl_opd.integration.replacing import replaced


def apply_verls_patches(model: Any, **options: Any) -> None:
    """Wherever TRL is installed, verl imports its value head, which TRL 1.20 lacks. Only a critic can have one."""
    with replaced(monkey_patch, "is_trl_available", lambda: hasattr(model, "v_head")):
        monkey_patch.apply_monkey_patch(model, **options)
