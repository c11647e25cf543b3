"""Pictures as inputs, against Pillow."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import anygpu
from tests.images.models import BILINEAR, NOISE, PHOTO, assert_within, copier, parse, seen

SIZE = (48, 40)
PIXELS = np.asarray(PHOTO)


@pytest.fixture(scope="module")
def fixed(either):
    return copier(either, "n, 3, 40, 48")


def save_turned(path, orientation):
    """So that it is upright once its orientation is applied."""
    undo = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
    undo |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    PHOTO.transpose(Image.Transpose[undo[orientation]]).save(path, exif=exif, lossless=True)


def with_alpha(image):
    image = image.copy()
    image.putalpha(NOISE.convert("L").resize(image.size))
    return image


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("clean.png", PHOTO),
        ("lossy.jpg", PHOTO),
        ("palette.gif", PHOTO.quantize(64)),
        ("palette.png", with_alpha(PHOTO).quantize(64)),
        ("grey.png", PHOTO.convert("L")),
        ("bits.png", PHOTO.convert("1")),
        ("alpha.png", with_alpha(PHOTO)),
        ("grey-alpha.png", with_alpha(PHOTO.convert("L"))),
        ("cmyk.tiff", PHOTO.convert("CMYK")),
        ("cmyk.jpg", PHOTO.convert("CMYK")),
        ("photo.webp", with_alpha(PHOTO)),
        ("Кошка 猫 قطة.JPEG", PHOTO),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_kinds_of_file(fixed, tmp_path, name, image):
    image.save(path := tmp_path / name)
    with Image.open(path) as saved:
        expected = saved.convert("RGBA").convert("RGB").resize(SIZE, BILINEAR)
        for given in (path, str(path), saved):
            assert_within(2, seen(fixed, given)[0], expected)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
def test_exif_orientation(fixed, tmp_path, orientation, suffix):
    save_turned(path := tmp_path / f"turned.{suffix}", orientation)
    np.testing.assert_array_equal(seen(fixed, path), seen(fixed, PHOTO))
    assert fixed.placement(path).picture_size == PHOTO.size


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_sixteen_bits(fixed, tmp_path, suffix):
    grey = PHOTO.convert("L")
    Image.fromarray(np.asarray(grey, np.uint16) * 257).save(path := tmp_path / f"deep.{suffix}")
    assert_within(2, seen(fixed, path)[0], grey.convert("RGB").resize(SIZE, BILINEAR))


@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_filters_shrink_and_enlarge_as_pillows(any_device, filter):
    session = copier(any_device, "1, 3, 40, 48", filter=filter)
    for size in [(90, 70), (47, 41), (7, 5), (1, 1), (48, 70), (13, 70), SIZE]:
        image, how = NOISE.crop((0, 0, *size)), Image.Resampling[filter.upper()]
        # Pillow's versions differ in which pass comes first, and so in what they clip.
        expected = image.resize((SIZE[0], size[1]), how).resize(SIZE, how)
        assert_within(2, seen(session, image)[0], expected)


def test_a_new_size_pitch_or_order_compiles_nothing(device):
    session = copier(device, "1, 3, 40, 48")
    seen(session, PHOTO)
    compilations = session.report().compilations
    for picture in (NOISE, PIXELS[:, :100], PIXELS[::-1, :, ::-1], PHOTO.convert("L")):
        image = Image.fromarray(np.asarray(picture)).convert("RGB")
        assert_within(2, seen(session, picture)[0], image.resize(SIZE, BILINEAR))
    assert session.report().compilations == compilations


def test_conversion_is_two_dispatches_of_the_models_own_plan(device):
    model = parse("(float[1, 3, 40, 48] x) => (float[1, 3, 40, 48] y)", "y = Neg(x)")
    session = anygpu.Session(model, device, images=anygpu.ImageFormat(mean=0.5, std=0.25))
    assert_within(
        0.04, seen(session, PHOTO)[0], (0.5 - np.asarray(PHOTO.resize(SIZE, BILINEAR)) / 255) * 4
    )
    across, down = session.report().dispatches
    assert (across.kernel, down.kernel) == ("resample across", "resample down")
    assert "Neg_0" in down.nodes


@pytest.mark.parametrize("image", [NOISE, NOISE.transpose(Image.Transpose.TRANSPOSE)])
def test_crop_and_letterbox(either, image):
    cropping = copier(either, "1, 3, 40, 48", fit="crop")
    assert_within(2, seen(cropping, image)[0], ImageOps.fit(image, SIZE, BILINEAR))
    zooming = copier(either, "1, 3, 40, 48", fit="crop", centre=0.8)
    assert_within(2, seen(zooming, image)[0], ImageOps.fit(image, SIZE, BILINEAR, bleed=0.1))
    boxing = copier(either, "1, 3, 40, 48", fit="letterbox", fill=(10, 20, 30), channels="bgr")
    assert_within(
        2,
        seen(boxing, image)[0, ..., ::-1],
        ImageOps.pad(image, SIZE, BILINEAR, color=(10, 20, 30)),
    )


@pytest.mark.parametrize("fit", ["stretch", "crop", "letterbox"])
def test_boxes_map_back(device, fit):
    picture = np.zeros((120, 320), np.uint8)
    picture[40:80, 140:200] = 255
    session = copier(device, "1, 3, 64, 64", fit=fit)
    rows, columns = np.nonzero(seen(session, picture)[0, ..., 0] > 127)
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert session.placement(picture) == session.placement((320, 120), "x")
    assert_within(2.5, session.placement(picture).to_picture([box]), [[140, 40, 200, 80]])
    assert session.placement(picture).to_picture([[-999, 999]]).tolist() == [[0, 120]]


@pytest.mark.parametrize(
    ("shape", "format", "size"),
    [
        ("n, 3, h, w", {}, (151, 102)),
        ("n, 3, 51, w", {}, (76, 51)),
        ("n, 3, h, w", {"size": (20, 30)}, (20, 30)),
        ("n, 3, h, w", {"multiple": 32}, (160, 96)),
    ],
)
def test_open_sizes(either, shape, format, size):
    assert_within(2, seen(copier(either, shape, **format), PHOTO)[0], PHOTO.resize(size, BILINEAR))


def test_a_multiple_by_padding_or_cropping_keeps_the_scale(either):
    padded = seen(copier(either, multiple=32, fit="letterbox"), PHOTO)[0]
    np.testing.assert_array_equal(padded, np.pad(PIXELS, ((13, 13), (4, 5), (0, 0))))
    cropped = seen(copier(either, multiple=32, fit="crop"), PHOTO)[0]
    np.testing.assert_array_equal(cropped, PIXELS[3:99, 11:139])


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ("1, 40, 48, 3", "float", (0, 1, 2)),
        ("3, 40, 48", "float16", (2, 0, 1)),
        ("40, 48, 3", "uint8", (0, 1, 2)),
        ("1, 3, 40, 48", "uint8", (2, 0, 1)),
    ],
)
def test_layouts_and_types(either, shape, dtype, axes):
    y = copier(either, shape, dtype).run({"x": PIXELS})["y"]
    assert y.dtype.name.startswith(dtype)
    assert_within(2, y.squeeze(), np.asarray(PHOTO.resize(SIZE, BILINEAR)).transpose(axes))


def test_grey_and_four_channels(either):
    grey = copier(either, "1, 1, 40, 48")
    assert_within(2, seen(grey, PHOTO)[0, ..., 0], PHOTO.convert("L").resize(SIZE, BILINEAR))
    four, clear = copier(either, "n, 4, h, w", channels="bgra"), with_alpha(PHOTO)
    expected = np.stack([clear, PHOTO.convert("RGBA")])[..., [2, 1, 0, 3]]
    np.testing.assert_array_equal(seen(four, [clear, PHOTO]), expected)


def test_mean_and_deviation(either):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    session = copier(either, metadata={}, mean=mean, std=std)
    assert_within(1e-5, seen(session, PHOTO)[0], (PIXELS / 255 - mean) / std)


@pytest.mark.parametrize(
    ("metadata", "format", "expected"),
    [
        ({"NominalPixelRange": "Normalized_1_1"}, {}, PIXELS / 127.5 - 1),
        ({"nominalpixelrange": "NOMINALRANGE_16_235"}, {}, PIXELS * (219 / 255) + 16),
        ({"NominalPixelRange": "Normalized_1_1"}, {"range": (0, 255)}, PIXELS),
        ({"BitmapPixelFormat": "Bgr8"}, {"range": (0, 255)}, PIXELS[..., ::-1]),
        ({"BitmapPixelFormat": "Bgra8"}, {"range": (0, 255)}, PIXELS[..., ::-1]),
        ({"BitmapPixelFormat": "Bgr8"}, {"range": (0, 255), "channels": "rgb"}, PIXELS),
        ({"ColorSpaceGamma": "Linear"}, {"range": (0, 255), "gamma": "srgb"}, PIXELS),
    ],
)
def test_metadata_and_the_arguments_that_override_it(either, metadata, format, expected):
    assert_within(1e-4, seen(copier(either, metadata=metadata, **format), PHOTO)[0], expected)


def test_linear_gamma(either):
    session = copier(either, metadata={"ColorSpaceGamma": "Linear"}, range=(0, 1))
    greys = np.uint8([[0, 10, 128, 188, 255]])
    expected = [[0, 0.003035, 0.215861, 0.502886, 1]]
    assert_within(1e-5, seen(session, greys)[0, ..., 0], expected)
    back = session.run({"x": PIXELS}, outputs={"y": "pixels"})["y"]
    np.testing.assert_array_equal(back, PIXELS)


def test_an_unknown_range_is_said_once(device, recwarn):
    session = copier(device, metadata={})
    for _ in range(2):
        assert_within(1e-6, seen(session, PHOTO)[0], PIXELS / 255)
    [warning] = recwarn
    assert warning.category is anygpu.AssumptionWarning and "assuming 0..1" in str(warning.message)
    assert warning.filename.endswith("models.py")


@pytest.mark.parametrize(("fit", "size"), [("tile", (500, 300)), ("stretch", (64, 64))])
def test_tiles_leave_a_picture_where_it_is(fit, size):
    placement = copier("cpu", "1, 3, 64, 64", fit=fit).placement((500, 300))
    assert placement.to_picture(size).tolist() == [500, 300]
    assert placement.input_size == size
    with pytest.raises(anygpu.InputError, match="array of numbers"):
        placement.to_picture([[1, 2], [3]])


def test_bytes_cannot_be_normalised():
    session = copier("cpu", "1, h, w, 3", "uint8", range=(0, 1), mean=0.5, std=0.5)
    with pytest.raises(anygpu.InputError, match=r"uint8, which cannot hold the -1\.\.1"):
        session.run({"x": PHOTO})


@pytest.mark.parametrize(("given", "kind"), [(b"PNG", "bytes"), (PIXELS.T, "uint8")])
def test_what_is_nearly_a_picture_is_told_what_one_is(given, kind):
    with pytest.raises(anygpu.InputError, match=f"but is {kind}; a picture is a path"):
        copier("cpu").run({"x": given})


def test_a_list_of_all_kinds_is_a_batch(fixed, tmp_path):
    NOISE.save(tmp_path / "noise.png")
    grey, small = PHOTO.convert("L"), PHOTO.resize(SIZE, BILINEAR)
    frame = anygpu.VideoFrame(PHOTO.convert("RGBA").tobytes("raw", "BGRA"), *PHOTO.size, "bgra")
    batch = seen(fixed, [tmp_path / "noise.png", np.asarray(grey), frame, small])
    expected = [
        image.convert("RGB").resize(SIZE, BILINEAR) for image in (NOISE, grey, PHOTO, small)
    ]
    assert_within(2, batch, np.stack(expected))
    assert_within(2, seen(fixed, np.stack([PIXELS, PIXELS]))[1], small)


def test_a_list_for_a_batch_of_one_runs_in_turn(either):
    batch = seen(copier(either, "1, 3, 40, 48"), [PHOTO, NOISE])
    assert_within(2, batch, np.stack([PHOTO.resize(SIZE, BILINEAR), NOISE.resize(SIZE, BILINEAR)]))


def test_two_image_inputs_with_their_own_formats(either):
    model = parse("(float[1,3,h,w] a, float[1,1,h,w] m) => (float[1,3,h,w] y)", "y = Mul(a, m)")
    formats = {"a": anygpu.ImageFormat(range=(0, 255)), "m": anygpu.ImageFormat(range=(0, 1))}
    session, mask = anygpu.Session(model, either, images=formats), np.uint8(PIXELS[..., 0] > 150)
    y = session.run({"a": PHOTO, "m": mask * 255})["y"]
    assert_within(1e-3, y[0].transpose(1, 2, 0), PIXELS * mask[..., None])


def test_preprocess_gives_what_the_model_sees(fixed):
    np.testing.assert_array_equal(fixed.preprocess({"x": PHOTO})["x"], fixed.run({"x": PHOTO})["y"])


def test_an_array_that_fits_is_a_tensor(device):
    session = copier(device, "h, w, 3", "uint8", channels="bgr")
    np.testing.assert_array_equal(session.run({"x": PIXELS})["y"], PIXELS)


@pytest.mark.parametrize(
    ("shape", "format", "given", "message"),
    [
        ("1, 3, 8, 8", {}, "absent.png", "input 'x': cannot read absent.png: No such file"),
        ("1, 3, 8, 8", {}, __file__, "it is not an image"),
        ("1, 3, 8, 8", {}, [PHOTO, 3], "a picture is a path"),
        ("1, 3, 8, 8", {}, PIXELS[:0], "cannot be 151×0"),
        ("1, 3, 8, 8", {}, np.zeros((1, 3, 8, 8), np.uint8), "must be float32"),
        ("2, 3, 8, 8", {}, PHOTO, "takes 2 pictures at once, but got 1"),
        ("n, 3, h, w", {}, [PHOTO, NOISE], "make no batch"),
        ("1, 5, 8, 8", {}, PHOTO, "of shape [1, 5, 8, 8], which is not a picture"),
        ("1, 3, 8, 8", {"size": (9, 8)}, PHOTO, "fixed at (8, 8)"),
        ("1, 1, 8, 8", {"mean": (1, 2, 3)}, PHOTO, "has 1 channels, but its mean or std has 3"),
        ("1, 3, 8, 8", {"channels": "grey"}, PHOTO, "cannot be 'grey'"),
    ],
)
def test_mistakes(device, shape, format, given, message):
    with pytest.raises(anygpu.InputError) as raised:
        copier(device, shape, **format).run({"x": given})
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "argument",
    [
        *({"range": (1, 0)}, {"range": 255}, {"std": 0}, {"mean": "imagenet"}, {"fit": "pad"}),
        *({"size": 224}, {"centre": 0.5}, {"fill": 300}, {"multiple": 0}, {"layout": ["nchw"]}),
    ],
)
def test_a_wrong_format_is_named(argument):
    with pytest.raises(anygpu.InputError, match=f"format's {next(iter(argument))} must be"):
        anygpu.ImageFormat(**argument)
