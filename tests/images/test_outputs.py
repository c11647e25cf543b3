"""Outputs as pictures, and tiling."""

import numpy as np
import onnx
import pytest
from PIL import Image, ImageSequence

import anygpu
from anygpu.module import plan as counts
from tests.images.models import NOISE, PHOTO, UPSCALER, assert_within, copier, parse

PIXELS = np.asarray(PHOTO)
CLEAR = Image.merge("RGBA", [*PHOTO.split(), NOISE.convert("L").resize(PHOTO.size)])


def upscaler(device, **format):
    return anygpu.Session(UPSCALER, device, fallback=False, images=anygpu.ImageFormat(**format))


def upscale(session, picture, to="pixels"):
    return session.run({"image": picture}, outputs={"upscaled": to})["upscaled"]


@pytest.fixture(scope="module")
def whole():
    x = np.float32(PIXELS.transpose(2, 0, 1)[None] / 255)
    return anygpu.Session(UPSCALER, "cpu").run({"image": x})["upscaled"]


def bytes_of(tensor):
    return (tensor[0].transpose(1, 2, 0).clip(0, 1) * 255).round()


def test_an_upscaled_picture_keeps_its_alpha(either, whole, tmp_path):
    session = upscaler(either)
    assert_within(1, upscale(session, PHOTO), bytes_of(whole))
    image = upscale(session, CLEAR, "image")
    assert image.mode == "RGBA"
    assert_within(1, image.convert("RGB"), bytes_of(whole))
    assert_within(2, image.getchannel("A"), CLEAR.getchannel("A").resize(image.size))

    upscale(session, CLEAR, tmp_path / "large.PNG")
    with Image.open(tmp_path / "large.PNG") as saved:
        np.testing.assert_array_equal(saved, image)
    with pytest.warns(anygpu.AssumptionWarning, match="without its transparency"):
        upscale(session, CLEAR, tmp_path / "large.jpg")


def test_pictures_of_different_sizes_give_a_list(either, whole):
    first, second = upscale(upscaler(either), [PHOTO, NOISE], "image")
    assert_within(1, first, bytes_of(whole))
    [only] = upscale(upscaler(either), [NOISE], "image")
    expected = bytes_of(upscale(upscaler("cpu"), NOISE, "array"))
    assert_within(1, np.stack([second, only]), [expected, expected])


@pytest.mark.parametrize(
    ("shape", "dtype", "format"),
    [
        ("n, 3, h, w", "float", {"channels": "bgr", "range": (-1, 1)}),
        ("n, h, w, 3", "float16", {"mean": (0.4, 0.5, 0.6), "std": 0.2, "range": (0, 1)}),
        ("h, w, 3", "uint8", {}),
    ],
)
def test_there_and_back(any_device, shape, dtype, format):
    session = copier(any_device, shape, dtype, **format)
    np.testing.assert_array_equal(session.run({"x": PHOTO}, outputs={"y": "pixels"})["y"], PIXELS)


def test_a_mask_is_grey_and_other_outputs_stay_arrays(either):
    model = parse(
        "(float[1, 3, h, w] x) => (bool[1, h, w] mask, float top)",
        "one = Constant <value_ints = [1]> () half = Constant <value_float = 0.5> ()"
        "least = ReduceMin <keepdims = 0> (x, one) mask = Greater(least, half)"
        "top = ReduceMax <keepdims = 0> (x)",
        NominalPixelRange="Normalized_0_1",
    )
    results = anygpu.Session(model, either).run({"x": CLEAR}, outputs={"mask": "image"})
    assert list(results) == ["mask", "top"] and results["mask"].mode == "L"
    np.testing.assert_array_equal(results["mask"], (PIXELS.min(2) > 127) * 255)
    assert results["top"] == pytest.approx(PIXELS.max() / 255)


@pytest.mark.parametrize("count", [3, 4])
def test_a_batch_of_masks_is_not_one_picture_in_colour(either, count):
    body = "one = Constant <value_ints = [1]> () y = ReduceMax <keepdims = 0> (x, one)"
    model = parse("(float[n, 3, h, w] x) => (float[n, h, w] y)", body)
    session = anygpu.Session(model, either, images=anygpu.ImageFormat(range=(0, 255)))
    pictures = [PIXELS[row : row + 9, :20] for row in range(count)]
    for given in (pictures, np.float32(pictures).transpose(0, 3, 1, 2)):
        masks = session.run({"x": given}, outputs={"y": "pixels"})["y"]
        np.testing.assert_array_equal(masks, np.max(pictures, 3))


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("float[1, 6, h, w]", "y = Concat <axis = 1> (x, x)"),
        ("float[1, 6, 1, 1]", "m = GlobalMaxPool(x) y = Concat <axis = 1> (m, m)"),
        ("seq(float[1, 3, h, w])", "y = SequenceConstruct(x)"),
    ],
)
def test_features_scores_and_sequences_are_no_pictures(either, output, body):
    session = anygpu.Session(parse(f"(float[1, 3, h, w] x) => ({output} y)", body), either)
    with pytest.raises(anygpu.InputError, match=r"output 'y' is .* which is not a picture"):
        session.run({"x": PIXELS[:9, :3]}, outputs={"y": "image"})


def test_an_output_in_another_range_is_clipped_with_a_warning(either):
    x = np.float32([[[[0.2, 7], [-7, np.nan]]]])
    with pytest.warns(anygpu.AssumptionWarning, match=r"far outside 0\.\.1"):
        y = copier(either, "1, 1, 2, 2", range=(0, 1)).run({"x": x}, outputs={"y": "image"})["y"]
    np.testing.assert_array_equal(y, [[51, 255], [0, 0]])


def test_tiles_leave_no_seam(either, whole):
    session = upscaler(either, fit="tile", size=(56, 48), overlap=8)
    assert_within(1e-5, upscale(session, PHOTO, "array"), whole)
    tiled = upscale(session, CLEAR)
    assert_within(1, tiled[..., :3], bytes_of(whole))
    assert_within(2, tiled[..., 3], CLEAR.getchannel("A").resize((302, 204)))


def test_tiles_for_a_model_of_one_size(device, whole):
    format = anygpu.ImageFormat(fit="tile", overlap=8)
    session = anygpu.Session(UPSCALER, device, images=format, sizes={"height": 64, "width": 80})
    # At the right and the bottom, the model sees repeated pixels where it would have padded.
    assert_within(1e-5, upscale(session, PHOTO, "array")[..., :-8, :-8], whole[..., :-8, :-8])
    assert upscale(session, PIXELS[:5, :7]).shape == (10, 14, 3)


def test_tiles_that_disagree_fade_into_each_other(device):
    model = parse(
        "(float[1, 1, h, w] x) => (float[1, 1, h, w] y)",
        "mean = GlobalAveragePool(x) shape = Shape(x) y = Expand(mean, shape)",
    )
    format = anygpu.ImageFormat(range=(0, 255), fit="tile", size=(128, 128), overlap=32)
    ramp = np.broadcast_to(np.arange(192, dtype=np.uint8), (8, 192))
    row = anygpu.Session(model, device, images=format).run({"x": ramp})["y"][0, 0, 0]
    assert (row[0], row[-1]) == (63.5, 127.5)
    assert np.diff(row).max() == pytest.approx(64 / 16)


@pytest.mark.parametrize("to", ["array", "pixels"])
def test_tiles_that_disagree_invent_no_class(to):
    model = parse(
        "(float[1, 3, h, w] x) => (int64[1, 1, h, w] y)",
        "m = GlobalAveragePool(x) s = Shape(x) e = Expand(m, s) y = ArgMax <axis = 1> (e)",
    )
    format = anygpu.ImageFormat(range=(0, 1), fit="tile", size=(128, 128))
    picture = np.zeros((8, 192, 3), np.uint8)
    picture[:, :96, 0] = picture[:, 96:, 2] = 9
    y = anygpu.Session(model, "cpu", images=format).run({"x": picture}, outputs={"y": to})["y"]
    np.testing.assert_array_equal(y.reshape(8, 192), picture.argmax(2))


@pytest.mark.parametrize("width", [3, 72])
def test_tiles_of_many_channels_with_weights_among_the_inputs(width):
    signature = "(float[1, 3, h, w] x, float[5, 5, 1, 3] weights) => (float[1, 6, h, w] y)"
    model = parse(signature, "y = Concat <axis = 1> (x, x)")
    weights = onnx.numpy_helper.from_array(np.zeros((5, 5, 1, 3), np.float32), "weights")
    model.graph.initializer.append(weights)
    format = anygpu.ImageFormat(range=(0, 255), fit="tile", size=(48, 48), overlap=8)
    y = anygpu.Session(model, "cpu", images=format).run({"x": PIXELS[:, :width]})["y"]
    assert_within(1e-4, y[0].transpose(1, 2, 0), np.tile(PIXELS[:, :width], 2))


def test_scores_of_a_single_tile_are_not_cropped():
    body = "m = GlobalAveragePool(x) y = Flatten(m)"
    model = parse("(float[1, 3, 160, 160] x) => (float[1, 3] y)", body)
    session = anygpu.Session(model, "cpu", images=anygpu.ImageFormat(range=(0, 1), fit="tile"))
    with pytest.raises(anygpu.InputError, match="output 'y' cannot be tiled"):
        session.run({"x": PIXELS[:50, :50]})


def test_a_picture_too_large_for_the_device_is_tiled(device, whole, monkeypatch):
    monkeypatch.setattr(counts, "MOST_ELEMENTS", 128 * 102 * 32)
    with pytest.warns(anygpu.AssumptionWarning, match="tiles of 128"):
        assert_within(1, upscale(upscaler(device), PHOTO), bytes_of(whole))


def test_what_cannot_be_tiled_or_a_picture_says_so(device):
    model = parse("(float[1, 3, h, w] x) => (float[1, 3, 1, 1] y)", "y = GlobalAveragePool(x)")
    format = anygpu.ImageFormat(range=(0, 1), fit="tile", size=(96, 96))
    with pytest.raises(anygpu.InputError, match="output 'y' cannot be tiled"):
        anygpu.Session(model, device, images=format).run({"x": PHOTO})
    with pytest.raises(anygpu.InputError, match="too small for an overlap of 32"):
        upscale(upscaler(device, fit="tile", size=(64, 64)), PHOTO)
    with pytest.raises(anygpu.InputError, match=r"float32\[5\], which is not a picture"):
        copier(device, "5").run({"x": np.zeros(5, np.float32)}, outputs={"y": "image"})
    with pytest.raises(anygpu.InputError, match="but not to 'png'"):
        upscale(upscaler(device), PHOTO, "png")


HALF = "half = Constant <value_float = 0.5> ()"


@pytest.mark.parametrize("format", [{"mean": 0.5, "std": 0.25}, {"range": (0, 255)}])
@pytest.mark.parametrize(
    "end",
    [
        "y = Sigmoid(z)",
        "s = Sigmoid(z) y = Transpose <perm = [0, 1, 2, 3]> (s)",
        "y = Tanh(z)",
        f"{HALF} t = Tanh(z) m = Mul(t, half) y = Add(m, half)",
        "k = Constant <value_float = 255.0> () s = Sigmoid(z) y = Mul(s, k)",
        "lo = Constant <value_float = 0.0> () hi = Constant <value_float = 1.0> () "
        "y = Clip(z, lo, hi)",
        f"{HALF} g = Greater(z, half) y = Cast <to = 1> (g)",
    ],
)
def test_the_last_nodes_tell_an_outputs_levels(format, end):
    body = "c = ReduceMean(x) d = Sub(x, c) big = Constant <value_float = 99.0> () z = Mul(d, big)"
    model = parse("(float[1, 1, h, w] x) => (float[1, 1, h, w] y)", f"{body} {end}")
    session = anygpu.Session(model, "cpu", images=anygpu.ImageFormat(**format))
    y = session.run({"x": np.uint8([[0, 255]])}, outputs={"y": "pixels"})["y"]
    np.testing.assert_array_equal(y, [[0, 255]])


def test_an_outputs_own_format_goes_first(device):
    model = parse("(float[1, 1, h, w] x) => (float[1, 1, h, w] y)", "y = Sigmoid(x)")
    own, shared = anygpu.ImageFormat(range=(0, 2.5)), anygpu.ImageFormat(range=(0, 255))
    for options in ({"images": {"x": shared, "y": own}}, {"images": shared, "output_images": own}):
        session = anygpu.Session(model, device, fallback=False, **options)
        y = session.run({"x": np.uint8([[0, 255]])}, outputs={"y": "pixels"})["y"]
        np.testing.assert_array_equal(y, [[51, 102]])


def test_every_page_of_a_file(tmp_path):
    pages = [PHOTO.copy(), NOISE.copy(), PHOTO.convert("L")]  # Pillow leaves settings on them
    pages[0].save(path := tmp_path / "scan.tif", save_all=True, append_images=pages[1:])
    session = copier("cpu")
    assert len(session.run({"x": [path, NOISE]}, outputs={"y": "image"})["y"]) == 4
    session.run({"x": path}, outputs={"y": tmp_path / "out.tiff"})
    with Image.open(tmp_path / "out.tiff") as written:
        for result, page in zip(ImageSequence.Iterator(written), pages, strict=True):
            np.testing.assert_array_equal(result, page.convert("RGB"))
    with pytest.raises(anygpu.InputError, match="has 3 pictures, but 1 places"):
        session.run({"x": path}, outputs={"y": tmp_path / "out.png"})


def test_previews_are_no_pages(tmp_path):
    preview = NOISE.copy()
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    for name, format in (("a.tif", "TIFF"), ("a.jpg", "MPO")):
        PHOTO.save(tmp_path / name, format, save_all=True, append_images=[preview])
        assert copier("cpu").run({"x": tmp_path / name})["y"].shape == (1, 3, 102, 151)


def test_no_destination_overwrites_an_input_or_another(tmp_path):
    PHOTO.save(path := tmp_path / "a.png")
    (tmp_path / "hard.png").hardlink_to(path)
    before, session = path.read_bytes(), copier("cpu")
    for other in ("a.png", "hard.png", "new/../a.png", "b.png"):
        with pytest.raises(anygpu.InputError, match="would overwrite"):
            session.run({"x": [path, NOISE]}, outputs={"y": [tmp_path / "b.png", tmp_path / other]})
    assert path.read_bytes() == before and not (tmp_path / "b.png").exists()
