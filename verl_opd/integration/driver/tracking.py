"""verl hands the whole config to each logger, and most of those upload it."""

import functools
from types import ModuleType
from typing import Any

from verl_opd.secrecy import hide_secrets


def keep_secrets_from_loggers(tracking: ModuleType) -> None:
    start = tracking.Tracking.__init__

    @functools.wraps(start)
    def start_without_secrets(self: Any, *arguments: Any, config: dict[str, Any] | None = None, **options: Any) -> None:
        shown = hide_secrets(config or {})
        if config and "wandb_proxy" in config["trainer"]:  # verl reads it from this very config
            shown["trainer"]["wandb_proxy"] = config["trainer"]["wandb_proxy"]
        start(self, *arguments, config=shown or config, **options)

    tracking.Tracking.__init__ = start_without_secrets
