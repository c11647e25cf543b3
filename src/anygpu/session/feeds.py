"""Checks a run's inputs against what the model declares."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.images.inputs import ImageInput
from anygpu.images.picture import KINDS
from anygpu.ir.dtypes import native, refuse_masked
from anygpu.module.interface import Interface, TensorInfo
from anygpu.module.module import Key
from anygpu.runtime.memory.tensor import Tensor


def _shape_text(info: TensorInfo) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in info.shape or ())}]"


def _from_python(info: TensorInfo, given: Any) -> Any:
    """Lists and numbers have no type of their own, so they take the model's if nothing is lost."""
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"input {info.name!r} is not an array: {error}") from None
    if hasattr(given, "dtype") or info.dtype is None or array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(info.dtype)
    exact = info.dtype.kind not in "biu" or np.array_equal(converted, array)
    return converted if exact else array


def _plain(given: Any) -> Any:
    """ONNX Runtime would misread the arrays of a sequence in the other byte order."""
    if isinstance(given, list):
        return [_plain(item) for item in given]
    return native(given) if isinstance(given, np.ndarray) else given


def _checked(info: TensorInfo, given: Any, is_image: bool) -> Any:
    if info.dtype is None:
        return _plain(given)
    data = given if isinstance(given, Tensor) else _from_python(info, given)
    if data.dtype != info.dtype:
        if info.dtype.kind == "O" and data.dtype.kind in "US":
            data = np.asarray(data, object)
        elif data.dtype.newbyteorder("=") == info.dtype:
            data = np.asarray(data, info.dtype)
        else:
            is_other = data is not given and data.shape == () and data.dtype.kind in "OS"
            kind = type(given).__name__ if is_other else data.dtype
            # Floats and signed integers were meant as a tensor.
            hint = f"; a picture is {KINDS}" if is_image and data.dtype.kind in "OSu" else ""
            raise InputError(f"input {info.name!r} must be {info.dtype}, but is {kind}{hint}")
    if not has_shape(info, data.shape):
        raise InputError(
            f"input {info.name!r} must have shape {_shape_text(info)}, but has {list(data.shape)}"
        )
    return data


def has_shape(info: TensorInfo, shape: tuple[int, ...]) -> bool:
    if info.shape is None or shape == info.shape:
        return True
    return len(shape) == len(info.shape) and all(
        size == actual or not isinstance(size, int)
        for size, actual in zip(info.shape, shape, strict=True)
    )


def _fits(info: TensorInfo, given: Any) -> bool:
    is_array = isinstance(given, np.ndarray)
    return is_array and given.dtype == info.dtype and has_shape(info, given.shape)


class _Fixed:
    """Picks from a shape the sizes that the model fixes, faster than a loop would."""

    def __init__(self, info: TensorInfo) -> None:
        shape = info.shape or ()
        axes = [axis for axis, size in enumerate(shape) if isinstance(size, int)]
        self.of = operator.itemgetter(*axes) if axes else operator.itemgetter(slice(0))
        self.sizes = self.of(shape)


class Feeds:
    """An input that has weights in the model, as old exporters wrote them, may be left out."""

    def __init__(self, model: Interface, images: Mapping[str, ImageInput]) -> None:
        self._images = images
        self._inputs = {name: (info, _Fixed(info)) for name, info in model.inputs.items()}
        self._required = dict.fromkeys(model.required).keys()

    def check_kind(self, inputs: object) -> None:
        if not isinstance(inputs, dict) and not isinstance(inputs, Mapping):
            kind = type(inputs).__name__
            raise InputError(
                f"expected a dict with the inputs {list(self._required)}, but got {kind}"
            )

    def check_names(self, inputs: Mapping[str, Any]) -> None:
        self.check_kind(inputs)
        if inputs.keys() != self._required:
            self.check_known(inputs)
            if missing := [name for name in self._required if name not in inputs]:
                raise InputError(f"input {missing[0]!r} is missing; {self._expected}")

    def __call__(self, inputs: Mapping[str, Any], has_right_names: bool = False) -> dict[Key, Any]:
        if not has_right_names and (type(inputs) is not dict or inputs.keys() != self._required):
            self.check_names(inputs)
        data: dict[Key, Any] = {}
        for name, given in inputs.items():
            info, fixed = self._inputs[name]
            if type(given) is np.ndarray and given.dtype is info.dtype:
                shape = given.shape
                if len(shape) == len(info.shape or ()) and fixed.of(shape) == fixed.sizes:
                    data[name] = given
                    continue
            refuse_masked(given, f"input {name!r}")
            image = self._images[name]
            pictures = image.pictures(given, functools.partial(_fits, info))
            data[name] = pictures or _checked(info, given, image.expects_pictures)
        return data

    def one(self, name: str, given: Any) -> Any:
        self.check_known([name])
        return self({name: given}, has_right_names=True)[name]

    def takes_numbers(self, name: str) -> bool:
        """A string is then a picture's path."""
        dtype = self._inputs[name][0].dtype if name in self._inputs else None
        return dtype is not None and dtype.kind != "O"

    def check_known(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self._inputs]:
            raise InputError(f"there is no input {unknown[0]!r}; {self._expected}")

    @property
    def _expected(self) -> str:
        return f"the model's inputs are {list(self._required)}"
