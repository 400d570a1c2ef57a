"""What an agent worker does for the teachers, without Ray."""

import asyncio
from types import SimpleNamespace

from transformers import AutoTokenizer

from verl_opd.chat.template import ChatTemplate
from verl_opd.config.spec import spec_of
from verl_opd.teachers.transcripts import Exchange


def output_of(prompt, response, mask=None):
    mask = mask or [1] * len(response)
    return SimpleNamespace(
        prompt_ids=prompt, response_ids=response, response_mask=mask, multi_modal_data=None, extra_fields={}
    )


class AgentSide:
    def __init__(self, config, servers=None):
        from verl_opd.integration.rollout.episode_teachers import EpisodeTeachers
        from verl_opd.integration.rollout.teacher_answers import TeacherAnswers
        from verl_opd.integration.rollout.teacher_prompts import TeacherPrompts
        from verl_opd.integration.rollout.vocabularies import vocabulary_pairs

        self.spec, model = spec_of(config), config.actor_rollout_ref.model
        self.tokenizer = AutoTokenizer.from_pretrained(model.path)
        self.prompts = TeacherPrompts(self.spec, config, ChatTemplate(self.tokenizer, {}))
        self.answers = TeacherAnswers(self.spec, vocabulary_pairs(self.spec, self.tokenizer, False), self.prompts)
        self.teachers = EpisodeTeachers(self.spec, self.prompts, self.answers, servers)

    def read(self, prompt_lengths, output):
        """By teacher, its tokens for an answer of one turn."""
        from verl_opd.integration.rollout.teacher_prompts import Context, Prompt

        prompts = {index: Prompt([0] * length, {}) for index, length in prompt_lengths.items()}
        return {index: each.ids for index, each in asyncio.run(self.answers.of(prompts, output, Context([]))).items()}

    def fields(self, row, output, tools=(), exchanges=None):
        from verl_opd.integration.rollout.teacher_prompts import Context, Siblings

        context = Context(list(tools), exchanges or [Exchange()])
        return self.teachers.fields(self.teachers.of_row(row, False), output, row, Siblings(), context)
