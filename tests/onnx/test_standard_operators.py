"""ONNX's operators on symbolic sizes, with the opsets and attributes that its own suite omits."""

import numpy as np

from tests.onnx.cases import Case, Fixed, each, integers, normal, uniform

X = normal(2, 3, 5)
IMAGE = normal(2, 4, 7, 9)
WIDE = np.array([-1e30, -30, -1, -1e-6, 0, 1e-6, 0.5, 30, 1e30], "float32")
UNIT = np.array([-0.99999, -0.5, -1e-6, 0, 1e-6, 0.7, 0.99999], "float32")
END = np.iinfo("int64").max


@each(
    *(Case(op, UNIT, atol=1e-9) for op in ["Asin", "Acos", "Atanh", "Sinh", "Tan"]),
    *(Case(op, WIDE, atol=1e-9) for op in ["Asinh", "Atan"]),
    Case("Acosh", np.array([1, 1.00001, 2, 1e30], "float32"), atol=1e-9),
    Case("Pow", X, 3.0),
    Case("Pow", integers(1, 6, 8), np.array([0, 1, 2, 3, 4, 5, 0.5, 1.5], "float32")),
    Case("Div", integers(-50, 50, 9), integers(1, 5, 9)),
    Case("Mod", integers(-50, 50, 9, dtype="int32"), integers(-5, -1, 9, dtype="int32")),
    Case("Mul", integers(2**33, 2**34, 5), integers(-99, 99, 5)),
    Case("Mean", X, normal(5), normal(3, 1)),
    Case("Clip", X, opset=7, min=-0.5),
    Case("Clip", X, None, np.array(0.25, "float32")),
    Case("PRelu", IMAGE, Fixed(normal(4, 1, 1)), opset=7),
    Case("Celu", X, alpha=2.0),
    Case("Mish", X),
    Case("Softmax", X, opset=11),
    Case("LogSoftmax", X, opset=11, axis=-2),
    Case("Hardmax", X, opset=11, axis=1),
    Case("Dropout", X, opset=7),
)
def test_element_wise(case, device):
    case.check(device)


@each(
    Case("Affine", X, opset=7, alpha=2.0, beta=-0.5),
    Case("Scale", X, opset=7, scale=0.25),
    Case("ScaledTanh", X, opset=7, alpha=1.7, beta=0.6),
    Case("ParametricSoftplus", WIDE, opset=9, alpha=0.5, beta=3.0),
    Case("ImageScaler", IMAGE, opset=8, scale=0.5, bias=[1.0, -2.0, 0.0, 3.0]),
    Case("Crop", IMAGE, opset=7, border=[1, 2, 3, 0]),
    Case("Crop", IMAGE, opset=7, border=[1, 2, 0, 0], scale=[3, 5]),
    Case("DynamicSlice", X, [1, -4], [END, -1], [1, 2], opset=9),
)
def test_experimental(case, device):
    case.check(device)


@each(
    Case("Reshape", X, [0, -1]),
    Case("Reshape", X, np.array([5, 0, 2])),
    Case("Squeeze", normal(1, 3, 1), opset=11),
    Case("Unsqueeze", X, opset=11, axes=[-1, 0]),
    Case("Expand", normal(3, 1), np.array([2, 1, 4])),
    Case("Tile", X, [2, 1, 3]),
    Case("Split", X, outputs=2, opset=11, axis=-1, split=[1, 4]),
    Case("Split", X, outputs=2, axis=2, num_outputs=2),
    Case("Slice", X, opset=9, starts=[1, -4], ends=[END, -1], axes=[1, 2]),
    Case("Slice", X, [-1, -9], [-END, -9], [2, 1], [-2, -1]),
    Case("Pad", X, opset=10, pads=[0, 1, -1, 0, 0, 2], value=1.5),
    Case("Pad", X, [0, 1, 2, 0, 0, 1], np.array(7, "float32")),
    Case("Pad", X, [-1, 2], None, [-1], mode="reflect"),
    Case("Trilu", X, np.array(-1), upper=0),
    Case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    Case("SpaceToDepth", normal(1, 2, 4, 6), blocksize=2),
    Case("Range", np.array(9), np.array(-2), -3),
    Case("Range", *(np.array(v, "float32") for v in (0.5, 3.5, 0.75))),
    Case("OneHot", integers(-5, 5, 2, 3), 4, [-1.0, 2.0], axis=1),
    Case("EyeLike", normal(3, 4), k=1),
)
def test_shapes(case, device):
    case.check(device)


@each(
    Case("Gather", X, integers(-3, 3, 2, 2), axis=1),
    Case("GatherND", X, integers(0, 3, 2, 4, 1), batch_dims=1),
    Case("ScatterElements", X, integers(-3, 3, 2, 6, 4), normal(2, 6, 4), axis=1, reduction="add"),
    Case("ScatterND", X, integers(0, 2, 7, 2), normal(7, 5), reduction="max"),
    Case("ScatterND", X > 0, [[1]], normal(1, 3, 5) > 0),
    Case("TensorScatter", IMAGE, normal(2, 4, 3, 9), np.array([6, 1]), opset=24, mode="circular"),
    Case("ReverseSequence", X, np.array([3, 1]), batch_axis=0, time_axis=1),
    Case("TopK", X, outputs=2, opset=9, k=1),
    Case("TopK", integers(0, 9, 3, 700), np.array([40]), outputs=2),
    Case("TopK", X, [2], outputs=2, axis=1, largest=0),
    Case("NonZero", integers(0, 2, 3, 40, 9)),
    Case("NonZero", np.zeros((2, 3), "float32")),
    Case("Compress", X, np.array([True, False, True]), axis=2),
    Case("Unique", integers(0, 20, 50), outputs=4, sorted=0),
    Case("Unique", integers(0, 2, 3, 12), outputs=4, axis=1),
    Case(
        "NonMaxSuppression", uniform(0, 1, 2, 300, 4), uniform(0, 1, 2, 3, 300), [20], [0.3], [0.4]
    ),
)
def test_indexing(case, device):
    case.check(device)


@each(
    Case("ReduceMean", X, opset=11, axes=[0, -1], keepdims=0),
    Case("ReduceSum", X, noop_with_empty_axes=1),
    Case("ReduceLogSumExp", X * 1000, [1]),
    Case("ReduceMax", normal(2, 0, 3), [1]),
    Case("ArgMin", integers(0, 3, 4, 9, dtype="int32"), axis=1, select_last_index=1),
    Case("CumSum", normal(3, 1500), 1, exclusive=1, reverse=1, atol=1e-4),
    Case("CumSum", integers(-(2**40), 2**40, 5, 3), 0),
    Case("Gemm", normal(5, 3), normal(4, 5), normal(4), transA=1, transB=1, alpha=0.5, beta=2.0),
    Case("Einsum", normal(2, 3, 4, 5), normal(2, 6, 5), equation="b...id,bjd->b...ji"),
    Case("Det", normal(3, 4, 4)),
    Case(
        "BatchNormalization",
        X,
        *[uniform(1, 2, 3, 5, seed=i) for i in range(4)],
        opset=7,
        spatial=0,
    ),
    Case("InstanceNormalization", IMAGE, normal(4), normal(4, seed=1)),
    Case("GroupNormalization", IMAGE, normal(4), normal(4, seed=1), num_groups=2),
    Case("LayerNormalization", X, normal(3, 5), outputs=3, axis=1),
    Case("SimplifiedLayerNormalization", X, Fixed(normal(5))),
    Case("LpNormalization", X, p=1, axis=1),
    Case("LRN", IMAGE, size=3, alpha=0.5),
)
def test_reductions_and_products(case, device):
    case.check(device)


@each(
    Case(
        "Conv", IMAGE, normal(6, 2, 2, 3), normal(6), group=2, auto_pad="SAME_LOWER", strides=[2, 3]
    ),
    Case("Conv", X, Fixed(normal(4, 3, 2)), dilations=[2], pads=[3, 0]),
    Case("ConvTranspose", IMAGE, normal(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    Case(
        "ConvTranspose", IMAGE, normal(4, 1, 4, 3), strides=[3, 2], output_shape=[19, 18], group=2
    ),
    Case(
        "MaxPool",
        IMAGE,
        outputs=2,
        kernel_shape=[3, 2],
        strides=[2, 2],
        ceil_mode=1,
        pads=[1, 0, 1, 0],
    ),
    Case("MaxPool", IMAGE, outputs=2, kernel_shape=[2, 2], storage_order=1),
    Case("AveragePool", IMAGE, kernel_shape=[2, 4], strides=[2, 2], auto_pad="SAME_UPPER"),
    Case(
        "AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1
    ),
    Case(
        "MaxUnpool",
        normal(1, 1, 2, 2),
        np.array([[[[5, 3], [8, 14]]]]),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    Case(
        "Col2Im",
        normal(2, 12, 9),
        [5, 6],
        [2, 3],
        strides=[2, 1],
        pads=[1, 0, 0, 1],
        dilations=[1, 2],
    ),
    Case(
        "DeformConv",
        IMAGE,
        normal(6, 2, 2, 3),
        normal(2, 24, 6, 7),
        normal(6),
        normal(2, 12, 6, 7),
        group=2,
        offset_group=2,
    ),
)
def test_windows(case, device):
    case.check(device)


def resize(*inputs, coordinates="half_pixel", **attributes):
    return Case("Resize", IMAGE, *inputs, coordinate_transformation_mode=coordinates, **attributes)


BOXES = np.array([[0.5, 1, 8, 6.5], [-2, -2, 3, 12], [4, 4, 4.2, 4.1]], "float32")


@each(
    Case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 3.0]),
    Case("Upsample", IMAGE, [1, 1, 2, 1.5], opset=9, mode="linear"),
    Case("Resize", IMAGE, [1, 1, 0.6, 1.7], opset=10),
    resize(None, None, [2, 4, 21, 6]),
    resize(None, [1, 1, 1.5, 0.4], coordinates="asymmetric", nearest_mode="ceil"),
    resize(None, None, [2, 4, 12, 1], mode="linear", coordinates="pytorch_half_pixel"),
    resize(None, [1, 1, 2.5, 0.7], mode="linear", coordinates="align_corners"),
    resize(None, [1, 1, 1.3, 2.0], mode="linear", coordinates="half_pixel_symmetric"),
    resize(None, None, [10, 20], axes=[2, 3], mode="cubic", exclude_outside=1),
    resize(
        None,
        None,
        [3, 3],
        axes=[2, 3],
        mode="linear",
        antialias=1,
        keep_aspect_ratio_policy="not_smaller",
        reference=True,
    ),
    resize(
        [0.1, -0.2, 0.9, 1.1],
        None,
        [5, 8],
        axes=[2, 3],
        mode="linear",
        coordinates="tf_crop_and_resize",
        extrapolation_value=9.0,
    ),
    Case(
        "GridSample",
        IMAGE,
        normal(2, 5, 6, 2),
        opset=16,
        mode="bicubic",
        padding_mode="reflection",
        atol=1e-4,
    ),
    Case("GridSample", normal(1, 2, 3, 4, 5), normal(1, 2, 3, 4, 3), align_corners=1),
    Case("GridSample", IMAGE, normal(2, 5, 6, 2), mode="nearest", padding_mode="border"),
    Case("AffineGrid", normal(2, 2, 3), np.array([2, 1, 4, 5])),
    Case("RoiAlign", IMAGE, BOXES, np.array([1, 0, 1]), output_height=2, output_width=3),
    Case("RoiAlign", IMAGE, BOXES, np.array([1, 0, 1]), opset=10, mode="max", sampling_ratio=2),
    Case("MaxRoiPool", IMAGE, np.insert(BOXES, 0, [1, 0, 1], 1), pooled_shape=[2, 4]),
)
def test_resampling(case, device):
    case.check(device)


def recurrent(op, gates, directions, *more, **attributes):
    weights = [Fixed(normal(directions, gates * 6, n) / 2) for n in (5, 6)]
    bias = Fixed(normal(directions, 2 * gates * 6))
    outputs = 3 if op == "LSTM" else 2
    x = normal(4, 3, 5)
    return Case(op, x, *weights, bias, *more, outputs=outputs, hidden_size=6, **attributes)


LENGTHS = np.array([4, 1, 3], "int32")
STATE = normal(2, 3, 6)


@each(
    recurrent("RNN", 1, 1, direction="reverse", activations=["LeakyRelu"], activation_alpha=[0.2]),
    recurrent("GRU", 3, 1, LENGTHS, clip=0.8),
    recurrent("GRU", 3, 2, None, STATE, direction="bidirectional", linear_before_reset=1),
    recurrent("LSTM", 4, 2, LENGTHS, STATE, -STATE, normal(2, 18), direction="bidirectional"),
    recurrent("LSTM", 4, 1, input_forget=1, clip=0.5),
    Case(
        "Attention",
        normal(2, 5, 32),
        normal(2, 7, 16),
        normal(2, 7, 8),
        normal(5, 7) > -1,
        opset=23,
        q_num_heads=4,
        kv_num_heads=2,
        softcap=2.0,
        reference=True,
    ),
    Case(
        "Attention",
        *(normal(1, 2, n, 8, seed=i) if n else None for i, n in enumerate([3, 3, 3, 0, 4, 4])),
        outputs=3,
        opset=23,
        is_causal=1,
    ),
    Case(
        "RotaryEmbedding",
        normal(2, 3, 16),
        normal(9, 2),
        normal(9, 2, seed=1),
        integers(0, 9, 2, 3),
        opset=23,
        num_heads=2,
        rotary_embedding_dim=4,
        interleaved=1,
    ),
    Case("DFT", normal(2, 7, 2), 10, inverse=1),
    Case("DFT", normal(1, 1500, 1), 1500, onesided=1, reference=True, atol=1e-3),
    Case("STFT", normal(2, 70, 1), 8, normal(16), atol=1e-4),
    Case("BlackmanWindow", np.array(12), periodic=0),
    Case("SoftmaxCrossEntropyLoss", X, integers(0, 3, 2, 5), uniform(1, 2, 3), ignore_index=1),
)
def test_sequences(case, device):
    case.check(device)


BYTES = integers(0, 256, 2, 4, 5, 6, dtype="uint8")
SCALE = np.float32(0.3)
TIES = (np.arange(-100, 100, dtype="float32") + 0.5) * SCALE


@each(
    Case("QuantizeLinear", TIES, np.array(SCALE), np.int8(3)),
    Case("QuantizeLinear", X, uniform(0.01, 0.1, 2, 3, 3), axis=2, block_size=2),
    Case("DequantizeLinear", BYTES, uniform(0, 1, 4), integers(0, 256, 4, dtype="uint8")),
    Case("DynamicQuantizeLinear", IMAGE, outputs=3),
    Case(
        "MatMulInteger",
        BYTES,
        Fixed(integers(0, 256, 6, 7, dtype="uint8")),
        np.uint8(9),
        Fixed(integers(0, 256, 7, dtype="uint8")),
    ),
    Case("ConvInteger", BYTES, BYTES[:, :, :2, :2].copy(), np.uint8(100), pads=[1, 1, 1, 1]),
    Case(
        "QLinearConv",
        BYTES,
        0.02,
        np.uint8(128),
        Fixed(integers(-60, 60, 3, 4, 3, 3, dtype="int8")),
        [0.01, 0.02, 0.03],
        Fixed(np.zeros(3, "int8")),
        0.1,
        np.uint8(120),
        Fixed(integers(-999, 999, 3, dtype="int32")),
        pads=[1, 1, 1, 1],
    ),
)
def test_quantised(case, device):
    case.check(device)
