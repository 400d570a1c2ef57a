"""Has verl's length filter measure what the student will read, such as a row's tools or a given conversation."""

import io
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, redirect_stdout
from types import SimpleNamespace
from typing import Any

import datasets
from omegaconf import DictConfig
from verl.utils.dataset import rl_dataset
from verl.utils.dataset.rl_dataset import RLHFDataset

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.turns import prompt_text
from verl_opd.config.lookups import SINGLE_TURN, given_column, template_options, validates
from verl_opd.config.seeds import validation_data
from verl_opd.data.given_answers import conversation_of, read_prompt, tools_of
from verl_opd.data.messages import BadConversation
from verl_opd.errors import first_line
from verl_opd.integration.replacing import replaced


def is_stock(dataset: Any) -> bool:
    """Whether its rows are those of its table."""
    has_table = isinstance(getattr(dataset, "dataframe", None), datasets.Dataset)
    return has_table and type(dataset).__getitem__ is RLHFDataset.__getitem__


@contextmanager
def whole_prompts_measured(config: DictConfig, is_train: bool) -> Iterator[dict[int, str]]:
    """Gives the rows that were left out because no prompt can be made of them, each with the cause.

    verl renders the prompt's column as it stands. Its only seam is the data set's class, which is the user's.
    """
    failures: dict[int, str] = {}
    verls, options = RLHFDataset.maybe_filter_out_long_prompts, template_options(config)
    column = given_column(config) if is_train else None
    default_loop = config.actor_rollout_ref.rollout.agent.default_agent_loop

    def filtered(dataset: Any, dataframe: Any) -> Any:
        has_media = {dataset.image_key, dataset.video_key, dataset.audio_key} & set(dataframe.column_names)
        if not (dataset.filter_overlong_prompts and is_stock(dataset)):
            return verls(dataset, dataframe)
        fits_with_media = _length_test_of(verls, dataset) if has_media else None
        template = ChatTemplate(dataset.tokenizer, options, dataset.processor)
        prompt_key, limit, configured = dataset.prompt_key, dataset.max_prompt_length, dataset.tool_schemas or []

        def measured(row: dict[str, Any]) -> dict[str, Any]:
            try:
                if fits_with_media:
                    return {"fits": fits_with_media(row), "failure": ""}
                is_single_turn = (row.get("agent_name") or default_loop) == SINGLE_TURN
                prompts = [(read_prompt(row[prompt_key]), (tools_of(row) if is_single_turn else []) or configured)]
                if column and isinstance(row.get(column), list):
                    prompts += _given_prompt(row, prompt_key, column, configured)
                length = max(len(template.encode(prompt_text(template, *each))) for each in prompts)
            except Exception as error:
                return {"fits": False, "failure": first_line(error)}
            return {"fits": length <= limit, "failure": ""}

        wording = f"Filtering prompts longer than {limit} tokens"
        found = dataframe.map(
            measured, remove_columns=dataframe.column_names, num_proc=dataset.num_workers, desc=wording
        )
        columns = found.to_dict()
        failures.update((number, cause) for number, cause in enumerate(columns.get("failure", ())) if cause)
        return dataframe.select([number for number, fits in enumerate(columns.get("fits", ())) if fits])

    with replaced(RLHFDataset, "maybe_filter_out_long_prompts", filtered):
        yield failures


def _length_test_of(verls_filter: Callable[[Any, Any], Any], dataset: Any) -> Callable[[dict[str, Any]], bool]:
    """verl's own, but it raises where verl would print the error and take the row for too long."""
    tests: list[Callable[[dict[str, Any]], bool]] = []

    def take_test(test: Callable[[dict[str, Any]], bool], **options: Any) -> Sized:
        tests.append(test)
        return ()

    def raise_again() -> None:
        raise

    def fits(row: dict[str, Any]) -> bool:
        with replaced(rl_dataset, "traceback", SimpleNamespace(print_exc=raise_again)):
            return tests[0](row)

    with redirect_stdout(io.StringIO()):  # it would say that no row is left
        verls_filter(dataset, SimpleNamespace(filter=take_test))
    return fits


@contextmanager
def data_sets_of_whole_prompts(config: DictConfig, warn: Callable[[str], None]) -> Iterator[None]:
    """For the trainer, which makes both of its data sets in one step."""
    from verl.trainer.ppo.v1 import trainer_base

    verls = trainer_base.create_rl_dataset

    def create(files: Any, data: DictConfig, *arguments: Any, is_train: bool, **options: Any) -> Any:
        with whole_prompts_measured(config, is_train) as failures:
            dataset = verls(
                files, data if is_train else validation_data(config), *arguments, is_train=is_train, **options
            )
        if failures and (is_train or validates(config)):
            number, cause = next(iter(failures.items()))
            warn(
                f"{len(failures):,} row(s) of data.{'train' if is_train else 'val'}_files are left out, since no "
                f"prompt can be made of them. The first is row {number + 1:,}: {cause}."
            )
        return dataset

    with replaced(trainer_base, "create_rl_dataset", create):
        yield


def _given_prompt(row: dict[str, Any], prompt_key: str, column: str, configured: list[Any]) -> list[Any]:
    try:
        conversation = conversation_of(row[prompt_key], row, column)
    except BadConversation:  # which is an error of its own, and no reason to drop the row
        return []
    return [(conversation.prompt, conversation.tools or configured)]
