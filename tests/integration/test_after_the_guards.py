"""Faults that the guards cannot see, and that the trainer's process meets when it starts."""

import shutil

import pytest
from transformers import AutoTokenizer

from tests.support import own_reference, templates
from tests.support.templates import save_model_with, save_rows, turn
from tests.support.workers import guarded_config
from verl_opd.config.spec import spec_of
from verl_opd.errors import UserError
from verl_opd.integration.rollout.prompt_filter import data_sets_of_whole_prompts


def test_a_prompt_that_fails_beyond_those_that_the_guards_try_is_counted(tmp_path):
    from verl.trainer.ppo.v1 import trainer_base

    picky = "{{ raise_exception('No Z') if 'Z' in messages[0].content }}" + templates.PLAIN
    model = save_model_with(tmp_path / "model", picky, 1)
    data = save_rows(tmp_path / "data.parquet", [{"prompt": [turn("user", text)]} for text in "Q" * 1100 + "ZZ"])
    filtering = ("data.filter_overlong_prompts=true", "data.filter_overlong_prompts_workers=2")
    config, warnings = guarded_config(model, model, data, *filtering), []
    with data_sets_of_whole_prompts(config, warnings.append):
        rows = trainer_base.create_rl_dataset(
            data, config.data, AutoTokenizer.from_pretrained(model), None, is_train=True
        )
    (warning,) = warnings
    assert len(rows) == 1100 and "2 row(s) of data.train_files are left out" in warning
    assert "row 1,101: fails (No Z)" in warning


def test_a_function_in_a_file_that_this_node_cannot_see_is_named(tiny, tmp_path):
    file = shutil.copy(own_reference.FILE, tmp_path / "mine.py")
    setting = f"algorithm.token_weight.fn={file}:sure_teacher"
    config = guarded_config(tiny.student, tiny.teacher, tiny.data, setting)
    config.algorithm.token_weight.fn = f"{tmp_path}/elsewhere/mine.py:sure_teacher"
    with pytest.raises(UserError, match=r"token_weight.fn=.*elsewhere/mine.py:sure_teacher cannot be loaded"):
        spec_of(config)
