"""`anygpu run` on images."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageSequence

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
PHOTO = Image.fromarray(PIXELS)


@pytest.fixture
def copier(cli, model):
    """Save photo.png, and make models whose output is their input."""
    PHOTO.save("photo.png")

    def make(shape="n, 3, h, w", dtype="float", **metadata):
        signature = f"({dtype}[{shape}] x) => ({dtype}[{shape}] y)"
        entries = {f"Image.{key}": value for key, value in metadata.items()}
        return model(signature, "y = Max(x, x)" if dtype == "float" else "y = Identity(x)", entries)

    return make


def pixels_of(path):
    with Image.open(path) as image:
        return np.asarray(image)


@pytest.mark.parametrize(
    ("option", "metadata", "low", "high"),
    [
        ([], {}, 0, 1),
        (["--range", "0..255"], {}, 0, 255),
        (["--range", "-1..1"], {}, -1, 1),
        ([], {"NominalPixelRange": "NominalRange_0_255"}, 0, 255),
        ([], {"nominalpixelrange": "normalized_1_1"}, -1, 1),
        (["--range", "0..1"], {"NominalPixelRange": "NominalRange_0_255"}, 0, 1),
    ],
)
def test_pixel_range(run, copier, option, metadata, low, high):
    path = copier(**metadata)
    run(path, "photo.png", "-o", "y.npy", *option)
    expected = PIXELS.transpose(2, 0, 1)[None] / 255 * (high - low) + low
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-4)

    result = run(path, "photo.png", "-o", "y.png", *option)
    np.testing.assert_array_equal(pixels_of("y.png"), PIXELS)
    assert result.err.count("assuming 0..1") == (0 if option or metadata else 1)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ("1, h, w, 3", "float"),
        ("3, h, w", "float"),
        ("h, w, 3", "uint8"),
        ("n, c, h, w", "float"),
        ("1, 3, 6, 8", "float16"),
    ],
)
def test_layouts_and_types(run, copier, shape, dtype):
    run(copier(shape, dtype), "photo.png", "-o", "y.png")
    np.testing.assert_array_equal(pixels_of("y.png"), PIXELS)


def test_one_channel_is_grey(run, copier):
    run(copier("n, 1, h, w"), "photo.png", "-o", "y.png")
    np.testing.assert_allclose(pixels_of("y.png"), np.asarray(PHOTO.convert("L"), int), atol=1)


def test_blue_first(run, copier):
    path = copier("1, h, w, 3", BitmapPixelFormat="Bgr8")
    run(path, "photo.png", "-o", "y.npy", "--range", "0..255")
    np.testing.assert_allclose(np.load("y.npy")[0], PIXELS[..., ::-1], atol=1e-4)
    run(path, "photo.png", "-o", "y.png")
    np.testing.assert_array_equal(pixels_of("y.png"), PIXELS)


@pytest.mark.parametrize(("shape", "size"), [("1, 3, 5, 4", (4, 5)), ("1, 3, 12, w", (16, 12))])
def test_resizes_to_a_fixed_size_and_says_so(run, copier, shape, size):
    result = run(copier(shape), "photo.png", "-o", "y.png")
    assert f"from 8×6 to {size[0]}×{size[1]}" in result.err
    expected = np.asarray(PHOTO.resize(size, Image.Resampling.BILINEAR), int)
    np.testing.assert_allclose(pixels_of("y.png"), expected, atol=1)


def test_exif_rotation(run, copier):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PHOTO.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    run(copier(), "turned.png", "-o", "y.png")
    np.testing.assert_array_equal(pixels_of("y.png"), PIXELS)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("P", "a.gif"), ("L", "a.png"), ("1", "a.png"), ("CMYK", "a.tiff"), ("RGB", "Foto ü.JPG")],
)
def test_kinds_of_file(run, copier, mode, name):
    PHOTO.convert(mode).save(name)
    run(copier(), name, "-o", "Y.PNG")
    with Image.open(name) as saved:
        np.testing.assert_array_equal(pixels_of("Y.PNG"), saved.convert("RGB"))


def test_sixteen_bits_keep_their_precision(run, copier):
    deep = np.uint16([[0, 1, 300], [40_000, 65_534, 65_535]])
    Image.fromarray(deep).save("deep.png")
    run(copier(), "deep.png", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy")[0], [deep / 65_535] * 3, atol=1e-6)


def test_transparency_is_kept_where_the_format_allows(run, copier):
    rgba = np.dstack([PIXELS, PIXELS[::-1, :, 0]])
    Image.fromarray(rgba).save("clear.png")
    run(copier(), "clear.png", "-o", "y.png")
    np.testing.assert_array_equal(pixels_of("y.png"), rgba)
    assert "transparency" in run(copier(), "clear.png", "-o", "y.jpg").err


def test_colour_profile_is_kept(run, copier):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    PHOTO.save("profiled.jpg", icc_profile=profile)
    run(copier(), "profiled.jpg", "-o", "y.png")
    with Image.open("y.png") as saved:
        assert saved.info["icc_profile"] == profile


def test_warns_of_an_output_in_another_range(run, copier):
    np.save("bytes.npy", PIXELS.astype(np.float32))
    result = run(copier("h, w, 3"), "bytes.npy", "-o", "y.png", "--range", "0..1")
    assert "far outside 0..1" in result.err


@pytest.mark.parametrize(
    ("options", "levels"),
    [
        ("--mean 0.5 --std 0.5", [0, 255]),
        ("--range 0..255", [0, 255]),
        ("--range 0..255 --channels bgr --output-range -1..1", [128, 255]),
        ("--range 0..255 --output-mean 0.2 --output-std 0.2", [51, 102]),
    ],
)
def test_a_mask_has_levels_of_its_own(run, model, options, levels):
    body = """one = Constant <value_ints = [1]> () k = Constant <value_float = 50.0> ()
        g = ReduceMax(x, one) m = ReduceMean(g) d = Sub(g, m) z = Mul(d, k) y = Sigmoid(z)"""
    path = model("(float[1, 3, h, w] x) => (float[1, 1, h, w] y)", body)
    Image.fromarray(np.uint8([[0, 255]])).save("a.png")
    run(path, "a.png", "-o", "y.png", *options.split())
    np.testing.assert_allclose(pixels_of("y.png"), [levels], atol=0.5 + (levels[0] == 128))


def pages_of(*paths):
    found = []
    for path in paths:
        with Image.open(path) as image:
            found += [np.asarray(page.convert("RGB")) for page in ImageSequence.Iterator(image)]
    return found


PAGES = [PIXELS, 255 - PIXELS, PIXELS // 2]


def test_every_page_is_processed(run, refused, copier):
    Path("in").mkdir()
    PHOTO.save("in/scan.tif", save_all=True, append_images=[*map(Image.fromarray, PAGES[1:])])
    path = copier("1, 3, h, w")
    for output in ("y.tif", "y.png", "y.npy"):
        run(path, "in/scan.tif", "-o", output)
    run(path, "in", "-o", "out")
    for written in (["y.tif"], ["out/scan.tif"], [f"y-page-{n}.png" for n in (1, 2, 3)]):
        np.testing.assert_array_equal(pages_of(*written), PAGES)
    np.testing.assert_allclose(np.load("y.npy").transpose(0, 2, 3, 1) * 255, PAGES, atol=1e-3)

    Path("z-page-2.png").symlink_to("in/scan.tif")
    assert "would overwrite the input" in refused(path, "in/scan.tif", "-o", "z.png")


@pytest.mark.parametrize("suffix", ["gif", "png"])
def test_an_animation_keeps_its_frames_and_their_times(run, copier, suffix):
    others = [*map(Image.fromarray, PAGES[1:])]
    PHOTO.save("a.gif", save_all=True, append_images=others, duration=[20, 40, 60], loop=0)
    run(copier(), "a.gif", "-o", f"y.{suffix}")
    np.testing.assert_array_equal(pages_of(f"y.{suffix}"), pages_of("a.gif"))
    with Image.open(f"y.{suffix}") as image:
        assert [x.info["duration"] for x in ImageSequence.Iterator(image)] == [20, 40, 60]
