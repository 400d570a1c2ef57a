"""The private names of verl, TransferQueue and Ray behind a launch's reservations and its waiting."""

import importlib.util
from pathlib import Path

import pytest

SOURCE = {
    "verl/single_controller/ray/base.py": [
        'bundle = {"CPU": self.max_colocate_count}',
        "placement_group(bundles=bundles, strategy=strategy",
        "self._check_resource_available()",
    ],
    "transfer_queue/interface.py": [
        "if _TQ_CONTROLLER is None:\n            _TQ_CONTROLLER = ray.get_actor(",
        "def _init_from_existing() -> bool:",
        'name="TransferQueueController", namespace="transfer_queue"\n        ).remote(',
    ],
    "transfer_queue/storage/simple_storage.py": ["@ray.remote(num_cpus=1)\nclass SimpleStorageUnit"],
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


def test_a_placement_groups_id_ends_with_its_jobs():
    import ray

    job = ray.JobID.from_int(7)
    assert ray.PlacementGroupID.of(job).hex().endswith(job.hex())
