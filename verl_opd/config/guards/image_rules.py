"""Which teachers see images, through whose processor, and what of the data's media cannot reach them."""

from typing import Any

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Findings, Refusal
from verl_opd.config.guards.sampler_rules import custom_loop
from verl_opd.config.model_files import ModelFiles
from verl_opd.errors import first_line


def processors_are_compared(config: DictConfig, facts: Facts) -> Findings:
    if not (student := facts.student):
        return
    for files in (student, *facts.teacher_files.values()):
        files.learn(position_rows=files.position_rows, image_token_id=getattr(files.processor, "image_token_id", None))
    for name, files in facts.teacher_files.items():
        if files is student:
            continue
        entry = config.distillation.teacher_models[name]
        has_images = entry.images_key or (entry.images_key is None and facts.has_column(config.data.image_key))
        may_be_sent = bool(entry.url) and entry.images_key is None and facts.may_hide_media
        differs = _processor_settings(student) != _processor_settings(files)
        files.learn(
            is_shown_images=bool(has_images or may_be_sent) and files.summary.image_token_id is not None,
            reads_own_images=differs and (facts.has_media(config) or facts.may_hide_media),
        )
        if files.summary.is_shown_images and entry.url:
            try:
                facts.image_trials[name] = facts.sight_of(files, config).trial()
            except Exception as error:
                yield Refusal(
                    f"The processor of {entry.model_path} cannot put an image into a prompt ({first_line(error)}). "
                    "Correct its files, or data.mm_processor_kwargs."
                )


def _processor_settings(files: ModelFiles) -> dict[str, Any]:
    processor = files.processor
    if processor is None:
        return {"class": None}
    settings = processor.image_processor.to_dict() if hasattr(processor, "image_processor") else {}
    return settings | {"class": type(processor).__name__, "image_token_id": files.summary.image_token_id}


def student_can_see(config: DictConfig, facts: Facts) -> Findings:
    if facts.has_media(config) and facts.student and not facts.student.processor:
        yield Refusal(
            f"The data holds images, but {MODEL}.path has no processor that verl can load. Set it to a vision model, "
            "and install torchvision."
        )


def teachers_can_see(config: DictConfig, facts: Facts) -> Findings:
    data = config.data
    for teacher, files, student in facts.teachers_with_files():
        spec, key = teacher.prompt_spec, teacher.setting("images_key")
        lacking = [name for name, table in facts.tables.items() if spec.images_key not in table.column_names]
        if spec.images_key == data.image_key:
            yield Refusal(f"{key}={spec.images_key} is the student's column, which verl takes out. Set {key}=null.")
        elif spec.images_key and lacking:
            yield Refusal(
                f"{lacking[0]} has no column {spec.images_key}, which {key} names. Add it, with an empty list where "
                f"a row has no image, or set {key}=null."
            )
        is_shown = spec.images_key or (facts.has_column(data.image_key) and not spec.hides_images and student.processor)
        if is_shown and spec.keys_in_use and files.summary.image_token_id is None:
            yield Refusal(
                f"The data has images for {teacher.named}, which has no processor that verl can load. If it reads "
                f"only text, set {key}=[], and {teacher.setting('prompt_key')} to a column that describes them."
            )
        if facts.has_column(data.video_key, data.audio_key) and (spec.keys_in_use or teacher.url):
            yield Refusal(
                f"With {teacher.keys_in_use or teacher.setting('url')}, the data's videos and sounds cannot reach the "
                "teacher. It must have the student's processor and prompt, and a placement other than url."
            )
        if spec.has_teacher_processor and (loop := custom_loop(config, facts)):
            yield Refusal(
                f"{teacher.named} has another processor than the student, so it needs a prompt of its own, and your "
                f"agent loop ({loop}) may make another. Set {teacher.setting('model_path')} to a model with the "
                "student's processor."
            )


RULES = (student_can_see, teachers_can_see)
