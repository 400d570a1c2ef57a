"""A row's id is its key in TransferQueue. verl sends the ranks the rows without their keys, so we send those along."""

from typing import Any

import numpy as np
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.protocol import DataProto
from verl.single_controller.base.decorator import make_nd_compute_dataproto_dispatch_fn
from verl.utils import tensordict_utils

from verl_opd.integration.batch.batch_layout import ROW_ID

ON_ACTOR_RANKS = make_nd_compute_dataproto_dispatch_fn(mesh_name="actor")


def _dispatch_with_ids(workers: Any, batch: KVBatchMeta) -> Any:
    """verl splits every argument alike, so each rank gets the ids of its own rows."""
    ids = DataProto(non_tensor_batch={ROW_ID: np.array(batch.keys, dtype=object)})
    return ON_ACTOR_RANKS["dispatch_fn"](workers, batch, ids)


# The driver passes a batch, and the worker's method gets a second argument for `with_row_ids`.
ON_ACTOR_RANKS_WITH_IDS = ON_ACTOR_RANKS | {"dispatch_fn": _dispatch_with_ids}


def with_row_ids(data: TensorDict, ids: DataProto | None) -> TensorDict:
    """Without `ids`, the batch has them already."""
    if ids is not None:
        tensordict_utils.assign_non_tensor(data, **{ROW_ID: ids.non_tensor_batch[ROW_ID].tolist()})
    return data
