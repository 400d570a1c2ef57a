"""Imports Megatron-Bridge, verl's default, for the Llama and Qwen families alone."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

# These must first see that TransformerEngine is missing.
import megatron.core.distributed
import megatron.core.models.gpt
import megatron.core.optimizer
import megatron.core.utils
from packaging.version import Version

_ABSENT = ("transformer_engine", "modelopt")
_FAMILIES = ("llama.llama_bridge", "qwen.qwen2_bridge", "qwen.qwen3_bridge", "qwen.qwen3_moe_bridge")


class _AnyClass(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _AnyClass(name, (), {})


class _AnyModule(ModuleType):
    """Stands for a package that the bridge imports, but calls only for fp8 or quantized models."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, (lambda model: False) if name == "is_quantized" else _AnyClass(name, (), {}))
        return getattr(self, name)


class _AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in _ABSENT else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _AnyModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


@contextmanager
def _absent_packages() -> Iterator[None]:
    sys.meta_path.append(finder := _AbsentPackages())
    yield
    sys.meta_path.remove(finder)
    for name in [name for name in sys.modules if name.split(".")[0] in _ABSENT]:
        del sys.modules[name]


def _without_init(name: str) -> Any:
    """Stands for a package whose `__init__` imports every model family, and so their kernels."""
    parent, _, child = name.rpartition(".")
    package = sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    setattr(sys.modules[parent], child, package)
    return package


class _DataParallelConfig(megatron.core.distributed.DistributedDataParallelConfig):
    """Stands for the bridge's subclass, whose module imports its whole training framework."""

    def finalize(self) -> None:
        pass


def _adapters_only(chunks: dict[str, dict[str, Any]], peft: Any) -> dict[str, dict[str, Any]]:
    """Stands for the bridge's filter for LoRA checkpoints, which lies in that framework too."""
    return {
        chunk: {
            name: shard
            for name, shard in shards.items()
            if peft.adapter_key_filter(name) and "_extra_state" not in name
        }
        for chunk, shards in chunks.items()
    }


def _adapt_after_the_norm(linear: Any, **options: Any) -> Any:
    """Stands for the bridge's branch for TransformerEngine, in which an adapter reads a fused norm's output."""
    if hasattr(linear, "return_layernorm_output"):
        linear.return_layernorm_output = True
    return sys.modules["megatron.bridge.peft.utils"].get_adapter_attributes_from_linear(linear, **options)


bridge = _without_init("megatron.bridge")
for _package in ("models", "models.llama", "models.qwen"):
    _without_init(f"megatron.bridge.{_package}")
sys.modules["megatron.bridge.training.config"] = SimpleNamespace(DistributedDataParallelConfig=_DataParallelConfig)
sys.modules["megatron.bridge.training.checkpointing"] = SimpleNamespace(
    apply_peft_adapter_filter_to_state_dict=_adapters_only
)
sys.modules["megatron.core.post_training.modelopt.gpt.model_specs"] = _AnyModule("model_specs")
# Stands for a TransformerEngine too old for any feature that is asked about.
megatron.core.utils._te_version = Version("0")
with _absent_packages():
    bridge.AutoBridge = importlib.import_module("megatron.bridge.models.conversion.auto_bridge").AutoBridge
    for _family in _FAMILIES:
        importlib.import_module(f"megatron.bridge.models.{_family}")
    importlib.import_module("megatron.bridge.peft.lora").get_adapter_attributes_from_linear = _adapt_after_the_norm
# LoRA would take the empty classes above for TransformerEngine's.
sys.modules["megatron.bridge.peft.utils"].HAVE_TE = False
