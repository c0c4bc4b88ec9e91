"""Two small reference models. Both are plain ``nn.Sequential``s, so their weights load into one written by hand."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import nn

from fedctl import Registry, hookimpl


def mlp(sizes: Annotated[list[PositiveInt], Field(min_length=2)]) -> nn.Sequential:
    """A perceptron with ReLU between its layers. It flattens its input.

    Args:
        sizes: The width of the input, of each hidden layer, and of the output.
    """
    layers = [layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def lenet(
    num_classes: PositiveInt = 10, in_channels: PositiveInt = 1, image_size: Annotated[int, Field(ge=16)] = 28
) -> nn.Sequential:
    """LeNet-5, with ReLU and max pooling.

    Args:
        num_classes: The width of the output.
        in_channels: The channels of an image.
        image_size: The height and width of an image.
    """
    side = ((image_size - 4) // 2 - 4) // 2
    return nn.Sequential(
        *(nn.Conv2d(in_channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *mlp([16 * side * side, 120, 84, num_classes]),
    )


@hookimpl
def register(registry: Registry) -> None:
    registry.add("model", "mlp", mlp)
    registry.add("model", "lenet", lenet)
