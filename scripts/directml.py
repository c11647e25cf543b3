"""Which functions of `anygpu.ops` do the job of each DirectML operator."""

from collections.abc import Callable
from typing import NamedTuple

from anygpu import ops


class Entry(NamedTuple):
    """`note` writes an argument of the functions as `name=`, which a test checks."""

    names: list[str]
    functions: list[Callable[..., object]]
    note: str


def entry(names: str, *functions: Callable[..., object], note: str = "") -> Entry:
    return Entry(names.split(), list(functions), note)


def prefixed(prefix: str, *entries: Entry) -> list[Entry]:
    return [each._replace(names=[f"{prefix}_{name}" for name in each.names]) for each in entries]


ARITHMETIC = prefixed(
    "ELEMENT_WISE",
    entry("IDENTITY", ops.identity),
    entry("ABS", ops.absolute),
    entry("NEGATE", ops.negative),
    entry("SIGN", ops.sign),
    entry("RECIP", ops.reciprocal),
    entry("SQRT", ops.sqrt),
    entry("EXP", ops.exp),
    entry("LOG", ops.log),
    entry("ERF", ops.erf),
    entry("SIN", ops.sin),
    entry("COS", ops.cos),
    entry("TAN", ops.tan),
    entry("ASIN", ops.asin),
    entry("ACOS", ops.acos),
    entry("ATAN", ops.atan),
    entry("ATAN_YX", ops.atan2),
    entry("SINH", ops.sinh),
    entry("COSH", ops.cosh),
    entry("TANH", ops.tanh),
    entry("ASINH", ops.asinh),
    entry("ACOSH", ops.acosh),
    entry("ATANH", ops.atanh),
    entry("FLOOR", ops.floor),
    entry("CEIL", ops.ceil),
    entry("ROUND", ops.rint, ops.trunc, ops.round_half_away, note="One for each rounding mode"),
    entry("CLIP CLIP1", ops.clip),
    entry("THRESHOLD", ops.maximum),
    entry("ADD ADD1", ops.add),
    entry("SUBTRACT", ops.subtract),
    entry("MULTIPLY", ops.multiply),
    entry("DIVIDE", ops.divide),
    entry("MAX", ops.maximum),
    entry("MIN", ops.minimum),
    entry("MEAN", ops.average),
    entry("POW CONSTANT_POW", ops.power, note="Cast the exponent to the type of the base"),
    entry("MODULUS_TRUNCATE", ops.fmod),
    entry("MODULUS_FLOOR", ops.mod),
    entry("DIFFERENCE_SQUARE", ops.squared_difference),
)

LOGIC = prefixed(
    "ELEMENT_WISE",
    entry("LOGICAL_AND", ops.logical_and),
    entry("LOGICAL_OR", ops.logical_or),
    entry("LOGICAL_XOR", ops.logical_xor),
    entry("LOGICAL_NOT", ops.logical_not),
    entry("LOGICAL_EQUALS", ops.equal),
    entry("LOGICAL_GREATER_THAN", ops.greater),
    entry("LOGICAL_GREATER_THAN_OR_EQUAL", ops.greater_equal),
    entry("LOGICAL_LESS_THAN", ops.less),
    entry("LOGICAL_LESS_THAN_OR_EQUAL", ops.less_equal),
    entry("IS_NAN", ops.is_nan),
    entry("IS_INFINITY", ops.is_inf, note="`positive=` and `negative=` give the mode"),
    entry("IF", ops.where),
    entry("BIT_AND", ops.bitwise_and),
    entry("BIT_OR", ops.bitwise_or),
    entry("BIT_XOR", ops.bitwise_xor),
    entry("BIT_NOT", ops.invert),
    entry("BIT_COUNT", ops.bit_count),
    entry("BIT_SHIFT_LEFT", ops.shift_left),
    entry("BIT_SHIFT_RIGHT", ops.shift_right),
)

ACTIVATIONS = prefixed(
    "ACTIVATION",
    entry("IDENTITY", ops.identity),
    entry("LINEAR", ops.affine),
    entry("RELU", ops.relu),
    entry("LEAKY_RELU PARAMETERIZED_RELU", ops.leaky_relu, note="`slope=` is a number or a tensor"),
    entry("THRESHOLDED_RELU", ops.thresholded_relu),
    entry("SHRINK", ops.shrink),
    entry("ELU", ops.elu),
    entry("CELU", ops.celu),
    entry("SCALED_ELU", ops.selu),
    entry("GELU", ops.gelu),
    entry("SIGMOID", ops.sigmoid),
    entry("HARD_SIGMOID", ops.hard_sigmoid),
    entry("SWISH", ops.silu),
    entry("HARD_SWISH", ops.hard_swish),
    entry("TANH", ops.tanh),
    entry("SCALED_TANH", ops.scaled_tanh),
    entry("SOFTPLUS", ops.softplus),
    entry("PARAMETRIC_SOFTPLUS", ops.scaled_softplus),
    entry("SOFTSIGN", ops.softsign),
    entry("SOFTMAX SOFTMAX1", ops.softmax),
    entry("LOG_SOFTMAX LOG_SOFTMAX1", ops.softmax, note="`log=True`"),
    entry("HARDMAX HARDMAX1", ops.hardmax),
)

LAYERS = [
    entry(
        "CONVOLUTION",
        *(ops.conv, ops.conv_transpose),
        note="Forward and backward. Both cross-correlate: to convolve, reverse the weights",
    ),
    entry("GEMM", ops.gemm),
    entry(
        "MULTIHEAD_ATTENTION MULTIHEAD_ATTENTION1",
        ops.multi_head_attention,
        note="Slice stacked operands and add their bias first. A relative position bias is one of "
        "the masks. `key_starts=` and `key_ends=` are the masks by length, and `mask_value=` is "
        "the filter value. Sequences are padded to one length, and not packed",
    ),
    entry("RNN", ops.rnn, note="`activations=` takes the eleven that ONNX allows"),
    entry("GRU", ops.gru),
    entry("LSTM", ops.lstm),
]

REDUCTIONS = [
    entry(
        "REDUCE",
        *(ops.reduce_sum, ops.reduce_prod, ops.reduce_mean, ops.reduce_max, ops.reduce_min),
        *(ops.reduce_l1, ops.reduce_l2, ops.reduce_sum_square, ops.reduce_log_sum),
        *(ops.reduce_log_sum_exp, ops.argmax, ops.argmin),
    ),
    entry("ARGMAX", ops.argmax, note="`last=` is the direction"),
    entry("ARGMIN", ops.argmin),
    entry("CUMULATIVE_SUMMATION", ops.cumulative_sum),
    entry("CUMULATIVE_PRODUCT", ops.cumulative_prod),
    entry("TOP_K TOP_K1", ops.top_k, note="`largest=` is the direction"),
    entry("NONZERO_COORDINATES", ops.nonzero),
]

POOLING = [
    entry("AVERAGE_POOLING AVERAGE_POOLING1", ops.average_pool),
    entry("LP_POOLING LP_POOLING1", ops.lp_pool),
    entry("MAX_POOLING MAX_POOLING1 MAX_POOLING2", ops.max_pool, ops.max_pool_indices),
    entry("MAX_UNPOOLING", ops.max_unpool),
    entry("ROI_POOLING", ops.roi_pool, note="The batch indices are a tensor of their own"),
    entry(
        "ROI_ALIGN ROI_ALIGN1",
        ops.roi_align,
        note="`samples=` is the minimum and maximum. Every box costs the maximum, so keep it tight",
    ),
    entry("UPSAMPLE_2D RESAMPLE", ops.resize),
    entry(
        "RESAMPLE1 RESAMPLE2 RESAMPLE3",
        ops.resize,
        note="`offsets=` has the input and output pixel offsets. `rounding=` is ceil for the "
        "increasing direction, and floor for the decreasing one",
    ),
]

NORMS = [
    entry("BATCH_NORMALIZATION", ops.batch_norm),
    entry(
        "MEAN_VARIANCE_NORMALIZATION MEAN_VARIANCE_NORMALIZATION1 MEAN_VARIANCE_NORMALIZATION2",
        *(ops.layer_norm, ops.rms_norm, ops.normalize),
        note="`center=` uses the mean, and `rescale=` the variance",
    ),
    entry("LOCAL_RESPONSE_NORMALIZATION", ops.local_response_norm),
    entry("LP_NORMALIZATION", ops.lp_normalize),
    entry("VALUE_SCALE_2D", ops.affine, note="`bias=` has the shape (channels, 1, 1)"),
]

MOVEMENT = [
    entry("CAST", ops.cast),
    entry("SLICE SLICE1", ops.strided_slice, note="Python's bounds, not a window's"),
    entry("SPLIT", ops.split),
    entry("JOIN", ops.concat),
    entry("PADDING PADDING1", ops.pad),
    entry("TILE", ops.tile),
    entry("SPACE_TO_DEPTH SPACE_TO_DEPTH1", ops.space_to_depth),
    entry("DEPTH_TO_SPACE DEPTH_TO_SPACE1", ops.depth_to_space),
    entry("REVERSE_SUBSEQUENCES", ops.reverse_sequence),
    entry("FOLD", ops.fold),
    entry("UNFOLD", ops.unfold),
    entry("GATHER", ops.gather),
    entry("GATHER_ELEMENTS", ops.gather_elements),
    entry("GATHER_ND GATHER_ND1", ops.gather_nd),
    entry("SCATTER_ELEMENTS", ops.scatter_elements),
    entry("SCATTER_ND", ops.scatter_nd),
]

CREATION = [
    entry("FILL_VALUE_CONSTANT", ops.full),
    entry("FILL_VALUE_SEQUENCE", ops.sequence),
    entry("DIAGONAL_MATRIX", ops.eye),
    entry("DIAGONAL_MATRIX1", ops.fill_diagonals, note="An inverted span is two calls"),
    entry("ONE_HOT", ops.one_hot),
    entry("RANDOM_GENERATOR", ops.philox),
]

QUANTISATION = [
    entry("ELEMENT_WISE_QUANTIZE_LINEAR", ops.quantize),
    entry("ELEMENT_WISE_DEQUANTIZE_LINEAR", ops.dequantize),
    entry("QUANTIZE", ops.quantize, ops.pack_bits, note="`block=`, and `bits=4` for int4"),
    entry("DEQUANTIZE", ops.unpack_bits, ops.dequantize, note="`block=`"),
    entry("DYNAMIC_QUANTIZE_LINEAR", ops.dynamic_quantize),
    entry("ELEMENT_WISE_QUANTIZED_LINEAR_ADD", ops.quantized_add),
    entry("MATRIX_MULTIPLY_INTEGER", ops.matmul_integer),
    entry("MATRIX_MULTIPLY_INTEGER_TO_FLOAT", ops.matmul_to_float),
    entry("QUANTIZED_LINEAR_MATRIX_MULTIPLY", ops.quantized_matmul),
    entry("CONVOLUTION_INTEGER", ops.conv_integer),
    entry("QUANTIZED_LINEAR_CONVOLUTION", ops.quantized_conv),
    entry("QUANTIZED_LINEAR_AVERAGE_POOLING", ops.quantized_average_pool),
]

TRAINING = [
    entry("ELEMENT_WISE_CLIP_GRAD ELEMENT_WISE_CLIP_GRAD1", ops.clip_grad),
    entry("ACTIVATION_RELU_GRAD", ops.relu_grad),
    entry("AVERAGE_POOLING_GRAD", ops.average_pool_grad),
    entry("MAX_POOLING_GRAD", ops.max_pool_grad),
    entry("RESAMPLE_GRAD RESAMPLE_GRAD1", ops.resize_grad),
    entry("SLICE_GRAD", ops.strided_slice_grad),
    entry(
        "ROI_ALIGN_GRAD",
        ops.roi_align_grad,
        note="The boxes' gradient is the true derivative, unlike DirectML's documented formula",
    ),
    entry("LOCAL_RESPONSE_NORMALIZATION_GRAD", ops.local_response_norm_grad),
    entry("BATCH_NORMALIZATION_GRAD", ops.batch_norm_grad),
    entry("BATCH_NORMALIZATION_TRAINING", ops.batch_norm_training),
    entry("BATCH_NORMALIZATION_TRAINING_GRAD", ops.batch_norm_grad, note="`training=True`"),
    entry("ADAM_OPTIMIZER", ops.adam),
]

TABLES = {
    "Arithmetic": ARITHMETIC,
    "Logic and bits": LOGIC,
    "Activations": ACTIVATIONS,
    "Layers": LAYERS,
    "Reductions": REDUCTIONS,
    "Pooling and resampling": POOLING,
    "Norms": NORMS,
    "Moving data": MOVEMENT,
    "Creation": CREATION,
    "Quantisation": QUANTISATION,
    "Training": TRAINING,
}
