"""Where the real actor worker leaves a student whose teacher has another tokenizer. transformers samples for it."""

import functools
import itertools
from contextlib import suppress

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import workers
from tests.support.agent_side import AgentSide, output_of
from tests.support.byte_models import log_chances, save_writer, texts, train_sentencepiece
from tests.support.byte_reference import Speaker
from tests.support.ranks import on_ranks, selected_cases
from tests.support.reference import Episode
from tests.support.runs import ACTOR, LOSS, RESPONSE_LENGTH
from tests.support.tiny_models import load_model, save_prompts
from tests.support.whole_steps import as_batch, stored_rows
from verl_opd.teachers.reply import TeacherError

pytestmark = pytest.mark.slow
HUB = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-360M-Instruct"}
TEXTS = ["47", "4", "1234", "a b", "a    b", "👍", "👎"]
TEACHERS, ELSEWHERE = [0.25, 0.15, 0.1, 0.05, 0.2, 0.2, 0.05], [0.05, 0.3, 0.05, 0.25, 0.05, 0.05, 0.25]
STEPS, ANSWERS, RATE = 30, 128, 1e-3  # with 32 answers, sampling noise alone can pass the bound
CASES = {
    f"{student} from {teacher}, {'as its teacher' if is_teachers else 'elsewhere'}": (student, teacher, is_teachers)
    for student, teacher in itertools.permutations([*HUB, "pieces"], 2)
    for is_teachers in (True, False)
}
OBJECTIVES = {"direct": ["algorithm=opd"], "term": ["algorithm=opd_pg", "algorithm.teacher_advantage.discount=0.5"]}


class Student:
    """The worker on one rank, with a plain copy of its weights."""

    def __init__(self, folder, teacher, data, *overrides):
        config = workers.guarded_config(folder, teacher, data, "trainer.n_gpus_per_node=1", *overrides)
        self.worker, self.copy = workers.build_worker(config), load_model(folder).requires_grad_(False)
        self._side = AgentSide(config)
        self._stop = self._side.tokenizer.eos_token_id

    def sample(self, prompt, count):
        ids = torch.tensor([prompt] * count)
        while ids.shape[1] < len(prompt) + RESPONSE_LENGTH and not (ids[:, len(prompt) :] == self._stop).any(1).all():
            chances = self.copy(ids, logits_to_keep=1).logits[:, -1].softmax(-1)
            ids = torch.cat([ids, torch.searchsorted(chances.cumsum(-1)[:, :-1].contiguous(), torch.rand(count, 1))], 1)
        rows = ids[:, len(prompt) :].tolist()
        return [row[: row.index(self._stop) + 1] if self._stop in row else row for row in rows]

    def episode(self, prompt, teacher_prompt, answer):
        """As an agent worker hands it on."""
        output = output_of(prompt, answer)
        retokenized = self._side.read({0: len(teacher_prompt)}, output)[0]
        return Episode(prompt, answer, output.response_mask, teacher_prompt, retokenized)

    def learn(self, episodes):
        return self._step(workers.share_of(self.worker, episodes))

    def learn_answers(self, answers):
        """Through the whole of an agent worker's part. A run masks a row with a byte that the teacher lacks."""
        rows = []
        for answer in answers:
            with suppress(TeacherError):
                rows += stored_rows(self._side, [answer])
        assert len(rows) >= len(answers) - 2
        return self._step(as_batch(rows, [f"row {number}" for number in range(len(rows))]))

    def _step(self, batch):
        step = workers.take_step(self.worker, batch)
        weights = self.worker.actor.engine.module.state_dict()
        self.copy.load_state_dict({name: weight.full_tensor() for name, weight in weights.items()})
        return step


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    root, lines = tmp_path_factory.mktemp("writers"), ["a b", "a  b    a", "Say 1234 or 47"] * 20
    tokenizers = {name: AutoTokenizer.from_pretrained(path) for name, path in HUB.items()}
    tokenizers["pieces"] = train_sentencepiece(root / "trained", lines, 280)[0]

    @functools.cache
    def saved(name, is_teachers):
        """Its folder, the prompt's ids, and those of each text."""
        tokenizer = tokenizers[name]
        tokenizer.chat_template = "{{ messages[0]['content'] }}{{ '\\n' }}"
        prompt, *whole = (tokenizer.encode(f"Say\n{text}", add_special_tokens=False) for text in ("", *TEXTS))
        answers = [[*each[len(prompt) :], tokenizer.eos_token_id] for each in whole]
        folder, chances = root / f"{name}_{is_teachers}", TEACHERS if is_teachers else ELSEWHERE
        return save_writer(folder, tokenizer, prompt, answers, chances, seed=0), prompt, answers

    return saved


def train_on_rank(pairs, data):
    """By case, the chance of each text before each step and after the last."""
    results = {}
    for name, ((folder, prompt, answers), (teacher, teacher_prompt, _)) in pairs.items():
        torch.manual_seed(0)
        student = Student(
            folder, teacher, data, f"{LOSS}.topk=64", f"{ACTOR}.optim.lr={RATE}", f"{ACTOR}.optim.clip_grad=1"
        )
        chances = [log_chances(student.copy, prompt, answers).exp()]
        for _ in range(STEPS):
            episodes = []
            for answer in student.sample(prompt, ANSWERS):
                with suppress(TeacherError):  # a stray byte that the teacher lacks; a run masks such a row
                    episodes.append(student.episode(prompt, teacher_prompt, answer))
            assert len(episodes) >= ANSWERS - 2
            student.learn(episodes)
            chances.append(log_chances(student.copy, prompt, answers).exp())
        results[name] = torch.stack(chances)
    return results


@pytest.fixture(scope="module")
def chances(request, warm, writer, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("texts"), {name: CASES[name] for name in selected_cases(request)}
    pairs = {name: (writer(ours, same), writer(theirs, True)) for name, (ours, theirs, same) in cases.items()}
    return on_ranks(1, warm, train_on_rank, folder, pairs, save_prompts(folder / "data.parquet", ["Say"] * ANSWERS))[0]


@pytest.mark.parametrize("name", CASES)
def test_the_student_ends_with_its_teachers_chances(chances, name):
    errors = (chances[name] - torch.tensor(TEACHERS)).abs().amax(dim=1)
    print(f"{name}: first {errors[0]:.3f}, worst {errors.max():.3f}, last {errors[-1]:.3f}")
    assert errors.max() <= 0.05 if name.endswith("as its teacher") else errors[0] > 0.15 and errors[-1] <= 0.05


def first_steps_on_rank(folders, data):
    results, prompts = {}, texts(8, seed=5)
    for (objective, overrides), teacher in itertools.product(OBJECTIVES.items(), ("plain_teacher", "renumbered")):
        student = Student(folders["plain_student"], folders[teacher], data, *overrides)
        ours, theirs = Speaker(folders["plain_student"]), Speaker(folders[teacher])
        torch.manual_seed(0)
        rows = [(ours.prompt(text), theirs.prompt(text), *student.sample(ours.prompt(text), 1)) for text in prompts]
        loss, gradients = student.learn([student.episode(*row) for row in rows])
        gradient = torch.cat([each.flatten() for each in gradients.values()])
        results[objective, teacher] = student.worker.spec.teachers[0].by_bytes, loss, gradient
    return results


def test_renumbered_ids_give_the_ordinary_step(warm, spellers, tmp_path):
    data = save_prompts(tmp_path / "data.parquet", texts(8, seed=5))
    (results,) = on_ranks(1, warm, first_steps_on_rank, tmp_path, spellers, data)
    for objective in OBJECTIVES:
        by_bytes, losses, gradients = zip(
            *(results[objective, name] for name in ("plain_teacher", "renumbered")), strict=True
        )
        assert by_bytes == (False, True) and losses[1] == pytest.approx(losses[0], rel=1e-5)
        assert (gradients[1] - gradients[0]).norm() < 1e-5 * gradients[0].norm()
