"""Where the real actor worker leaves a student in a later turn, and with tools, if its teacher is of another family."""

import json
from unittest.mock import patch

import pytest
import torch
from transformers import AutoTokenizer

from tests.integration.test_texts_across_tokenizers import ANSWERS, ELSEWHERE, HUB, STEPS, TEACHERS, TEXTS, Student
from tests.support import templates
from tests.support.byte_models import log_chances, save_writer
from tests.support.ranks import on_ranks, selected_cases
from tests.support.reference import Episode
from tests.support.runs import ACTOR, LOSS
from tests.support.templates import TOOLS, tokenizer_with, turn
from tests.support.tiny_models import chat, save_prompts
from tests.support.whole_steps import Answer
from verl_opd.config.guards import turn_rules
from verl_opd.config.guards.findings import Caution
from verl_opd.teachers.transcripts import Exchange

LEARNING = (f"{LOSS}.topk=64", f"{ACTOR}.optim.lr=1e-3", f"{ACTOR}.optim.clip_grad=1")
# Adam's first steps are as long for any gradient. Unwarmed, they move a chance by 0.06 with equal tokenizers too.
WARM_UP = f"{ACTOR}.optim.lr_warmup_steps=5"
ASKING = {"gpt2": "Q:", "smol": "Tell me:"}
TEMPLATE = (
    "{% for m in messages %}{{ m.content ~ eos_token if m.role == 'assistant' else 'ASK' ~ m.content ~ '\\n' }}"
    "{% endfor %}"
)
CASES = {
    f"{student} from {teacher}, {'as its teacher' if is_teachers else 'elsewhere'}": (student, teacher, is_teachers)
    for student, teacher in (HUB, reversed(HUB))
    for is_teachers in (True, False)
}


def save_second_turns(folder, name, chances):
    """It answers "ok", and the next question with one of TEXTS. Gives its folder, and the ids of all parts."""
    tokenizer = AutoTokenizer.from_pretrained(HUB[name])
    tokenizer.chat_template, stop = TEMPLATE.replace("ASK", ASKING[name]), [tokenizer.eos_token_id]
    prompt, first, between = map(tokenizer.encode, (f"{ASKING[name]}Say\n", "ok", f"{ASKING[name]}More\n"))
    seconds = [tokenizer.encode(text) + stop for text in TEXTS]
    wholes = [first + stop + between + second for second in seconds]
    return save_writer(folder, tokenizer, prompt, wholes, chances, seed=0), prompt, first + stop, between, seconds


def second_turns_on_rank(pairs, data):
    results, exchanges = {}, [Exchange(replies=chat("More")), Exchange()]
    for name, ((folder, prompt, first, between, seconds), (teacher, *_)) in pairs.items():
        torch.manual_seed(0)
        student = Student(folder, teacher, data, *LEARNING, WARM_UP, f"trainer.total_training_steps={STEPS}")
        before, chances = prompt + first + between, []
        mask = [1] * len(first) + [0] * len(between)
        for _ in range(STEPS):
            chances.append(log_chances(student.copy, before, seconds).exp())
            sampled = student.sample(before, ANSWERS)
            episodes = (Episode(prompt, first + between + each, mask + [1] * len(each)) for each in sampled)
            student.learn_answers([Answer(each, "p", text="Say", exchanges=exchanges) for each in episodes])
        results[name] = torch.stack([*chances, log_chances(student.copy, before, seconds).exp()])
    return results


@pytest.fixture(scope="module")
def chances(request, warm, tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("turns"), {name: CASES[name] for name in selected_cases(request)}
    needed = {each for ours, theirs, same in cases.values() for each in ((ours, same), (theirs, True))}
    saved = {
        (name, same): save_second_turns(root / f"{name}_{same}", name, TEACHERS if same else ELSEWHERE)
        for name, same in needed
    }
    pairs = {name: (saved[ours, same], saved[theirs, True]) for name, (ours, theirs, same) in cases.items()}
    return on_ranks(1, warm, second_turns_on_rank, root, pairs, save_prompts(root / "data.parquet", ["Say"] * 8))[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_student_ends_with_its_teachers_chances_in_the_second_turn(chances, name):
    errors = (chances[name] - torch.tensor(TEACHERS)).abs().amax(dim=1)
    print(f"{name}: first {errors[0]:.3f}, worst {errors.max():.3f}, last {errors[-1]:.3f}")
    assert errors.max() <= 0.05 if name.endswith("as its teacher") else errors[0] > 0.15 and errors[-1] <= 0.05


def save_caller(folder, tokenizer, call, chance):
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template(chat("Q"), TOOLS, add_generation_prompt=True, tokenize=False)
    )
    answers = [tokenizer.encode(text) for text in (f"{call}<end>", "Hm<end>")]
    return save_writer(folder, tokenizer, prompt, answers, [chance, 1 - chance], seed=0), prompt, answers


def calls_on_rank(student, teacher, data, foreign):
    (folder, prompt, answers), results = student, {}
    objectives = {"direct": [f"{LOSS}.loss_mode=mixed_kl"], "term": ["algorithm=opd_pg"]}
    for name, overrides in objectives.items():
        torch.manual_seed(0)
        with patch.object(turn_rules, "Refusal", Caution):  # to see what the teacher alone does, which a run may not
            student = Student(folder, teacher, data, *LEARNING, f"{ACTOR}.optim.lr=2e-3", *overrides)

        def learn(sampled, student=student):
            return student.learn_answers(
                [Answer(Episode(prompt, each), "p", text="Q", tools=TOOLS) for each in sampled]
            )

        _, gradients = learn([foreign + answers[0]] * 8)
        for _ in range(20):
            learn(student.sample(prompt, 64))
        chances = log_chances(student.copy, prompt, [answers[0][:1], *answers, foreign]).exp().tolist()
        results[name] = sum(each.norm().item() for each in gradients.values()), *chances
    return results


def test_a_student_learns_when_to_call_and_never_its_teachers_format(warm, tmp_path):
    ours, theirs = tokenizer_with(templates.TAGGED_CALLS), tokenizer_with(templates.OTHER_CALLS, words="ad dd ser")
    student = save_caller(tmp_path / "student", ours, "<ask>add{}", 0.2)
    teacher, *_ = save_caller(tmp_path / "teacher", theirs, "<lane>add({})", 0.8)
    data = templates.save_rows(
        tmp_path / "data.parquet", [{"prompt": [turn("user", "Q")], "tools": json.dumps(TOOLS)}] * 8
    )
    (results,) = on_ranks(1, warm, calls_on_rank, tmp_path, student, teacher, data, ours.encode("<lane>"))
    for name, (without_a_say, opens, whole_call, answers, foreign) in results.items():
        print(f"{name}: opens a call {opens:.2f}, writes it whole {whole_call:.2f}, opens the teacher's {foreign:.0e}")
        assert (opens, answers) == pytest.approx((0.8, 0.2), abs=0.1) and foreign < 1e-4 and without_a_say < 1e-5
