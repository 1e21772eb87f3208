"""Asking Ray's autoscaler whether it could ever add a node with room for a trial.

Ray has no public way to ask. Callers must do without the answer if these names have changed.
"""

import re
import time

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup

_ANSWER_SECONDS = 20  # An autoscaler looks at the cluster every five.
# Where nodes are started by hand, version 1 runs only to report on them, under these names.
_STARTED_BY_HAND = re.compile(rb"node_[0-9a-f]{56}")


def can_add(wanted: list[dict[str, float]]) -> bool | None:
    """Reserve the bundles and see what the autoscaler makes of that. None if it doesn't say."""
    if not is_autoscaler_v2(fetch_from_server=True):
        status = internal_kv_get_gcs_client().internal_kv_get(b"__autoscaling_status", None)
        return None if status and not _STARTED_BY_HAND.search(status) else False
    group = ray.util.placement_group(wanted)
    try:
        return _autoscalers_answer(group)
    finally:
        ray.util.remove_placement_group(group)


def _autoscalers_answer(group: PlacementGroup) -> bool | None:
    name, asked_at, deadline = group.id.hex(), None, time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        if group.wait(0.2):
            return True
        status = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status())
        cluster, scaler = status.cluster_resource_state, status.autoscaling_state
        if asked_at is None:
            if any(name in each.details for each in cluster.pending_gang_resource_requests):
                asked_at = cluster.cluster_resource_state_version
        elif scaler.last_seen_cluster_resource_state_version > asked_at:
            return not any(name in no.details for no in scaler.infeasible_gang_resource_requests)
    return None
