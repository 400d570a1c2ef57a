import sys
from types import ModuleType

from verl.models.transformers import monkey_patch

from tests.support.tiny_models import load_model
from verl_opd.integration.repairs.model_patches import apply_verls_patches


def test_an_installed_trl_without_a_value_head_does_not_stop_the_student(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", ModuleType("trl"))
    monkeypatch.setattr(monkey_patch, "is_trl_available", lambda: True)
    apply_verls_patches(load_model(tiny.student), use_remove_padding=False)
    assert monkey_patch.is_trl_available()
