"""The steps of an export, in order."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from verl_opd.errors import UserError, first_line
from verl_opd.export.card import Card, Model
from verl_opd.export.choice import Choice, SavedStudent, choose, saved_student
from verl_opd.export.destination import filled_when_whole, require_empty, require_room
from verl_opd.export.files import copy_files, read_json, require_no_leak, settle_code, write_json
from verl_opd.export.original import Original, original_of
from verl_opd.export.overrides import Defaults, command_of
from verl_opd.export.privacy import Privacy
from verl_opd.export.shards import Rounding, headers_as_cast, write_shards
from verl_opd.export.student import student_tensors, without_tied_copies
from verl_opd.export.template import set_template_defaults
from verl_opd.models.quantization import quantization_of
from verl_opd.models.saved_config import dtype_name_of, with_original_token_ids, with_setting, without_attention_kernel
from verl_opd.models.skeleton import build_skeleton, quietly
from verl_opd.models.tensors import tensors_in
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.scores import evaluations_in, select
from verl_opd.secrecy import HIDDEN

_MODEL = "actor_rollout_ref.model"
_MUCH_ROUNDING = 0.1


@dataclass(frozen=True)
class Request:
    run: Path
    folder: Path
    step: int | None = None
    dtype: str | None = None  # None keeps the checkpoint's
    base: str | None = None  # where the model that the run started from is now


def export(request: Request, defaults: Defaults) -> list[str]:
    """Gives the lines to print."""
    saved = None
    try:
        require_empty(request.folder)
        choice = choose(request.run, request.step)
        saved = saved_student(choice.checkpoint)
        if request.folder.resolve().is_relative_to(choice.checkpoint.path.resolve()):
            raise UserError(
                f"{request.folder} is inside the checkpoint, which its run may delete. Name another folder."
            )
        with filled_when_whole(request.folder) as draft:
            lines = list(_Export(request, choice, saved, draft).write(defaults))
            saved.require_unchanged()
        return lines
    except Exception as error:
        if saved:
            saved.require_unchanged()  # that would explain any error
        if isinstance(error, OSError | SafetensorError):
            raise UserError(
                f"Nothing was exported to {request.folder}: {first_line(error)}. Check the disk's room and permissions."
            ) from error
        raise


class _Export:
    def __init__(self, request: Request, choice: Choice, saved: SavedStudent, draft: Path) -> None:
        self._request, self._choice, self._saved, self._draft = request, choice, saved, draft
        self._launches = RunFolder(request.run).launches()
        configs = [choice.config, *(launch.config for launch in self._launches)]
        self._privacy = Privacy(configs, [request.run, request.folder])
        self._trusts_code = bool(select(choice.config, f"{_MODEL}.trust_remote_code"))

    def write(self, defaults: Defaults) -> Iterator[str]:
        """The weights come last but for the card, so that other faults cost no time."""
        request, choice, draft, privacy = self._request, self._choice, self._draft, self._privacy
        evaluations, command = evaluations_in(request.run), command_of(choice, self._launches, defaults, privacy)
        original = original_of(choice.config, request.base, needs_weights=not self._saved.has_weights)
        warnings = list(self._write_files(original))
        stop_tokens, skeleton = self._stop_tokens(), self._skeleton()
        dtype, size, rounding = self._write_weights(original, skeleton)
        cast = _describe(rounding.share) if rounding else None
        is_vision = "vision_config" in read_json(draft / "config.json")
        has_code = any(draft.glob("*.py"))
        model = Model(request.folder.resolve().name, dtype, stop_tokens, is_vision, has_code, cast)
        card = Card(model, choice, command, self._launches, evaluations, privacy)
        (draft / "README.md").write_text(card.text(), encoding="utf-8")

        yield f"Exported {choice.checkpoint.path.name}, {choice.reason}, to {request.folder} ({dtype}, {_size(size)})."
        if rounding and (rounding.share is None or rounding.share > _MUCH_ROUNDING):
            warnings.append(f"{cast} Without --dtype, the weights stay as they were trained.")
        elif cast:
            yield cast
        yield from (f"Warning: {warning}" for warning in warnings)
        yield f"Read {request.folder / 'README.md'}, and add a license, before you publish it."

    def _write_files(self, original: Original) -> Iterator[str]:
        """Yields warnings. Earlier releases left verl's values in the config."""
        draft, trained_with = self._draft, self._choice.config
        copy_files(self._saved, draft, self._privacy)
        config = without_attention_kernel(read_json(draft / "config.json"))
        overridden = select(trained_with, f"{_MODEL}.override_config") or {}
        overridden = overridden.get("model_config", overridden)
        config = {key: value for key, value in config.items() if overridden.get(key) != HIDDEN}
        if original.config:
            config = with_original_token_ids(config, original.config, overridden)
        elif config.get("pad_token_id") is not None:
            yield (
                f"config.json has pad_token_id={config['pad_token_id']}, which may be verl's, and further training "
                "would freeze that token's embedding. To check it, pass --base with the untrained student."
            )
        write_json(draft / "config.json", config)
        settle_code(draft, original, self._trusts_code)
        options = select(trained_with, "data.apply_chat_template_kwargs") or {}
        for name in dict.fromkeys(set_template_defaults(draft, options, self._privacy)):
            yield f"The chat template's option {name} holds a key or a local path, and is left out. Pass it yourself."
        require_no_leak(draft, self._saved, self._privacy)

    def _stop_tokens(self) -> list[str]:
        from transformers import AutoTokenizer

        try:
            with quietly():
                tokenizer = AutoTokenizer.from_pretrained(self._draft, trust_remote_code=self._trusts_code)
            stops = read_json(self._saved.folder / "generation_config.json").get("eos_token_id")
        except Exception as error:
            raise UserError(
                f"The tokenizer or the stop tokens in {self._saved.folder} cannot be read ({first_line(error)}). "
                "Restore them, or choose another --step."
            ) from error
        ids = stops if isinstance(stops, list) else [tokenizer.eos_token_id if stops is None else stops]
        return [tokenizer.convert_ids_to_tokens(each) or f"id {each}" for each in ids if each is not None]

    def _skeleton(self) -> Any:
        from transformers import AutoConfig

        try:
            with quietly():
                hf_config = AutoConfig.from_pretrained(self._draft, trust_remote_code=self._trusts_code)
            return build_skeleton(hf_config, self._trusts_code)
        except Exception as error:
            if self._choice.checkpoint.strategy == "megatron":  # which has code of its own
                return None
            raise UserError(
                f"transformers cannot build the model of {self._saved.folder} ({first_line(error)}). "
                "Export with the packages that the run had."
            ) from error

    def _write_weights(self, original: Original, skeleton: Any) -> tuple[str, int, Rounding | None]:
        """Gives their dtype and size, and the effect of a cast if there was one."""
        draft, asked, scratch = self._draft, self._request.dtype, self._draft / "merged"
        config = read_json(draft / "config.json")
        if self._saved.adapter:  # a merge dequantizes
            config.pop("quantization_config", None)
        elif asked and "quantization_config" in config:
            raise UserError(f"{self._saved.folder} is quantized, and cannot be cast. Leave --dtype out.")
        tensors = student_tensors(self._saved, original, skeleton, scratch, self._trusts_code)
        if skeleton:
            tensors, are_parted = without_tied_copies(tensors, skeleton)
            config = with_setting(config, "tie_word_embeddings", False) if are_parted else config
        headers = headers_as_cast(tensors, getattr(torch, asked) if asked else None, skeleton)
        dtype = asked or dtype_name_of(headers.values()) or "float32"
        if "quantization_config" not in config:
            config = with_setting({key: each for key, each in config.items() if key != "torch_dtype"}, "dtype", dtype)
        write_json(draft / "config.json", config)

        size = sum(header.nbytes for header in headers.values())
        require_room(draft, size)
        rounds = any(each.dtype not in (torch.float32, tensors[name].header.dtype) for name, each in headers.items())
        is_plain = not (skeleton and quantization_of(skeleton.config))
        readable = [file for file in original.weights if rounds and is_plain and file.endswith(".safetensors")]
        rounding = Rounding(tensors_in(readable))
        write_shards(tensors, headers, draft, rounding)
        shutil.rmtree(scratch, ignore_errors=True)
        if rounding.undoes_training:
            raise UserError(f"{dtype} rounds over 99% of what was learnt away. Leave --dtype out.")
        return dtype, size, rounding if rounds else None


def _describe(share: float | None) -> str:
    if share is None:
        return "The cast may have rounded small updates away; there were no untrained weights to compare with."
    return f"The cast moved the weights {share:.1%} as far as training did."


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
