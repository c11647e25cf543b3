"""Names for a classifier's results."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anygpu import files
from anygpu.errors import InputError
from anygpu.ir import dtypes

# The longer marks come first, since UTF-32's starts like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {files.reason(error)}") from error
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} of {path} is not Unicode; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not text, or is UTF-16 without a mark; save it as UTF-8")
    return text


def _from_json(path: Path, text: str) -> list[str]:
    """A list, a map from numbers, or a Hugging Face configuration with such a map in it."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    with contextlib.suppress(KeyError, TypeError, IndexError):
        if isinstance(found, dict):
            names = found.get("id2label", found)
            found = [names[str(number)] for number in range(len(names))]
        if isinstance(found, list):
            names = [name[-1] if isinstance(name, list) else name for name in found]
            return ["" if name is None else str(name) for name in names]
    raise InputError(f"{path} has no list of labels, and no map to them from 0, 1, ...")


def read_labels(path: Path) -> list[str]:
    text = _text(path)
    if path.suffix.lower() == ".json":
        labels = _from_json(path, text)
    else:  # blank lines within keep their place, since the place is the class
        labels = [line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip().rstrip("\x1a"))]
    if not any(labels):
        raise InputError(f"{path} has no labels")
    return labels


def _scores(results: Mapping[str, Any], count: int) -> Any:
    """[rows, classes], from the first output that has a score for each label."""
    arrays = [
        np.array([list(row.values()) for row in x], np.float32)
        if isinstance(x, list) and x and isinstance(x[0], dict)
        else x
        for x in results.values()
    ]
    numbers = [x for x in arrays if isinstance(x, np.ndarray) and x.dtype in dtypes.NUMBERS]
    # Integers come last: a class for each of as many rows as there are labels has the shape too.
    for array in sorted(numbers, key=lambda x: x.dtype not in dtypes.FLOATS):
        sides = [side for side in array.shape if side != 1]
        if sides[-1:] == [count] and len(sides) <= 2:
            return array.astype(np.float64).reshape(-1, count)
    shapes = {name: list(x.shape) for name, x in results.items() if isinstance(x, np.ndarray)}
    raise InputError(f"there are {count} labels, but no output has that many scores: {shapes}")


def top_classes(
    results: Mapping[str, Any], labels: Sequence[str], most: int
) -> Iterator[list[str]]:
    """The lines for each row of a batch. Scores that are not probabilities go through a softmax."""
    for scores in _scores(results, len(labels)):
        if not np.isfinite(scores.max()):
            raise InputError("the model's scores are not finite numbers")
        if not (scores.min() >= 0 and scores.max() <= 1.001):  # a softmax may round above 1
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        best = np.argsort(-scores, kind="stable")[:most]
        yield [f"{scores[number]:6.1%}  {labels[number] or number}" for number in best]
