"""Flower's `Context`, with its `state` kept in `client.state`."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

import torch

from fedctl import Client, missing_extra

Scalar = bool | int | float | str
_STATE = "flower"
_TELEMETRY = "FLWR_TELEMETRY_ENABLED"


def import_flower() -> None:
    """Flower reads its telemetry switch once, on import, so the host's environment can be put back."""
    before, os.environ[_TELEMETRY] = os.environ.get(_TELEMETRY), "0"
    try:
        importlib.import_module("flwr.client")
    except ImportError:
        raise missing_extra("flower") from None
    finally:
        os.environ.pop(_TELEMETRY) if before is None else os.environ.update({_TELEMETRY: before})


def context_of(client: Client, run_config: Mapping[str, Scalar], node_config: Mapping[str, Scalar]) -> Any:
    from flwr.common import Context, serde
    from flwr.proto.recorddict_pb2 import RecordDict

    stored = client.state[_STATE].cpu().numpy().tobytes() if _STATE in client.state else b""
    return Context(
        run_id=0,
        node_id=client.index + 1,
        node_config={"partition-id": client.index, "num-partitions": client.job.num_clients, **node_config},
        state=serde.recorddict_from_proto(RecordDict.FromString(stored)),
        run_config=dict(run_config),
    )


def store_state(context: Any, client: Client) -> None:
    from flwr.common import serde

    if encoded := serde.recorddict_to_proto(context.state).SerializeToString():
        client.state[_STATE] = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
    else:
        client.state.pop(_STATE, None)
