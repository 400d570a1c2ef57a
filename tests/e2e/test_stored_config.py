"""A second experiment that is launched from the first one's `config.yaml`, with the defaults left alone."""

import json

import pytest

from tests.support import reference
from tests.support import tiny_models as make
from tests.support.runs import GREEDY, ROLLOUT, Run

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
FIRST, SECOND = "checkpoints/verl_opd/opd", "checkpoints/verl_opd/second"
SECRET = "hf_not_a_real_token"


@pytest.fixture(scope="module")
def runs(start, warm, tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    student = make.save_model(root / "student", 1, attention_dropout=0.5)
    validation = make.save_prompts(root / "val.parquet", make.make_prompts(64, seed=1))
    first = start(
        "algorithm=opd",
        GREEDY,
        f"actor_rollout_ref.model.path={student}",
        "trainer.default_local_dir=checkpoints/${trainer.project_name}/${trainer.experiment_name}",
        *(f"data.val_files={validation}", "data.val_max_samples=5", "data.shuffle=true"),
        *("trainer.val_before_train=true", "trainer.validation_data_dir=${trainer.default_local_dir}/validated"),
        "+names.api_key=${oc.env:MINE}",
        folder=root / "launch",
        env={"MINE": SECRET},
    )
    first.in_subfolder(FIRST).wait()
    changes = ["trainer.experiment_name=second", "data.max_response_length=20", "data.train_batch_size=4"]
    changes += [f"{ROLLOUT}.ignore_eos=true"]
    stored = first.records / "config.yaml"
    second = Run(root / "elsewhere", changes, warm, {"MINE": SECRET}, config=stored, names_its_folder=False)
    second.records = first.folder / SECOND
    yield student, first, second.wait()
    second.kill()


def test_each_override_does_what_it_does_on_the_command(runs):
    _, first, second = runs
    assert second.curve("response_length/max") == [20] and second.curve("training/gradient_steps") == [1]
    assert [(update.number, len(update.prompts)) for update in second.updates] == [(1, 4)]
    assert "resumes" not in second.log.partition("verl-opd plan")[2][:3000] and list(first.steps) == [0, 1]


def test_both_launches_validate_on_the_same_prompts(runs):
    files = (run.records / "validated" / "0.jsonl" for run in runs[1:])
    first, second = ({json.loads(line)["input"] for line in file.read_text().splitlines()} for file in files)
    assert first == second and len(first) == 5


def test_a_student_that_is_published_with_dropout_trains_without(runs, tiny):
    student, first, _ = runs
    right = reference.distillation_step(
        make.load_model(student).eval(), make.load_model(tiny.teacher), first.first_episodes
    )
    assert first.curve("actor/distillation/loss") == [pytest.approx(right[0], rel=1e-4)]


def test_no_file_of_a_run_folder_holds_a_secret(runs):
    files = [file for file in runs[1].records.rglob("*") if file.is_file()]
    assert len(files) > 10 and not [file for file in files if SECRET.encode() in file.read_bytes()]
