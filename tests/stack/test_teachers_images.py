"""Teachers that see a row's images otherwise than the vision student does, or not at all."""

import io
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from tests.stack.test_vision import ID, QUESTIONS, TEMPLATE, Seeing, picture, save_vision_model
from tests.support import reference
from tests.support.byte_models import save_with
from tests.support.runs import LOSS, TEACHER, added_teacher
from tests.support.tiny_models import chat, load_model
from tests.support.vllm_server import serve_vllm
from verl_opd.errors import UserError
from verl_opd.integration.launch.start import check
from verl_opd.teachers.connection import ApiKey
from verl_opd.teachers.probe import probe

pytestmark = pytest.mark.stack
ROUTES = ["finer", "second", "caption", "other", "bytes", "hint", "other", "finer"]
UNREADABLE = 6


def png(seed):
    picture(seed).save(encoded := io.BytesIO(), format="PNG")
    return {"bytes": encoded.getvalue()}


def question(row):
    return f"{QUESTIONS[row % 4]} {row}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    rows = range(len(ROUTES))
    columns = {"prompt": [chat(f"<image>{question(row)}") for row in rows], "images": [[png(row)] for row in rows]}
    columns["others"] = [
        [{"bytes": b"no picture"}] if row == UNREADABLE else [png(row + 20), png(row + 41)] for row in rows
    ]
    columns |= {"caption": [f"noise {row}" for row in rows], "hint": [f"see <image> and say {row}" for row in rows]}
    pyarrow.parquet.write_table(pyarrow.table(columns | {"data_source": ROUTES}), root / "data.parquet")
    student = save_vision_model(root / "student", 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(student)
    finer = save_vision_model(root / "finer", 1, min_pixels=4 * 56 * 56, image_mean=[0.1, 0.2, 0.3])
    overrides = ["algorithm=opd", f"actor_rollout_ref.model.path={student}", f"data.train_files={root}/data.parquet"]
    return SimpleNamespace(
        student=student,
        alike=save_vision_model(root / "alike", 2),
        finer=finer,
        text=save_with(root / "text", tokenizer, 3, "Note. " + TEMPLATE, model_type="qwen2"),
        overrides=[*overrides, "data.max_prompt_length=64", f"{LOSS}.tail=bucket"],
    )


def shown(folder, model, parts):
    """The model with its images, and the prompt's ids, by its own processor."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template(chat(content), add_generation_prompt=True, tokenize=False)
    inputs = processor(text=[text], images=[part for part in parts if not isinstance(part, str)], return_tensors="pt")
    return Seeing(model, inputs), inputs["input_ids"][0].tolist()


def teachers_view(files, route, row):
    if route == "caption":
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.text)
        text = tokenizer.apply_chat_template(chat(f"noise {row}"), add_generation_prompt=True, tokenize=False)
        return load_model(files.text), tokenizer.encode(text)
    folder = {"hint": files.student, "other": files.alike, "alike": files.alike}.get(route, files.finer)
    parts = {
        "other": [picture(row + 20), picture(row + 41), question(row)],
        "hint": ["see ", picture(row), f" and say {row}"],
    }.get(route, [picture(row), question(row)])
    return shown(folder, transformers.AutoModelForImageTextToText.from_pretrained(folder), parts)


def assert_recomputed(run, files, routes, **options):
    student, per_token = transformers.AutoModelForImageTextToText.from_pretrained(files.student), []
    answers = {tuple(each.prompt): each for each in run.first_episodes}
    for row, route in enumerate(routes):
        seeing, prompt = shown(files.student, student, [picture(row), question(row)])
        if not (episode := answers.pop(tuple(prompt), None)):
            assert row == UNREADABLE
            continue
        teacher, teachers_prompt = teachers_view(files, route, row)
        assert route != "finer" or teachers_prompt.count(ID["image_pad"]) >= 2 * prompt.count(ID["image_pad"])
        episode.teacher_prompt = teachers_prompt
        per_token.append(reference.token_losses(seeing, teacher, [episode], **options))
    right = reference.loss_and_gradient_norm(torch.cat(per_token).mean(), student)
    print("relative errors:", *(f"{abs(got / its - 1):.1e}" for got, its in zip(run.first_step, right, strict=True)))
    assert not answers and run.first_step == pytest.approx(right, rel=1e-4)


GREEDY = "actor_rollout_ref.rollout.top_k=1"  # a random student would sample an image's token


def others(files):
    return (
        *added_teacher("caption", model_path=files.text, images_key="[]", prompt_key="caption"),
        *added_teacher("other", model_path=files.alike, images_key="others"),
        *added_teacher("hint", placement="self", prompt_key="hint"),
        "distillation.teacher_requests.max_failed_share=0.2",
    )


def test_another_processor_a_caption_other_images_and_a_prompt_of_its_own(train, files):
    run = train(
        *(*files.overrides, *others(files), GREEDY, f"{TEACHER}.model_path={files.finer}", f"{TEACHER}.key=finer"),
        *added_teacher("second", model_path=files.finer, placement="pool"),
        *added_teacher("bytes", model_path=files.finer, alignment="bytes"),
    )
    assert_recomputed(run, files, ROUTES)
    assert run.curve("training/teacher_failures") == [1] and "cannot identify image file" in run.log


def test_a_real_vllm_behind_a_url_and_a_dedicated_teacher(train, files):
    with serve_vllm(files.finer, "--mm-processor-cache-gb=0") as url:
        served = {"model_path": files.finer, "url": url}
        run = train(
            *(*files.overrides, *others(files), GREEDY, f"{TEACHER}.key=finer"),
            *(f"{TEACHER}.{key}={value}" for key, value in served.items()),
            *added_teacher("second", model_path=files.finer, placement="dedicated"),
            *added_teacher("bytes", **served, alignment="bytes"),
        )
        with pytest.raises(UserError, match=r"does not \(.*no prompt_token_id_logprobs.*vLLM 0.32"):
            probe(url, ApiKey(), model_path=files.finer, context_length=8, topk=8, timeout=60, chosen_ids=10)
    assert_recomputed(run, files, ROUTES)


def test_the_students_top_k_from_a_pool_that_sees_the_students_images(train, files):
    pool = (f"{TEACHER}.model_path={files.alike}", f"{TEACHER}.placement=pool", f"{LOSS}.support=student_topk")
    assert_recomputed(train(*files.overrides, *pool, GREEDY), files, ["alike"] * 8, support="student_topk")


def test_a_server_without_its_vision_tower_is_refused_before_training(files, start):
    with serve_vllm(files.alike, "--language-model-only") as url:
        run = start(*files.overrides, f"{TEACHER}.model_path={files.alike}", f"{TEACHER}.url={url}")
        run.wait(expect_success=False)
    assert "does not see the images" in run.log and "images_key=[]" in run.log and "ray init" not in run.log


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("", r"no processor that verl can load. If it reads only text, set \S+images_key=\[]"),
        ("images_key=others", "has no processor that verl can load"),
        ("images_key=nowhere", "has no column nowhere"),
        ("images_key=images", "is the student's column"),
    ],
)
def test_refused(files, overrides, cause):
    with pytest.raises(UserError, match=cause):
        check(
            [
                *files.overrides,
                "hardware=cpu",
                "data.train_batch_size=8",
                f"{TEACHER}.model_path={files.text}",
                *(f"{TEACHER}.{each}" for each in overrides.split()),
            ]
        )
