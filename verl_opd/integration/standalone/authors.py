"""How a teacher reads a prompt that it is to answer itself, for `generate` and `eval`."""

from dataclasses import replace

from omegaconf import DictConfig

from verl_opd.config.model_files import ModelFiles
from verl_opd.config.teachers import Teacher
from verl_opd.generation.questions import Author


def author_of(config: DictConfig, teacher: Teacher, files: ModelFiles, student: ModelFiles) -> Author:
    """It writes in its own template, unless it has none or is told not to."""
    borrows = not files.chat_template or config.distillation.teacher_models[teacher.name].chat_template == "student"
    is_student, stop_ids = teacher.placement.is_student, set(files.summary.stop_ids)
    if borrows:
        names = student.tokenizer.convert_ids_to_tokens(student.summary.stop_ids)
        stop_ids |= {number for number, token in files.tokenizer.added_tokens_decoder.items() if token.content in names}
    prompt_spec = replace(
        teacher.prompt_spec, has_teacher_template=not (borrows or is_student), has_teacher_tokens=not is_student
    )
    students = student.template(config)
    return Author(
        teacher.name, prompt_spec, files.tokenizer, prompt_spec.template(files.tokenizer, students), sorted(stop_ids)
    )
