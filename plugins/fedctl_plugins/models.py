"""Two small reference models. Both are plain ``nn.Sequential``s, so their weights load into one written by hand."""

from itertools import pairwise
from math import prod
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from fedctl import Problem, Registry, SpecError, hookimpl


class _Flatten(nn.Flatten):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        if (width := prod(x.shape[1:])) != self.width:
            raise SpecError([Problem("model.sizes", f"starts with {self.width}, but an example has {width} values")])
        return x.flatten(1)


class _ImageConvolution(nn.Conv2d):
    def __init__(self, channels: int, side: int) -> None:
        super().__init__(channels, 6, 5)
        self.image_shape = channels, side, side

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.image_shape:
            shapes = f"takes images of shape {self.image_shape}, not {tuple(x.shape[1:])}"
            raise SpecError([Problem("model", f"{shapes}: set in_channels and image_size, or use mlp for a table")])
        return super().forward(x)


def _linear_layers(sizes: list[int]) -> list[nn.Linear | nn.ReLU]:
    return [layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), nn.ReLU())][:-1]


def mlp(sizes: Annotated[list[PositiveInt], Field(min_length=2)]) -> nn.Sequential:
    """A perceptron with ReLU between its layers. It flattens its input.

    Args:
        sizes: The width of the input, of each hidden layer, and of the output.
    """
    return nn.Sequential(_Flatten(sizes[0]), *_linear_layers(sizes))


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
        *(_ImageConvolution(in_channels, image_size), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), *_linear_layers([16 * side * side, 120, 84, num_classes])),
    )


@hookimpl
def register(registry: Registry) -> None:
    registry.add("model", "mlp", mlp)
    registry.add("model", "lenet", lenet)
