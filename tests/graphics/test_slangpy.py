"""Passes in SlangPy's encoders: through Vulkan itself, and by the route that D3D12 takes.

`--device d3d12` runs them in a renderer on that API.
"""

import runpy

import numpy as np
import pytest
import slangpy as spy
from PIL import Image

import anygpu
from anygpu import graphics, ops
from anygpu.graphics.formats import FORMATS
from tests import tested
from tests.docs import ROOT, run_page
from tests.images.models import EXAMPLES, PHOTO, UPSCALER, assert_within, copier, parse, seen

DRAWN = spy.TextureUsage.render_target | spy.TextureUsage.shader_resource
RANDOM = np.random.default_rng(0)
API = "d3d12" if tested.name().startswith("d3d12") else "vulkan"
# With the API that anygpu then uses.
ROUTES = {"portable": API} if API == "d3d12" else {"native": API, "portable": "slangpy-vulkan"}


@pytest.fixture(scope="module")
def spy_device():
    device = spy.Device(spy.DeviceType[API], enable_hot_reload=False)
    yield device
    device.close()


@pytest.fixture(scope="module", params=ROUTES)
def gpu(request, spy_device):
    with graphics.SlangPyDevice(spy_device, native=request.param == "native") as gpu:
        assert gpu.info.api == ROUTES[request.param]
        yield gpu


once = pytest.mark.parametrize("gpu", list(ROUTES)[:1], indirect=True)


def texture(gpu, format, size=(7, 5), texels=None, gamma=None):
    size = size if texels is None else texels.shape[1::-1]
    usage = spy.TextureUsage.depth_stencil if format == "d32_float" else DRAWN
    native = gpu._device.create_texture(
        format=spy.Format[format], width=size[0], height=size[1], usage=usage
    )
    if texels is not None:
        native.copy_from_numpy(np.ascontiguousarray(texels.squeeze()))
    return gpu.wrap_texture(native, gamma=gamma)


def texels_of(wrapped):
    return wrapped._resource.to_numpy().reshape(wrapped.shape)


def frame(gpu, prepared, textures=None):
    encoder = gpu._device.create_command_encoder()
    prepared.record(encoder, textures)
    gpu._device.submit_command_buffer(encoder.finish())


def run(gpu, model, inputs, outputs):
    with gpu.prepare(model, inputs, outputs) as prepared:
        frame(gpu, prepared)
    return prepared


def to_linear(x):
    return np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)


def test_one_submit_renders_upscales_and_renders_like_the_steps_apart(gpu, spy_device, hands_off):
    example = runpy.run_path(str(EXAMPLES / "realtime_upscale.py"))
    renderer = example["Renderer"](spy_device, 50, 28, spy.Format.rgba8_unorm)
    shown = [texture(gpu, "rgba8_unorm", (100, 56)) for _ in range(3)]
    session = anygpu.Session(UPSCALER, gpu, "fp16", fallback=False)
    upscale = gpu.prepare(
        session,
        {"image": gpu.wrap_texture(renderer.small)},
        {"upscaled": gpu.wrap_texture(renderer.large)},
    )

    def submit(*steps):
        encoder = spy_device.create_command_encoder()
        for step, *arguments in steps:
            step(encoder, *arguments)
        spy_device.submit_command_buffer(encoder.finish())

    with hands_off(gpu):
        for seconds, target in zip((0, 3), shown, strict=False):
            drawing = renderer.draw_split, target._resource
            submit((renderer.draw_scene, seconds), (upscale.record,), drawing)
    assert np.abs(texels_of(shown[0]).astype(int) - texels_of(shown[1])).mean() > 10

    for seconds, target in zip((0, 3), shown, strict=False):
        submit((renderer.draw_scene, seconds))
        small = renderer.small.to_numpy()[..., :3]
        large = session.run({"image": small}, outputs={"upscaled": "image"})["upscaled"]
        renderer.large.copy_from_numpy(np.array(large.convert("RGBA")))
        submit((renderer.draw_split, shown[2]._resource))
        assert_within(1, texels_of(target), texels_of(shown[2]))


@once
def test_conversions_join_the_first_and_last_kernels(gpu):
    session = anygpu.Session(UPSCALER, gpu, "fp16", fallback=False)
    session.run({"image": np.zeros((1, 3, 28, 50), np.float32)})
    small, large = (texture(gpu, "rgba8_unorm", (50 * n, 28 * n)) for n in (1, 2))
    prepared = gpu.prepare(session, {"image": small}, {"upscaled": large})
    packs_words = "int8" not in gpu.info.features  # since it cannot store a channel by itself
    assert len(prepared.dispatches) == len(session.report().dispatches) + packs_words


@pytest.mark.parametrize("format", [x for x in FORMATS if not x.is_depth], ids=lambda x: x.name)
def test_each_format_goes_in_and_out(gpu, format):
    depth = len(format.letters)
    shape, count = (5, 7, depth), min(depth, 3)
    texels = RANDOM.integers(0, 256, shape) if format.is_bounded else RANDOM.normal(0, 3, shape)
    texels = texels.astype(format.dtype)
    order = [format.letters.index(letter) for letter in "rgb"[:count]]
    values = texels[..., order].astype(np.float32) / (255 if format.is_bounded else 1)

    signature = f"float[1, {count}, h, w]"
    model = parse(
        f"({signature} x) => ({signature} same, {signature} y)",
        "same = Identity(x)  one = Constant<value_float = 1.0>()  y = Sub(one, x)",
        NominalPixelRange="Normalized_0_1",
    )
    same, target = gpu.empty((1, count, 5, 7)), texture(gpu, format.name)
    session = anygpu.Session(model, gpu, fallback=False)
    run(gpu, session, {"x": texture(gpu, format.name, texels=texels)}, {"same": same, "y": target})

    np.testing.assert_allclose(same.numpy()[0].transpose(1, 2, 0), values, rtol=1e-6)
    one = 255 if format.is_bounded else 1
    expected = (one - texels.astype(np.float32)).astype(format.dtype)
    expected[..., 3:] = one
    np.testing.assert_allclose(texels_of(target), expected, atol=1e-6, rtol=1e-3)


def test_depth_is_an_input(gpu, spy_device):
    depth, result = texture(gpu, "d32_float"), gpu.empty((1, 1, 5, 7))
    encoder = spy_device.create_command_encoder()
    encoder.clear_texture_depth_stencil(depth._resource, depth_value=0.25, clear_stencil=False)
    spy_device.submit_command_buffer(encoder.finish())
    run(gpu, copier(gpu, "1, 1, h, w", range=(0, 1)), {"x": depth}, {"y": result})
    np.testing.assert_allclose(result.numpy(), 0.25, rtol=1e-6)


def test_a_depth_that_is_written_lies_within_its_range(gpu):
    graph, depth, result = anygpu.Graph(), texture(gpu, "d32_float"), gpu.empty((5, 7, 1))
    copy = gpu.compile(graph, {"y": graph.input("x", (5, 7, 1)) * 1})
    x = np.resize(np.float32([-2, 0.25, 1, 7, np.nan]), (5, 7, 1))
    run(gpu, copy, {"x": x}, {"y": depth})
    run(gpu, copy, {"x": depth}, {"y": result})
    np.testing.assert_array_equal(result.numpy(), np.nan_to_num(x).clip(0, 1))


@once
@pytest.mark.parametrize(
    ("format", "gamma", "wanted", "curve"),
    [
        ("bgra8_unorm_srgb", None, "linear", "decoded"),
        ("rgba8_unorm", "srgb", "linear", "decoded"),
        ("rgba8_unorm", None, "linear", "none"),
        ("rgba32_float", "linear", "srgb", "encoded"),
    ],
)
def test_a_curve_applies_only_between_gammas_that_differ(gpu, format, gamma, wanted, curve):
    grey = np.arange(256).reshape(8, 32, 1).repeat(4, 2)
    texels = to_linear(grey / 255).astype(np.float32) if "float" in format else grey.astype("u1")
    source, target = texture(gpu, format, texels=texels, gamma=gamma), gpu.empty((1, 8, 32, 4))
    session = copier(gpu, "1, h, w, 4", range=(0, 1), gamma=wanted)
    run(gpu, session, {"x": source}, {"y": target})
    expected = to_linear(grey / 255) if curve == "decoded" else grey / 255
    np.testing.assert_allclose(target.numpy()[0, ..., :3], expected[..., :3], atol=1e-5)
    np.testing.assert_allclose(target.numpy()[0, ..., 3], texels[..., 3] / texels.max(), atol=1e-6)

    back = texture(gpu, format, (32, 8), gamma=gamma)
    run(gpu, session, {"x": target}, {"y": back})
    np.testing.assert_allclose(texels_of(back), texels, atol=1e-5)


@once
@pytest.mark.parametrize("fit", ["stretch", "crop", "letterbox"])
def test_a_texture_is_resized_and_normalised_like_a_picture(gpu, fit):
    session = copier(gpu, "1, 3, 32, 32", fit=fit, channels="bgr", mean=(9, 20, 3), std=2, fill=77)
    source = texture(gpu, "rgba8_unorm", texels=np.array(PHOTO.convert("RGBA")))
    run(gpu, session, {"x": source}, {"y": (result := gpu.empty((1, 3, 32, 32)))})
    assert_within(1e-3, result.numpy().transpose(0, 2, 3, 1), seen(session, PHOTO))


def test_earlier_frames_and_state_stay_on_the_device(gpu, hands_off):
    """The application's ring gives the last frame. The model keeps a total, and its last input."""
    image = "float[1, 1, 5, 7]"
    model = parse(
        f"({image} now, {image} before, {image} total, {image} kept, float gain) "
        f"=> ({image} change, {image} total2, {image} kept2)",
        "moved = Sub(now, before)  change = Mul(moved, gain)  total2 = Add(total, kept) "
        "kept2 = Identity(now)",
        NominalPixelRange="Normalized_0_1",
    )
    frames = RANDOM.integers(0, 9, (6, 5, 7, 1)).astype(np.float32)
    ring = [texture(gpu, "r32_float", texels=each) for each in frames]
    changes, totals = [texture(gpu, "r32_float") for _ in frames], texture(gpu, "r32_float")
    zeros = np.zeros((1, 1, 5, 7), np.float32)
    prepared = gpu.prepare(
        anygpu.Session(model, gpu, fallback=False),
        {"now": ring[0], "before": ring[0], "total": zeros, "kept": zeros, "gain": 2.0},
        {"change": changes[0], "total2": totals},
        carried={"total2": "total", "kept2": "kept"},
    )
    with hands_off(gpu):
        for n in range(1, 6):
            frame(gpu, prepared, {"now": ring[n], "before": ring[n - 1], "change": changes[n]})
    for n in range(1, 6):
        assert_within(1e-4, texels_of(changes[n]), 2 * (frames[n] - frames[n - 1]))
    assert_within(1e-4, texels_of(totals), frames[1:5].sum(0))


def test_a_program_works_on_texels_in_place_and_on_slangpys_buffers(gpu, spy_device):
    texels = RANDOM.integers(0, 256, (5, 7, 4), np.uint8)
    picture = texture(gpu, "bgra8_unorm_srgb", texels=texels)
    native = spy_device.create_buffer(size=64, usage=spy.BufferUsage.unordered_access)
    graph = anygpu.Graph()
    x = graph.input("x", picture.shape, picture.dtype)
    colours = graphics.from_texels(x, picture.format) * graph.input("tint", (4,))
    outputs = {
        "y": graphics.to_texels(colours, picture.format),
        "mean": ops.reduce_mean(colours, (0, 1)),
    }
    mean, tint = gpu.wrap_buffer(native).tensor((4,), offset=48), np.float32([1, 0, 1, 1])
    program = gpu.compile(graph, outputs)
    run(gpu, program, {"x": picture, "tint": tint}, {"y": picture, "mean": mean})

    expected = np.dstack([to_linear(texels[..., 2::-1] / 255), texels[..., 3] / 255]) * tint
    np.testing.assert_allclose(native.to_numpy().view("f4")[12:], expected.mean((0, 1)), atol=1e-5)
    np.testing.assert_array_equal(texels_of(picture), texels * tint.astype(np.uint8))


def test_a_failed_check_names_its_node_in_a_later_frame(gpu, spy_device):
    model = parse("(float[4] x, int32[2] i) => (float[2] y)", "[pick] y = Gather(x, i)")
    indices = gpu.tensor(np.int32([0, 3]))
    inputs = {"x": gpu.tensor(np.ones(4, np.float32)), "i": indices}
    prepared = gpu.prepare(anygpu.Session(model, gpu), inputs, {"y": gpu.empty((2,))})
    frame(gpu, prepared)
    indices.write(np.int32([0, 4]))
    prepared.check()
    frame(gpu, prepared)
    spy_device.wait()
    with pytest.raises(anygpu.InputError, match="pick"):
        frame(gpu, prepared)


@once
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("i = NonZero(x)  [count] y = Cast<to = 1>(i)", r"\(NonZero\).*read back"),
        ("s = Cast<to = 7>(x)  [fill] y = ConstantOfShape(s)", "'fill'.*read back"),
        ("[odd] y = Unique(x)", r"'odd' \(Unique\) cannot be recorded"),
        ("[noise] y = RandomNormalLike(x)", "'noise'.*the same random numbers"),
    ],
)
def test_what_needs_the_host_is_refused_by_name(gpu, body, message):
    session = anygpu.Session(parse("(float[2] x) => (float[] y)", body), gpu)
    with pytest.raises(anygpu.UnsupportedError, match=message):
        gpu.prepare(session, {"x": gpu.empty((2,))}, {"y": gpu.empty((2,))})


def test_bad_arguments_are_named(gpu, spy_device):
    session, small = copier(gpu), texture(gpu, "rgba8_unorm")
    other, grey = texture(gpu, "rgba8_unorm", (8, 5)), texture(gpu, "r8_unorm")
    prepared = gpu.prepare(session, {"x": small}, {"y": small})
    encoder = spy_device.create_command_encoder()
    plain = spy_device.create_buffer(size=16, usage=spy.BufferUsage.vertex_buffer)
    for call, message in [
        (lambda: gpu.prepare(session, {"x": small}, {"y": other}), "7×5, which does not fill"),
        (lambda: gpu.prepare(session, {"x": small}, {"y": grey}), "3 channels"),
        (lambda: gpu.prepare(session, {}, {"y": small}), "input 'x' is missing"),
        (lambda: gpu.prepare(session, {"x": small}, {"z": small}), "no output 'z'"),
        (lambda: gpu.prepare(session, {"x": small}, {}), "needs an output"),
        (lambda: gpu.prepare(session, {"x": small._resource}, {"y": small}), "wrap_texture"),
        (lambda: gpu.prepare(session, {"x": small}, {}, {"y": "x"}), "is carried"),
        (lambda: gpu.prepare(copier("cpu"), {"x": small}, {"y": small}), "session runs on"),
        (lambda: prepared.record(encoder, {"x": other}), "like <Texture 7×5"),
        (lambda: prepared.record(encoder, {"z": small}), "not among the textures"),
        (lambda: prepared.record(7), "expected a CommandEncoder"),
        (lambda: gpu.wrap_buffer(plain), "unordered_access"),
        (lambda: gpu.wrap_texture(plain), "expected a slangpy.Texture"),
        (lambda: texture(gpu, "rgb10a2_unorm"), "cannot have the format 'rgb10a2_unorm'"),
    ]:
        with pytest.raises(anygpu.InputError, match=message):
            call()


@pytest.mark.parametrize("native", [True, False])
def test_it_closes_with_slangpys_device(native):
    device = spy.Device(spy.DeviceType[API], enable_hot_reload=False)
    gpu = graphics.SlangPyDevice(device, native=native)
    session, picture = copier(gpu), texture(gpu, "rgba8_unorm")
    frame(gpu, prepared := gpu.prepare(session, {"x": picture}, {"y": picture}))
    device.close()
    for use in (prepared.check, lambda: session.run({"x": PHOTO})):
        with pytest.raises(anygpu.Error, match="has been closed"):
            use()


def test_the_example_writes_its_last_frame(tmp_path, capsys):
    main = runpy.run_path(str(EXAMPLES / "realtime_upscale.py"))["main"]
    main(["--headless", "--frames", "2", "--size", "100", "120", "-o", str(tmp_path / "last.png")])
    assert "ms a frame" in capsys.readouterr().out
    below_the_panel = np.asarray(Image.open(tmp_path / "last.png"), float)[90:]
    assert min(below_the_panel[:, :48].std(), below_the_panel[:, 52:].std()) > 20


def test_the_code_in_the_docs(monkeypatch):
    monkeypatch.chdir(ROOT)
    run_page("graphics.md")
