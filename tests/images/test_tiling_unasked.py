"""A picture or a batch that is too large is cut up only where the answer stays the same."""

import numpy as np
import onnx
import pytest

import anygpu
from anygpu.session.cpu import provider
from tests.checking import random
from tests.images.models import assert_within, parse

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 600, 3), np.uint8)
PIXELS[:, 300:] //= 4
WEIGHTS = {
    "k": random(3, 3, 3, 3) / 4,
    "ones": np.ones(3, np.float32),
    "twice": np.float32([1, 1, 2, 2]),
    "margins": np.int64([0, 0, 1, 1] * 2),
    "channels": np.int64([1]),
    "across": np.int64([3]),
}
CONV = "Conv <pads = [1, 1, 1, 1]>"
LOCAL = {
    "far": "a = Conv <pads = [1, 40, 1, 40], dilations = [1, 40]> (x, k) y = Add(a, x)",
    "one-sided": "y = Conv <pads = [0, 0, 2, 60], dilations = [1, 30]> (x, k)",
    "reflected": 'p = Pad <mode = "reflect"> (x, margins) y = Conv(p, k)',
    "U": f"""a = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        b = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (a, k) c = {CONV} (b, k)
        d = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]> (c, k)
        e = Resize <mode = "cubic"> (d, "", twice) y = Concat <axis = 1> (e, x)""",
    "channels last": f"""a = {CONV} (x, k) t = Transpose <perm = [0, 2, 3, 1]> (a)
        n = LayerNormalization(t, ones) y = Transpose <perm = [0, 3, 1, 2]> (n)""",
    "mask": "s = Softmax <axis = 1> (x) y = ReduceMax <keepdims = 0> (s, channels)",
}
GLOBAL = {
    "instance norm": "y = InstanceNormalization(x, ones, ones)",
    "squeeze and excite": "m = GlobalAveragePool(x) y = Mul(x, m)",
    "mean of a row": "m = ReduceMean(x, across) y = Sub(x, m)",
    "softmax of a row": "y = Softmax(x)",
    "size": "n = Size(x) f = Cast <to = 1> (n) y = Div(x, f)",
    "corners": """y = Resize <mode = "linear", coordinate_transformation_mode = "align_corners">
        (x, "", twice)""",
    "wrapped": 'p = Pad <mode = "wrap"> (x, margins) y = Conv(p, k)',
    "shrinking": "y = Conv(x, k)",
}


def session_of(body, device="cpu", fallback=True, **format):
    model = parse("(float[n, 3, h, w] x) => (float y)", body)
    model.opset_import[0].version = 19
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in WEIGHTS.items())
    images = anygpu.ImageFormat(range=(0, 1), overlap=0, **format)
    return anygpu.Session(model, device, fallback=fallback, images=images)


@pytest.fixture
def shortage(monkeypatch):
    """Once called, the CPU has room for only so many columns."""

    def begin(columns):
        run = provider.Provider.run

        def limited(self, feeds):
            if len(feeds["x"]) * feeds["x"].shape[3] > columns:
                raise anygpu.OutOfMemoryError("no room")
            return run(self, feeds)

        monkeypatch.setattr(provider.Provider, "run", limited)

    return begin


@pytest.mark.parametrize("name", LOCAL)
def test_tiles_reach_as_far_as_the_model_sees(name, shortage):
    session = session_of(LOCAL[name])
    whole = session.run({"x": PIXELS})["y"]
    shortage(256)
    with pytest.warns(anygpu.AssumptionWarning, match="tiles of 256"):
        assert_within(1e-4, session.run({"x": PIXELS})["y"], whole)


@pytest.mark.parametrize(
    ("body", "format"), [*((x, {}) for x in GLOBAL.values()), ("y = Neg(x)", {"multiple": 16})]
)
def test_no_tiles_where_they_would_differ(body, format, shortage):
    shortage(512)
    with pytest.raises(anygpu.OutOfMemoryError, match="no room"):
        session_of(body, **format).run({"x": PIXELS})


def test_a_batch_is_split_unless_its_pictures_meet(shortage):
    session, batch = session_of(GLOBAL["instance norm"]), [PIXELS, PIXELS // 2]
    whole = session.run({"x": batch})["y"]
    shortage(600)
    assert_within(1e-5, session.run({"x": batch})["y"], whole)
    with pytest.raises(anygpu.OutOfMemoryError, match="no room"):
        session_of("m = ReduceMean(x) y = Sub(x, m)").run({"x": batch})


def test_instance_normalisation_beyond_the_memory_limit(device):
    small = anygpu.Device(device.info.id, memory_limit="2M")
    body, picture = GLOBAL["instance norm"], np.tile(PIXELS, (10, 1, 1))
    with pytest.warns(anygpu.FallbackWarning, match="memory"):
        y = session_of(body, small).run({"x": picture})["y"]
    assert_within(1e-4, y, session_of(body).run({"x": picture})["y"])
    with pytest.raises(anygpu.OutOfMemoryError):
        session_of(body, small, fallback=False).run({"x": picture})
