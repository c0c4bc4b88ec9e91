"""The arithmetic of gossip, on whichever device the models are."""

import math
from collections.abc import Sequence

import torch

from fedctl.params import Params

Share = tuple[Params, float]
"""A model and its weight."""


def mix(shares: Sequence[Share]) -> Share:
    """The weighted mean and the total weight. Two models take one pass, and one takes none. Nothing given changes."""
    mean, total = shares[0][0].widened(), shares[0][1]
    for params, weight in shares[1:]:
        total += weight
        mean.lerp_(params, weight / total)
    return mean.narrowed(), total


def distance_from(centre: Params, models: Sequence[Params]) -> float:
    """The root mean square of the Euclidean distances between the models' trained weights and the centre's."""
    norms = []
    for group, middle in enumerate(centre.widened().weight_flats()):
        difference = torch.empty_like(middle)
        for params in models:
            torch.sub(params.weight_flats()[group], middle, out=difference)
            norms.append(torch.linalg.vector_norm(difference))
    return math.hypot(*torch.stack(norms).tolist()) / math.sqrt(len(models)) if norms else 0.0
