"""A tiny random Qwen2-VL as student and teacher. Its processor needs torchvision."""

import io
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import reference
from tests.support.byte_models import texts
from tests.support.runs import ACTOR, GREEDY, RESPONSE_LENGTH, TEACHER, added_teacher
from tests.support.tiny_models import chat, save_prompts
from verl_opd.errors import UserError
from verl_opd.integration.launch.start import check

pytestmark = pytest.mark.stack
SPECIAL = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
ID = {name: 256 + place for place, name in enumerate(SPECIAL)}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% if m['content'] is string %}{{ m['content'] }}{% else %}"
    "{% for part in m['content'] %}{% if part['type'] == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTIONS = ["what", "who is it", "how", "where"]


def save_vision_model(folder, seed, **image_options):
    vocab = {token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), *(f"<|{name}|>" for name in SPECIAL)])}
    special = [f"<|{name}|>" for name in SPECIAL]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocab, merges=[], eos_token="<|im_end|>", extra_special_tokens=special
    )
    tokenizer.chat_template = TEMPLATE
    images, videos = transformers.Qwen2VLImageProcessor(**image_options), transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE).save_pretrained(folder)
    text = {"vocab_size": len(vocab), "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": ID["im_end"]}
    text |= {
        "bos_token_id": None,
        "rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4},
    }
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "initializer_range": 0.2}
    tokens = {f"{name.removesuffix('_pad')}_token_id": ID[name] for name in SPECIAL[3:]}
    torch.manual_seed(seed)
    model = transformers.Qwen2VLForConditionalGeneration(
        transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **tokens)
    )
    model.lm_head.weight.data[ID["vision_start"] :] = 0  # a real model never says these
    model.save_pretrained(folder)
    return str(folder)


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (56, 56 + 28 * (seed % 2), 3), dtype=np.uint8))


class Seeing:
    """A model that is always shown one image, and finds the rotary positions by transformers' own code."""

    def __init__(self, model, inputs):
        self.model, self.config = model, model.config.text_config
        self.inputs = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}

    def __call__(self, ids):
        return self.model(ids, mm_token_type_ids=(ids == ID["image_pad"]).long(), **self.inputs)


def recomputed_step(student_folder, teacher_folder, seeds, answer=None):
    processor = transformers.AutoProcessor.from_pretrained(student_folder)
    student, teacher = map(transformers.AutoModelForImageTextToText.from_pretrained, (student_folder, teacher_folder))
    per_token, teacher_mass = [], []
    for question, seed in zip(QUESTIONS, seeds, strict=True):
        messages = chat([{"type": "image"}, {"type": "text", "text": question}])
        text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        inputs = processor(text=[text], images=[picture(seed)], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        response = answer or reference.greedy(Seeing(student, inputs), prompt, RESPONSE_LENGTH, [ID["im_end"]])
        q, p = (
            reference.symbol_probs(reference.response_logits(Seeing(model, inputs), prompt, response))
            for model in (student, teacher)
        )
        per_token.append(reference.divergence(q, p.detach()))
        teacher_mass.append(p.topk(8).values.sum(1)[0].item())
    return reference.loss_and_gradient_norm(torch.cat(per_token).mean(), student), teacher_mass


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    images = []
    for seed in range(8):
        picture(seed).save(encoded := io.BytesIO(), format="PNG")
        images.append([{"bytes": encoded.getvalue()}])
    columns = {"prompt": [chat(f"<image>{question}") for question in QUESTIONS * 2], "images": images}
    pyarrow.parquet.write_table(
        pyarrow.table(columns | {"data_source": ["near", "near", "pooled", "pooled"] * 2}), root / "data.parquet"
    )
    student, teacher = save_vision_model(root / "student", 0), save_vision_model(root / "teacher", 1)
    overrides = ["algorithm=opd", f"actor_rollout_ref.model.path={student}", f"data.train_files={root}/data.parquet"]
    return student, teacher, [*overrides, "data.train_batch_size=4", "data.max_prompt_length=64"]


def test_colocated_and_pool_teachers_see_the_students_images(train, setup):
    student, teacher, overrides = setup
    teachers = (
        f"{TEACHER}.model_path={teacher}",
        f"{TEACHER}.key=near",
        *added_teacher("pooled", model_path=teacher, placement="pool"),
    )
    # With no learning, the second step differs from the first only in its images.
    run = train(*overrides, *teachers, f"{ACTOR}.optim.lr=0", "trainer.total_training_steps=2", GREEDY)
    (first, first_mass), (second, second_mass) = (
        recomputed_step(student, teacher, seeds) for seeds in (range(4), range(4, 8))
    )
    assert run.curve("actor/distillation/loss") == pytest.approx([first[0], second[0]], rel=1e-4)
    assert run.curve("actor/grad_norm") == pytest.approx([first[1], second[1]], rel=1e-3)
    # At the first token the text is the same, so only the image can have moved the teacher.
    assert all(abs(before - after) > 1e-4 for before, after in zip(first_mass, second_mass, strict=True))


def test_an_image_that_cannot_be_read_is_named_and_not_taken_for_too_long(setup, tmp_path):
    _, teacher, overrides = setup
    rows = pyarrow.parquet.read_table(overrides[2].partition("=")[2]).to_pylist()
    rows[2]["images"] = [{"bytes": b"no picture"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), broken := tmp_path / "broken.parquet")
    with pytest.raises(UserError, match=r"verl cannot read row 3 .* cannot identify image file"):
        check([*overrides, f"{TEACHER}.model_path={teacher}", f"data.train_files={broken}"])


def test_a_missing_reader_of_images_is_named(setup, monkeypatch):
    monkeypatch.setitem(sys.modules, "qwen_vl_utils", None)
    with pytest.raises(UserError, match="need the package qwen-vl-utils") as refusal:
        check([*setup[2], f"{TEACHER}.model_path={setup[1]}"])
    assert "max_prompt_length" not in str(refusal.value)


@pytest.mark.parametrize("sees", ["student", "teacher"])
def test_on_text_a_vision_model_can_be_compared_by_bytes(train, setup, spellers, tmp_path, sees):
    """Its positions have four rows, and the other model's one. The pool's server finds its own."""
    student, teacher = (setup[0], spellers["pieces"]) if sees == "student" else (spellers["digits"], setup[1])
    data = save_prompts(tmp_path / "data.parquet", texts(4, 0) * 2, data_source=["near"] * 4 + ["pooled"] * 4)
    run = train(
        *("algorithm=opd", f"actor_rollout_ref.model.path={student}", f"data.train_files={data}", GREEDY),
        *(f"{TEACHER}.model_path={teacher}", f"{TEACHER}.key=near", "data.max_prompt_length=64"),
        *added_teacher("pooled", model_path=teacher, placement="pool"),
    )
    colocated, pooled = (run.curve(f"teacher/{name}/topk_reverse_kl") for name in ("teacher_model", "pooled"))
    assert colocated == pytest.approx(pooled, rel=1e-4) and colocated[0] > 0


def test_a_given_answer_follows_its_image(train, setup, tmp_path):
    student, teacher, overrides = setup
    rows = pyarrow.parquet.read_table(overrides[2].partition("=")[2]).append_column("response", [["it is"] * 8])
    pyarrow.parquet.write_table(rows, tmp_path / "answered.parquet")
    given = (f"data.train_files={tmp_path}/answered.parquet", "distillation.off_policy.share=1")
    run = train(*overrides, f"{TEACHER}.model_path={teacher}", *given)
    answer = [*transformers.AutoTokenizer.from_pretrained(student).encode("it is"), ID["im_end"]]
    assert run.first_step == pytest.approx(recomputed_step(student, teacher, range(4), answer)[0], rel=1e-3)
