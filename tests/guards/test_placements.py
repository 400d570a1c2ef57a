"""What each placement can give, as the manual's table says, and what is refused for a dedicated teacher or a pool."""

import re

import pytest

from tests.support.runs import ACTOR, LOSS, TEACHER, added_teacher
from verl_opd.config.devices import demand_of_training
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of
from verl_opd.paths import PACKAGE
from verl_opd.teachers.placements import PLACEMENTS

DEDICATED, OF_TEACHER = f"{TEACHER}.placement=dedicated", "actor_rollout_ref.ref.megatron"
PLACED = {name: f"{TEACHER}.placement={name}" for name in PLACEMENTS}
PLACED |= {"url": f"{TEACHER}.url=http://localhost:9", "self": f"{PLACED['self']} {TEACHER}.model_path=null"}
ASKED = {
    "The teacher's top k": "",
    "`support=student_topk`": f"{LOSS}.support=student_topk",
    "`support=full`": f"{LOSS}.support=full",
    "The field `teacher_entropy`": "algorithm.token_weight.fn={sure}:weight",
    "`adapter_path`": f"{TEACHER}.adapter_path={{adapter}}",
    "Another tokenizer": f"actor_rollout_ref.model.path={{speller}} {TEACHER}.alignment=bytes",
    "A prompt of its own": f"{TEACHER}.system_prompt=w1",
}


def the_manuals_table():
    text = (PACKAGE.parent / "docs" / "reference" / "teachers.md").read_text()
    header, _, *rows = re.search(r"^\| \| `colocated`.*?\n\n", text, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    names, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in (header, *rows))
    return {row[0]: dict(zip((name.strip("`") for name in names[1:]), row[1:], strict=True)) for row in rows}


@pytest.fixture(scope="module")
def more(tiny, spellers, tmp_path_factory):
    from tests.support.tiny_models import save_adapter

    root = tmp_path_factory.mktemp("placements")
    (root / "sure.py").write_text("def weight(teacher_entropy):\n    return (-teacher_entropy).exp()\n")
    return {
        "sure": root / "sure.py",
        "adapter": save_adapter(root / "adapter", tiny.teacher),
        "speller": spellers["student"],
    }


@pytest.mark.parametrize("feature", ASKED)
@pytest.mark.parametrize("placement", PLACED)
def test_the_manuals_table_is_what_the_guards_allow(guard, more, spellers, feature, placement):
    table = the_manuals_table()
    assert table.keys() - ASKED.keys() == {"Runs", "Images"} and table[feature].keys() == PLACED.keys()
    overrides = [f"{TEACHER}.model_path={spellers['digits']}"] * (feature == "Another tokenizer")
    overrides += f"{PLACED[placement]} {ASKED[feature]}".format(**more).split()
    if table[feature][placement].startswith("No"):
        with pytest.raises(Refused):
            guard(*overrides, launching=False)
    else:
        assert spec_of(guard(*overrides, launching=False).config).teachers[0].placement.name == placement


REFUSED = {
    f"{DEDICATED} {' '.join(added_teacher('b', model_path='{teacher}', placement='pool'))}": "would both take",
    f"{DEDICATED} distillation.n_gpus_per_node=3 actor_rollout_ref.ref.fsdp_config.fsdp_size=2": "a multiple of 2",
    f"{DEDICATED} model_engine=megatron {OF_TEACHER}.pipeline_model_parallel_size=2": "is 1, and by the parallel sizes",
    f"{DEDICATED} model_engine=megatron {OF_TEACHER}.tensor_model_parallel_size=4 distillation.n_gpus_per_node=4": (
        f"{OF_TEACHER}.tensor_model_parallel_size splits the teacher"
    ),
    f"{DEDICATED} {TEACHER}.model_path={{capped}} {LOSS}.support=full": "and a plain head",
    f"{PLACED['pool']} {LOSS}.support=full": f"Set {TEACHER}.placement=colocated or dedicated",
    f"{PLACED['pool']} {LOSS}.support=student_topk {TEACHER}.inference.name=sglang": "only one list for all positions",
    f"{TEACHER}.images_key=[a]": "must be text, or [], or null",
}


@pytest.mark.parametrize("overrides", REFUSED)
def test_refused(guard, overrides):
    with pytest.raises(Refused) as refused:
        guard(*overrides.split(), launching=False)
    assert REFUSED[overrides] in str(refused.value)


def test_a_dedicated_teacher_takes_the_devices_and_leaves_another_beside_the_student(guard):
    others = (*added_teacher("b", model_path="{teacher}"), f"{TEACHER}.key=a", "data.train_files={routed}")
    found = guard(DEDICATED, "distillation.nnodes=2", "distillation.n_gpus_per_node=2", *others)
    assert [each.placement.name for each in spec_of(found.config).teachers] == ["dedicated", "colocated"]
    assert [pool.devices for pool in demand_of_training(found.config).pools] == [1, 4]
    assert "on 4 devices of its own" in found.plan and "for a dedicated teacher" in found.plan


def test_on_megatron_the_students_sizes_need_not_divide_a_dedicated_teacher(guard):
    sizes = ("model_engine=megatron", "trainer.n_gpus_per_node=2", f"{ACTOR}.megatron.pipeline_model_parallel_size=2")
    with pytest.raises(Refused, match="placement=pool or dedicated"):
        guard(*sizes, f"{TEACHER}.model_path={{deep}}", hardware=None, launching=False)
    own = (DEDICATED, "distillation.n_gpus_per_node=1", f"{OF_TEACHER}.pipeline_model_parallel_size=1")
    plan = guard(*sizes, f"{TEACHER}.model_path={{deep}}", *own, hardware=None, launching=False).plan
    assert "on 1 device of its own" in plan


@pytest.mark.parametrize(("release", "is_refused"), [("0.31.0", True), ("0.32.0", False)])
def test_a_vllm_pool_needs_a_release_that_scores_chosen_ids_and_gets_room_for_them(
    guard, monkeypatch, release, is_refused
):
    from verl_opd.releases import VLLM, Package

    installed = Package.installed.fget
    monkeypatch.setattr(Package, "installed", property(lambda it: release if it.name == VLLM.name else installed(it)))
    found = guard(PLACED["pool"], f"{TEACHER}.inference.name=vllm", f"{LOSS}.support=student_topk", launching=False)
    assert ("vLLM does from 0.32 on" in found.plan) == is_refused
    assert found.config.distillation.teacher_models.teacher_model.inference.engine_kwargs.vllm.max_logprobs == 8 + 1 + 1
