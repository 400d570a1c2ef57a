"""The private names and habits of TransferQueue, Ray and torch that we rely on. Those of verl are in the contract."""

import importlib.util
import inspect
import pkgutil
from pathlib import Path

import pytest

SOURCE = {
    "transfer_queue/interface.py": [
        "if _TQ_CONTROLLER is None:\n            _TQ_CONTROLLER = ray.get_actor(",
        "def _init_from_existing() -> bool:",
        'name="TransferQueueController", namespace="transfer_queue"\n        ).remote(',
    ],
    "transfer_queue/storage/simple_storage.py": ["@ray.remote(num_cpus=1)\nclass SimpleStorageUnit"],
    "ray/remote_function.py": ["self._function = function"],
    "ray/actor.py": ["**self._default_options)", "self._default_options.copy()"],
    "ray/_private/state.py": ["def available_resources_per_node(", "actor_state_name", '"ActorClassName"', '"Pid"'],
    "ray/_private/utils.py": ["def get_num_cpus("],
    "ray/autoscaler/_private/monitor.py": ['status["autoscaler_report"] = asdict(', "DEBUG_AUTOSCALING_STATUS"],
    "ray/autoscaler/_private/util.py": ['return "node_{}".format(node_id)'],
}


@pytest.mark.parametrize("file", SOURCE)
def test_source(file):
    package, inner = file.split("/", 1)
    source = (Path(importlib.util.find_spec(package).origin).parent / inner).read_text()
    assert [text for text in SOURCE[file] if text not in source] == []


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("put", "key value overwrite namespace"), ("get", "key namespace"), ("exists", "key namespace")],
)
def test_rays_key_value_store(name, parameters):
    function = pkgutil.resolve_name(f"ray.experimental.internal_kv:_internal_kv_{name}")
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_ray_starts_its_processes_through_one_class():
    from ray._private import services

    assert "process = ConsolePopen(" in inspect.getsource(services.start_ray_process)


def test_fsdp2_pads_its_shards_inside_apply():
    from torch.distributed.fsdp import FSDPModule

    assert "reset_sharded_param()" in inspect.getsource(FSDPModule._apply)


def test_a_placement_groups_id_ends_with_its_jobs():
    import ray

    job = ray.JobID.from_int(7)
    assert ray.PlacementGroupID.of(job).hex().endswith(job.hex())
