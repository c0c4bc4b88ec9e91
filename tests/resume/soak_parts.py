"""The soak's model, in a module that a Ray node can import alone."""

import os
from pathlib import Path

from torch import nn


def net(roll: str):
    """Each process that builds it signs the roll. It is smooth, so that differences in rounding stay small."""
    Path(roll, str(os.getpid())).touch()
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 10)
    )
