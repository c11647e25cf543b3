"""IOBinding and OrtValues in the provider's memory."""

import numpy as np
import onnx
import pytest
from onnxruntime import OrtValue

from anygpu.ort.capi.values import TensorRef
from anygpu.ort.provider import memory, whole_run
from tests.ort.sessions import model, session

FLOAT = onnx.TensorProto.FLOAT
X = np.arange(300, dtype=np.float32)
NEGATE = model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
DECODER = model(
    """g (float[1, 256] token, float[n, 256] past) => (float[256] total, float[m, 256] present)
    <int64[1] rows = {0}> {
        present = Concat <axis = 0> (past, token)
        total = ReduceSum <keepdims = 0> (present, rows) }"""
)


def test_a_decoders_cache_stays_on_the_device(transfers):
    decoder = session(DECODER)
    past = OrtValue.ortvalue_from_numpy(np.zeros((0, 256), np.float32), "dml")
    for step in range(1, 7):
        transfers.update(up=0, down=0)
        binding = decoder.io_binding()
        binding.bind_cpu_input("token", token := np.full((1, 256), step, np.float32))
        binding.bind_ortvalue_input("past", past)
        binding.bind_output("total")
        binding.bind_output("present", "dml")
        decoder.run_with_iobinding(binding)
        total, past = binding.get_outputs()
        assert (total.numpy() == step * (step + 1) / 2).all()
        assert past.device_name() == "dml" and past.shape() == [step, 256]
        assert step < 3 or transfers == {"up": token.nbytes, "down": token.nbytes}
    assert past.numpy()[:, 0].tolist() == [1, 2, 3, 4, 5, 6]


def test_a_bound_input_is_a_copy_that_is_uploaded_once(transfers):
    negate, x = session(NEGATE), X.copy()
    value = OrtValue.ortvalue_from_numpy(x, "dml")
    x[:] = 0
    for _ in range(3):
        transfers.update(up=0)
        np.testing.assert_array_equal(negate.run(None, {"x": value})[0], -X)
    assert transfers["up"] == 0
    value.update_inplace(2 * X)
    np.testing.assert_array_equal(negate.run(None, {"x": value})[0], -2 * X)


def test_values_are_written_in_place_and_pass_between_sessions():
    first, second = session(NEGATE), session(NEGATE)
    target = OrtValue.ortvalue_from_shape_and_type([300], np.float32, "dml")
    binding = first.io_binding()
    binding.bind_ortvalue_output("y", target)
    for scale in (1, 2, 3):
        binding.bind_cpu_input("x", X * scale)
        first.run_with_iobinding(binding)
        np.testing.assert_array_equal(second.run(None, {"x": target})[0], X * scale)
    del first, binding
    np.testing.assert_array_equal(target.numpy(), -3 * X)


def test_pointers_into_a_value():
    negate, whole, expected = session(NEGATE), OrtValue.ortvalue_from_numpy(X, "dml"), X.copy()
    for source, target in [(0, 101), (150, 3), (60, 200), (7, 7)]:
        binding = negate.io_binding()
        binding.bind_input("x", "dml", 0, np.float32, [100], whole.data_ptr() + 4 * source)
        binding.bind_output("y", "dml", 0, np.float32, [100], whole.data_ptr() + 4 * target)
        negate.run_with_iobinding(binding)
        expected[target : target + 100] = -expected[source : source + 100]
    np.testing.assert_array_equal(whole.numpy(), expected)


def test_a_runs_input_is_not_kept_by_reference():
    both = session(
        model("g (float[n] x) => (float[n] y, float[n] same) { y = Neg(x) same = Identity(x) }")
    )
    binding, x = both.io_binding(), X.copy()
    binding.bind_cpu_input("x", x)
    binding.bind_output("same", "dml")
    both.run_with_iobinding(binding)
    x[:] = 0
    np.testing.assert_array_equal(binding.get_outputs()[0].numpy(), X)


def test_what_outlives_a_run_is_copied():
    x, address = X.copy(), memory.allocate(0, X.nbytes)
    whole_run.start(lambda: False)
    whole_run.current.run.copy(TensorRef(x.ctypes.data, FLOAT, 300), address)
    whole_run.end()
    x[:] = 0
    memory.copy(TensorRef(address, FLOAT, 300), x.ctypes.data)
    np.testing.assert_array_equal(x, X)
    memory.free(0, address)


def test_a_repeated_run_can_leave_its_output_on_the_device():
    negate = session(NEGATE)
    for scale in (1, 2):
        np.testing.assert_array_equal(negate.run(None, {"x": X * scale})[0], -X * scale)
    values = [OrtValue.ortvalue_from_shape_and_type([300], np.float32, "dml") for _ in range(2)]
    for scale, value in enumerate(values, 3):
        binding, x = negate.io_binding(), X * scale
        binding.bind_input("x", "cpu", 0, np.float32, [300], x.ctypes.data)
        binding.bind_ortvalue_output("y", value)
        negate.run_with_iobinding(binding)
    np.testing.assert_array_equal([value.numpy() for value in values], [-3 * X, -4 * X])


def test_a_pointer_from_elsewhere_is_refused():
    negate = session(NEGATE)
    binding = negate.io_binding()
    binding.bind_input("x", "dml", 0, np.float32, [300], X.ctypes.data)
    binding.bind_output("y")
    with pytest.raises(Exception, match="is not an address in the provider's memory"):
        negate.run_with_iobinding(binding)
