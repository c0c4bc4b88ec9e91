import numpy as np
from numpy.typing import NDArray

from fedctl import Population, Problem, SpecError


def data_sizes(population: Population, path: str) -> NDArray[np.int64]:
    """Each client's number of examples, for the component at this path of the job."""
    if (sizes := population.clients.num_samples) is None:
        raise SpecError([Problem(path, "goes by the clients' numbers of examples, so the job needs data")])
    return sizes
