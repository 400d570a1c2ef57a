"""As `external_lib`, stands for a live run that deletes two checkpoints just as an engine loads the first."""

import shutil
from pathlib import Path

from verl_opd.integration.transformers_rollout import server

_load_model = server.load_model


def _prune_and_load(model_config, *arguments):
    checkpoint = Path(model_config.local_path).parent.parent
    if checkpoint.name == "global_step_1":
        shutil.rmtree(checkpoint)
        shutil.rmtree(checkpoint.with_name("global_step_2"))
    return _load_model(model_config, *arguments)


server.load_model = _prune_and_load
