"""The `arrays` loader: examples that are already tensors."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from pydantic import PositiveFloat
from torch import Tensor
from torch.utils.data import TensorDataset

from fedctl import SpecError, suggestion
from fedctl_plugins.data.sources import ByClient, Files, by_client, for_engine, refusal, rows_by_value


def arrays(
    path: Files,
    features: str = "x",
    label: str = "y",
    split_by: str | None = None,
    test_path: Files | None = None,
    test_features: str | None = None,
    test_label: str | None = None,
    dtype: Literal["float32", "float64", "int64"] = "float32",
    divide_by: PositiveFloat = 1.0,
) -> dict[str, Any]:
    """Named arrays in `.npz` or `.safetensors` files, with one example along the first axis.

    Args:
        path: One file, or a file for each client by name.
        features: The array of inputs.
        label: The array of targets: integers for classes, and floats for regression.
        split_by: An array that names each example's client.
        test_path: Test examples: one central file, or a file for each client by name.
        test_features: The array of test inputs, in `test_path` or else in `path`.
        test_label: The array of test targets, likewise.
        dtype: What the inputs become. Token numbers need `int64`.
        divide_by: Divides the inputs, such as by 255 for images.
    """
    if split_by is not None and not isinstance(path, Path):
        raise refusal("these files are already one for each client", "split_by")
    if dtype == "int64" and divide_by != 1:
        raise refusal("integer inputs cannot be divided", "divide_by")
    if test_path is None and (test_features is None) != (test_label is None):
        raise refusal("without a test_path, give both test_features and test_label", "test_features")

    def load(files: Files | None, inputs: str, targets: str, owners: str | None = None) -> object:
        parts: ByClient[tuple[Tensor, Tensor]] = {}
        for client, file in by_client(files).items():
            found = _read(file, [inputs, targets, *filter(None, [owners])])
            x = _converted(file, inputs, found[inputs], getattr(torch, dtype))
            x, y = x if divide_by == 1 else x / divide_by, _converted(file, targets, found[targets], None)
            if owners is None:
                parts[client] = x, y
            else:
                parts |= {name: (x[rows], y[rows]) for name, rows in _rows_by_client(file, owners, found[owners])}
        return for_engine(parts, lambda tensors: TensorDataset(*tensors))

    train = load(path, features, label, split_by)
    if train is None:
        raise refusal("there are no files")
    test = load(test_path or (path if test_features else None), test_features or features, test_label or label)
    return {"train": train, "test": test}


def _read(path: Path, names: list[str]) -> dict[str, Any]:
    """NumPy arrays or tensors, of one length."""

    def check_names(available: Collection[str]) -> None:
        for name in names:
            if name not in available:
                raise refusal(f"{path} has no array {name!r}{suggestion(name, available)}")

    if (suffix := path.suffix.lower()) not in (".npz", ".safetensors"):
        raise refusal(f"{path} is neither .npz nor .safetensors")
    try:
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                check_names(archive.files)
                found: dict[str, Any] = {name: np.asarray(archive[name]) for name in names}
        else:
            with safetensors.safe_open(path, "pt") as tensors:
                check_names(tensors.keys())
                # Copies, which do not change if the file does.
                found = {name: tensors.get_tensor(name).clone() for name in names}
    except SpecError:
        raise
    except Exception as error:  # for a damaged file, zipfile and NumPy raise a dozen kinds
        raise refusal(f"cannot read {path}: {error}") from None
    lengths = {array.shape[0] if array.ndim else 0 for array in found.values()}
    if len(lengths) > 1 or lengths == {0}:
        shapes = ", ".join(f"{name!r} has shape {list(array.shape)}" for name, array in found.items())
        raise refusal(f"{path}: the arrays must have one length, above 0, but {shapes}")
    return found


def _rows_by_client(path: Path, name: str, owners: Any) -> list[tuple[str, NDArray[np.int64]]]:
    with contextlib.suppress(TypeError, ValueError, SystemError):  # the last: NumPy's, for text that is not Unicode
        if (owners := np.asarray(owners)).ndim == 1 and owners.dtype.kind in "iuSU":
            return [(key.decode() if isinstance(key, bytes) else str(key), rows) for key, rows in rows_by_value(owners)]
    raise refusal(f"{path}, array {name!r}: expected a client's name for each example, as text or integer", "split_by")


def _converted(path: Path, name: str, array: Any, dtype: torch.dtype | None) -> Tensor:
    """Without a ``dtype``, floats become float32 and the rest int64."""
    place = f"{path}, array {name!r}"
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.itemsize <= 8:
        array = torch.from_numpy(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))
    if not isinstance(array, Tensor) or array.is_complex():
        raise refusal(f"{place}: expected real numbers, but it holds {array.dtype}")
    if dtype is torch.int64 and array.is_floating_point():
        raise refusal(f"{place}: it holds {array.dtype}, and making that int64 would cut off fractions", "dtype")
    tensor = array.to(dtype or (torch.float32 if array.is_floating_point() else torch.int64))
    if array.is_floating_point() and not tensor.sum().isfinite() and not (finite := tensor.isfinite()).all():
        raise refusal(f"{place}: the example at index {int((~finite).nonzero()[0, 0])} holds a NaN or an infinity")
    return tensor
