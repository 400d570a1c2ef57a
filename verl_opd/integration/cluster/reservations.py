"""Has verl and TransferQueue reserve no more of a cluster than a run needs. Ray's CPUs are only a count."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import ray

from verl_opd.integration.replacing import replaced

_CONTROLLER = "TransferQueueController"


@contextmanager
def devices_reserved(cpus_per_device: int) -> Iterator[None]:
    """Around verl's making of pools. It takes 2 or 3 CPUs for a device, and fails unless all devices are free now."""
    from verl.single_controller.ray import base
    from verl.utils.device import get_device_name

    reserve, create = base.placement_group, base.ResourcePoolManager.create_resource_pool

    def reserve_fewer_cpus(bundles: list[dict[str, float]], **options: Any) -> Any:
        return reserve([bundle | {"CPU": min(bundle["CPU"], cpus_per_device)} for bundle in bundles], **options)

    def create_even_if_busy(manager: Any, *arguments: Any, **options: Any) -> None:
        """The launch has refused a cluster that is too small, and an autoscaler adds nodes only for waiting groups."""
        try:
            create(manager, *arguments, **options)
        except ValueError:  # verl counts the free devices once it has made every pool
            if manager.resource_pool_dict.keys() != manager.resource_pool_spec.keys():
                raise
        # verl places the student's first, which may then take a part of the only node that can hold a wider pool.
        sizes = {name: max(per_node) for name, per_node in manager.resource_pool_spec.items()}
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True)[:-1]:
            manager.resource_pool_dict[name].get_placement_groups(device_name=get_device_name())

    with (
        replaced(base, "placement_group", reserve_fewer_cpus),
        replaced(base.ResourcePoolManager, "create_resource_pool", create_even_if_busy),
    ):
        yield


def give_the_job_its_own_queue(interface: ModuleType) -> None:
    """TransferQueue takes a CPU for each of its nine actors, and all jobs of a cluster would share one queue."""
    from transfer_queue.storage.simple_storage import SimpleStorageUnit

    controller, join = interface.TransferQueueController, interface._init_from_existing
    for actor in (controller, SimpleStorageUnit):
        actor._default_options["num_cpus"] = 0
    with_options = controller.options

    @functools.wraps(join)
    def join_this_jobs() -> bool:
        if interface._TQ_CONTROLLER is None:
            try:
                interface._TQ_CONTROLLER = ray.get_actor(_CONTROLLER)  # type: ignore[attr-defined]
            except ValueError:
                return False
        return bool(join())

    controller.options = lambda namespace, **options: with_options(**options)
    interface._init_from_existing = join_this_jobs  # type: ignore[attr-defined]
