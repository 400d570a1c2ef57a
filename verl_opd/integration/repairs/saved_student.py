"""Writes the `huggingface` folder of a checkpoint, so that transformers loads the student as it was trained.

Patches 0022, 0023, 0024 and 0027 fix parts of verl's export. Ours stays on, since only a whole save could show that
verl's is right for this model. It uses none of verl's export, so it is right on any verl.
"""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from verl_opd.integration.repairs.whole_weights import skeleton_of, whole_weights
from verl_opd.models.saved_config import dtype_name_of, with_original_token_ids, with_setting, without_attention_kernel
from verl_opd.models.skeleton import quietly
from verl_opd.models.weights import find_json, read_headers
from verl_opd.whole_file import replace_when_whole


def export_in_place_of_verl(engine: Any) -> None:
    """On FSDP. verl writes an adapter under peft's names, and fails on some architectures and generation configs."""
    manager = engine.checkpoint_manager
    if not manager.should_save_hf_model:
        return
    manager.checkpoint_save_contents = [part for part in manager.checkpoint_save_contents if part != "hf_model"]
    save_the_rest = manager.save_checkpoint

    def save_checkpoint(local_path: str, **options: Any) -> None:
        # First, since verl ends by deleting older checkpoints.
        _export(engine, Path(local_path) / "huggingface")
        save_the_rest(local_path=local_path, **options)

    manager.save_checkpoint = save_checkpoint


def _export(engine: Any, folder: Path) -> None:
    from transformers import GenerationConfig

    is_writer = dist.get_rank() == 0
    weights = {name: weight.to("cpu", copy=True) for name, weight in whole_weights(engine) if is_writer}
    if is_writer:
        skeleton = skeleton_of(engine)
        for tied, source in skeleton.all_tied_weights_keys.items():
            if torch.equal(weights[tied], weights[source]):
                del weights[tied]
        skeleton.generation_config = GenerationConfig()
        with quietly():
            skeleton.save_pretrained(folder, state_dict=weights)
    dist.barrier()


def finish_saved_student(actor_folder: Path, stop_ids: Sequence[int], model: Any) -> None:
    """`model` is verl's `HFModelConfig`."""
    from transformers import GenerationConfig

    generation = copy.deepcopy(model.generation_config) or GenerationConfig()
    generation.eos_token_id, generation._from_model_config = list(stop_ids), False
    for config_file in actor_folder.glob("**/huggingface/config.json"):
        # `save_pretrained` refuses settings that loading accepts, such as a temperature without `do_sample`.
        generation.to_json_file(config_file.with_name("generation_config.json"), use_diff=True)
        _correct_config(config_file, model)


def _correct_config(config_file: Path, model: Any) -> None:
    """transformers rounds the weights to the config's dtype, which verl takes from the model that it started with."""
    stated = json.loads(config_file.read_bytes())
    config = without_attention_kernel(stated)
    if original := find_json(model.local_hf_config_path, "config.json"):
        overridden = model.override_config.get("model_config", model.override_config)
        config = with_original_token_ids(config, original, overridden)
    if dtype := dtype_name_of(read_headers(config_file.parent.glob("*.safetensors")).values()):
        config = with_setting(config, "dtype", dtype)
    if config != stated:
        with replace_when_whole(config_file) as draft:
            draft.write_text(json.dumps(config, indent=2))
