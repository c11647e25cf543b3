"""An adopted raw device. With ANYGPU_VALIDATE=1, the layer also checks its synchronisation."""

import ctypes

import numpy as np
import pytest

import anygpu
from anygpu import graphics, ops
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.instance import validation_messages
from tests.graphics.application import (
    BGRA8,
    COLOR_ATTACHMENT,
    GENERAL,
    RGBA8,
    TRANSFER_SRC,
    VALIDATES,
    Application,
)
from tests.images.models import UPSCALER, assert_within, parse

WIDTH, HEIGHT = 37, 22
FEATURES = {
    "all": lambda wanted: wanted,
    "bound buffers": lambda wanted: [x for x in wanted if x != "bufferDeviceAddress"],
    "floor": lambda _: ["timelineSemaphore"],
}


@pytest.fixture(params=FEATURES)
def app(request):
    app = Application(FEATURES[request.param])
    yield app
    app.close()


@pytest.fixture
def gpu(app):
    with graphics.VulkanDevice(**app.handles) as gpu:
        yield gpu


only_with_all = pytest.mark.parametrize("app", ["all"], indirect=True)


def scene(seed):
    """Rectangles to draw, and the picture that they make."""
    random, pixels = np.random.default_rng(seed), np.empty((HEIGHT, WIDTH, 4), np.uint8)
    places = [(0, 0, WIDTH, HEIGHT), *(random.integers(1, 11, (12, 4)) * (2, 1, 1, 1))]
    rectangles = [(*place, (*random.integers(0, 256, 3), 255)) for place in places]
    for x, y, width, height, colour in rectangles:
        pixels[y : y + height, x : x + width] = colour
    return rectangles, pixels


def wrapped(gpu, image, layout):
    return gpu.wrap_texture(image.handle, image.width, image.height, image.format, layout)


def test_frames_in_flight_render_upscale_and_draw_the_result(app, gpu, hands_off):
    small = app.image(WIDTH, HEIGHT, BGRA8)
    large, shown = (app.image(2 * WIDTH, 2 * HEIGHT, RGBA8) for _ in range(2))
    session = anygpu.Session(UPSCALER, gpu, "fp16", fallback=False)
    upscale = gpu.prepare(
        session,
        {"image": wrapped(gpu, small, COLOR_ATTACHMENT)},
        {"upscaled": wrapped(gpu, large, TRANSFER_SRC)},
    )
    results = []
    with hands_off(gpu):
        for frame in range(3):
            commands = app.begin()
            app.render(commands, small, scene(frame)[0])
            upscale.record(commands)
            app.mirror(commands, large, shown)
            results.append(app.photograph(commands, shown))
            app.submit(commands)
    app.wait()
    upscale.check()

    apart = anygpu.Session(UPSCALER, "cpu")
    for frame, result in enumerate(results):
        pixels = scene(frame)[1][..., :3]
        expected = apart.run({"image": pixels}, outputs={"upscaled": "pixels"})["upscaled"]
        assert_within(1, result[::-1, :, :3], expected)
        assert (result[..., 3] == 255).all()


def test_state_and_the_applications_buffers_carry_over_frames(app, gpu, hands_off):
    """Particles fall by a force that the application sets in each frame."""
    model = parse(
        "(float[8, 3] x, float[8, 3] v, float[3] force) => (float[8, 3] x2, float[8, 3] v2)",
        "v2 = Add(v, force)  x2 = Add(x, v)",
    )
    positions, forces = app.buffer(256), app.buffer(16)
    positions.data[:] = 0
    theirs = [gpu.wrap_buffer(x.handle, x.size, x.usage) for x in (positions, forces)]
    x, v = np.zeros((8, 3), np.float32), np.arange(24, dtype=np.float32).reshape(8, 3)
    step = gpu.prepare(
        anygpu.Session(model, gpu, fallback=False),
        {"x": theirs[0].tensor((8, 3), offset=32), "v": v, "force": theirs[1].tensor((3,))},
        {},
        carried={"x2": "x", "v2": "v"},
    )
    with hands_off(gpu):
        for frame in range(5):
            force, commands = np.float32([frame, -1, 2, 0]), app.begin()
            app.vk.CmdUpdateBuffer(commands, forces.handle, 0, 16, force.ctypes.data)
            step.record(commands)
            app.submit(commands)
            x, v = x + v, v + force[:3]
    app.wait()
    expected = np.zeros(64, np.float32)
    expected[8:32] = x.ravel()
    np.testing.assert_array_equal(positions.data.view(np.float32), expected)


def test_only_enabled_features_are_used_and_it_is_a_device_like_any(app, gpu):
    flags = set(app.handles["features"])
    for feature, flag in {"float16": "shaderFloat16", "int64": "shaderInt64"}.items():
        assert (feature in gpu.info.features) == (flag in flags)
    assert ("device-addresses" in gpu.info.features) == app.addressed

    graph = anygpu.Graph()
    x = graph.input("x", (40, 48), "float16")
    program = gpu.compile(graph, {"y": ops.softmax(x @ ops.transpose(x)), "z": ops.reduce_max(x)})
    array = np.eye(40, 48, dtype=np.float16) * 6
    results = program(x=array)
    np.testing.assert_allclose(results["y"], np.eye(40), atol=1e-3)
    assert results["z"] == 6


@only_with_all
def test_the_layer_sees_a_race_if_it_is_on(app):
    """Without this, its silence in the other tests would say nothing."""
    source, target, commands = app.buffer(16), app.buffer(16), app.begin()
    app.vk.CmdUpdateBuffer(commands, source.handle, 0, 16, bytes(16))
    region = ctypes.byref(s.BufferCopy(size=16))
    app.vk.CmdCopyBuffer(commands, source.handle, target.handle, 1, region)
    assert any("SYNC-HAZARD" in message for message in validation_messages) == VALIDATES
    validation_messages.clear()


@only_with_all
def test_nothing_reaches_a_closed_device(app, gpu):
    session = anygpu.Session(parse("(float[4] x) => (float[4] y)", "y = Neg(x)"), gpu)
    tensor, ones = gpu.empty((4,), memory="upload"), np.ones(4, np.float32)
    prepared = gpu.prepare(session, {"x": tensor}, {"y": gpu.empty((4,))})
    session.run({"x": ones})
    gpu.close()
    for use in (
        lambda: session.run({"x": ones}),
        lambda: tensor.write(ones),
        lambda: gpu.empty((4,)),
        lambda: prepared.record(app.begin()),
        lambda: gpu.wrap_texture(1, 1, 1, RGBA8, GENERAL),
    ):
        with pytest.raises(anygpu.Error, match="has been closed"):
            use()


@only_with_all
def test_bad_arguments_are_named(app, gpu):
    for change, message in [
        ({"features": []}, "created with the feature timelineSemaphore"),
        ({"features": "timelineSemaphore"}, "features must be a list"),
        ({"queue_family": 99}, "no compute family 99"),
        ({"device": None}, "device must be a Vulkan handle"),
        ({"physical_device": 8}, "not one of this instance's"),
    ]:
        with pytest.raises(anygpu.Error, match=message):
            graphics.VulkanDevice(**app.handles | change)

    buffer, image = app.buffer(20), app.image(4, 4, RGBA8)
    for call, message in [
        (lambda: gpu.wrap_buffer(buffer.handle, 20, buffer.usage), "multiple of that"),
        (lambda: gpu.wrap_buffer(buffer.handle, 16, 0x23), "USAGE_SHADER_DEVICE_ADDRESS_BIT"),
        (lambda: gpu.wrap_texture(image.handle, 4, 4, 131, GENERAL), "the format 131; the"),
        (lambda: gpu.wrap_texture(image.handle, 4, 4, RGBA8, 0), "left in the layout 0"),
        (lambda: gpu.wrap_texture(image.handle, 0, 4, RGBA8, GENERAL), "cannot be 0×4"),
        (lambda: gpu.wrap_texture(image.handle, 4, 4, 43, GENERAL, gamma="linear"), "gamma"),
    ]:
        with pytest.raises(anygpu.InputError, match=message):
            call()
