"""One session, run at several sizes."""

import numpy as np
import pytest

from tests.onnx.cases import Case, Fixed, each, normal, open_session

IMAGE = normal(1, 4, 20, 22)
WEIGHTS = Fixed(normal(4, 4, 3, 3))
CELL = Fixed(normal(1, 16, 4)), Fixed(normal(1, 16, 4, seed=1))


def check_sizes(case, shapes, device):
    model, feeds = case.build()
    session = open_session(model, device)
    for shape in shapes:
        case.compare(session, model, feeds | {"x0": normal(*shape)})
        yield session.report().compilations


@each(
    Case("Conv", IMAGE, WEIGHTS, auto_pad="SAME_UPPER", strides=[2, 2]),
    Case("ConvTranspose", IMAGE, WEIGHTS, strides=[2, 2], pads=[1, 1, 1, 1]),
    Case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    Case("Resize", IMAGE, None, [1, 1, 1.5, 0.75], mode="linear"),
    Case("Resize", IMAGE, None, None, [1, 4, 9, 40], mode="cubic", atol=1e-4),
    Case("Pad", IMAGE, [0, 0, 2, 3, 0, 0, 1, 4], mode="reflect"),
    Case("Slice", IMAGE, [2, -2], [-3, 0], [2, 3], [2, -3]),
    Case("Softmax", IMAGE, opset=11, axis=2),
    Case("TopK", IMAGE, [3], outputs=2),
)
def test_a_new_image_size_compiles_nothing(case, device):
    shapes = [(1, 4, 21, 23), (1, 4, 22, 21), (1, 4, 19, 26)]
    assert len(set(check_sizes(case, shapes, device))) == 1


@each(
    Case("LSTM", normal(1, 1, 4), *CELL, outputs=3, hidden_size=4, direction="reverse"),
    Case("Add", normal(1, 1, 4), Fixed(normal(3, 1))),
    Case("Squeeze", normal(1, 1, 4)),
)
def test_sizes_of_one_are_not_assumed_for_ever(case, device):
    list(check_sizes(case, [(1, 1, 4), (6, 3, 4), (1, 3, 4)], device))


def test_a_length_that_the_data_decides(device):
    case = Case("NonZero", np.zeros((4, 50), bool))
    model, _ = case.build()
    session = open_session(model, device)
    for threshold in (0, 1, 9, -9):
        case.compare(session, model, {"x0": normal(4, 50) > threshold})


@pytest.mark.parametrize(
    ("op", "mean", "deviation"), [("Normal", 0, 1), ("Uniform", 0.5, 12**-0.5)]
)
def test_random_numbers_are_new_in_each_run(op, mean, deviation, device):
    model, feeds = Case(f"Random{op}Like", normal(100, 100)).build()
    session = open_session(model, device)
    first, second = (session.run(feeds)["y0"].ravel() for _ in range(2))
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.06)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
