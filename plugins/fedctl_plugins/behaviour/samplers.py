"""Ways to choose among the idle clients."""

from dataclasses import dataclass

import numpy as np

from fedctl import IdleClients


@dataclass
class Uniform:
    """Every idle client is equally likely."""

    def __call__(self, count: int, idle: IdleClients, rng: np.random.Generator) -> list[int]:
        # Trying random clients costs the same for a million as for a thousand, and fails only when few are idle.
        chosen: dict[int, None] = {}
        if 4 * count <= idle.total:
            for index in rng.integers(idle.total, size=2 * count + 8).tolist():
                if index in idle:
                    chosen[index] = None
                    if len(chosen) == count:
                        return list(chosen)
        return rng.permutation(idle.indices())[:count].tolist()  # type: ignore[no-any-return]
