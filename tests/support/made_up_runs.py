"""Run folders with the configs that the real guards make, and with made-up steps."""

import copy
import functools

from omegaconf import OmegaConf

from tests.support.configs import config_with
from tests.support.runs import TEACHER, TINY
from verl_opd.config.guards import apply_guards
from verl_opd.config.seeds import SEED_KEYS, derived_seed
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.runs.folder import RunFolder, Step
from verl_opd.runs.history import CONFIG_FILE

KL = "val-aux/teacher_kl"
LAST_STEP = 4


class MadeUpRuns:
    def __init__(self, tiny):
        self._base = ("algorithm=opd", "hardware=cpu", *TINY, f"trainer.total_training_steps={LAST_STEP}")
        self._base += (f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}")
        self._base += (f"data.train_files={tiny.data}", f"data.val_files={tiny.data}", "trainer.test_freq=2")
        self._guarded = functools.cache(self.guarded)

    def guarded(self, *overrides):
        """The text of config.yaml, and the config of a launch."""
        base = [each for each in self._base if each != "hardware=cpu" or "model_engine" not in str(overrides)]
        guarded = apply_guards(config_with(*base, *overrides), VerlInspector(), launching=False)
        return OmegaConf.to_yaml(guarded.asked), OmegaConf.to_container(guarded.config, resolve=True)

    def launch(self, folder, *overrides, seed=1, step=0, guarded=None, changes=None):
        """The guards take a second, so the seed, the name and `changes` are put in afterwards."""
        asked, config = copy.deepcopy(guarded or self._guarded(*overrides))
        changes = {key: derived_seed(seed, key) for key in SEED_KEYS[:3]} | (changes or {})
        changes |= {
            "trainer.seed": seed,
            "trainer.experiment_name": folder.name,
            "trainer.default_local_dir": str(folder),
        }
        for key, value in changes.items():
            *groups, name = key.split(".")
            functools.reduce(lambda tree, group: tree.setdefault(group, {}), groups, config)[name] = value
        RunFolder(folder).add_launch(step, {}, config)
        (folder / CONFIG_FILE).write_text(asked)

    def __call__(self, folder, score, *overrides, steps=LAST_STEP, **options):
        self.launch(folder, *overrides, **options)
        add_steps(folder, range(1, steps + 1), score)
        return folder


def add_steps(folder, steps, score, **metrics):
    """Each takes 80 tokens and 6 minutes. Every second one is validated, and the last reaches `score`."""
    for step in steps:
        logged = {"training/tokens": 80.0 * step, "timing_s/step": 360.0, "actor/distillation/loss": 1 / step}
        validated = {KL: score + (LAST_STEP - step) / 10} if step % 2 == 0 and score is not None else {}
        RunFolder(folder).add_step(Step(step, logged | validated | metrics, []))
