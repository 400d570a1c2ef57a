"""Takes a dedicated teacher's output to the student's ranks through Ray's object store, past the driver."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import ray
import torch
from torch import Tensor
from verl.utils.device import get_device_id

from verl_opd.config.spec import RunSpec
from verl_opd.core.heads.linear import LinearHead
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.worker.teacher_pass import HIDDEN, TeacherOutput, score_head
from verl_opd.training.scores import RowId

Packed = dict[str, tuple[np.ndarray, torch.dtype]]
_WEIGHT = "weight"


def packed(tensors: Mapping[str, Tensor]) -> Packed:
    """As bytes: Ray would pickle all of a tensor that one is a view of, and numpy has no bf16."""
    return {name: (each.cpu().contiguous().view(torch.uint8).numpy(), each.dtype) for name, each in tensors.items()}


def unpacked(parcel: Packed, device: int | str = "cpu") -> dict[str, Tensor]:
    """Copies, so that the store can let go of the parcel."""
    return {name: torch.tensor(array, device=device).view(dtype) for name, (array, dtype) in parcel.items()}


@dataclass
class Shipment:
    """Of one teacher and one batch. The store keeps each parcel for as long as some process holds its handle."""

    rows: dict[RowId, ray.ObjectRef] = field(default_factory=dict)
    head: ray.ObjectRef | None = None  # if the rows hold hidden states. It is the same for every batch

    @staticmethod
    def joined(parts: Iterable["Shipment"]) -> "Shipment":
        whole = Shipment()
        for part in parts:
            whole.rows, whole.head = whole.rows | part.rows, whole.head or part.head
        return whole


class Sender:
    """Of one teacher, on one of its ranks."""

    def __init__(self, sends_head: bool) -> None:
        self._sends_head = sends_head
        self._head: ray.ObjectRef | None = None

    def ship(self, output: TeacherOutput) -> Shipment:
        """Empties `output` as it goes, so that the rows are not held twice."""
        shipment = Shipment({row: ray.put(packed(output.rows.pop(row))) for row in list(output.rows)})
        if self._sends_head and output.head_weight is not None:
            shipment.head = self._head = self._head or ray.put(packed({_WEIGHT: output.head_weight}))
        return shipment


class Deliveries:
    """On one of the student's ranks. It fetches only its own rows, and only if it has the student's head."""

    def __init__(self, spec: RunSpec, has_head: bool) -> None:
        self._spec, self._has_head = spec, has_head
        self._shipments: Mapping[int, Shipment] = {}
        self._heads: dict[int, Packed] = {}  # views of the node's one copy, which they keep in its store

    def receive(self, shipments: Mapping[int, Shipment]) -> None:
        self._shipments = shipments

    def open(self, teacher: int, index: ResponseIndex, rows: list[int]) -> TeacherOutput:
        shipment, output = self._shipments[teacher], TeacherOutput()
        if not (self._has_head and rows):
            return output
        if shipment.head:
            if teacher not in self._heads:
                self._heads[teacher] = ray.get(shipment.head)
            output.head_weight = unpacked(self._heads[teacher], get_device_id())[_WEIGHT]
        sampled = index.split(index.at_live("responses"))
        for row in rows:
            values = output.rows[index.row_ids[row]] = unpacked(ray.get(shipment.rows[index.row_ids[row]]))
            if (weight := output.head_weight) is not None:
                head = LinearHead(values[HIDDEN].to(weight.device), weight, self._spec.head_kernel)
                scores = score_head(self._spec, teacher, head, sampled[row].to(weight.device))
                values |= {name: each.cpu() for name, each in scores.items()}
        return output

    def clear(self) -> None:
        self._shipments = {}
