"""As `external_lib`, stands for a card that the teacher does not fit."""

import os

from verl_opd.integration.transformers_rollout import server, weights

_load_model = server.load_model


def _load_unless_too_large(model_config, *arguments):
    if model_config.path == os.environ["TOO_LARGE"]:
        raise MemoryError("The card is full")
    return _load_model(model_config, *arguments)


server.load_model = weights.load_model = _load_unless_too_large
