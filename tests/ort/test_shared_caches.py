"""Past and present in one buffer."""

import numpy as np
import onnx
import onnxruntime
import pytest

from anygpu.ort.provider.caches import SharedCaches
from tests.ort.sessions import session

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
layer (float[b, n, 32] q, float[b, n, 16] k, float[b, 1, p, 16] pk, float[b, 1, p, 16] pv,
       int32[b] last, int32 total)
    => (float[b, n, 32] y, float[b, 1, t, 16] nk, float[b, 1, t, 16] nv) {
    v = Neg(k)
    y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        q, k, v, pk, pv, last, total)
}""").SerializeToString()
RANDOM = np.random.default_rng(0)


class Decoding:
    """Steps on a pair of buffers, each checked against the CPU's on a copy of them."""

    def __init__(self, batch=1, capacity=40):
        self.ours, self.cpu = session(MODEL), onnxruntime.InferenceSession(MODEL)
        self.expected = [np.zeros((batch, 1, capacity, 16), np.float32) for _ in "kv"]
        self.values = [onnxruntime.OrtValue.ortvalue_from_numpy(x, "dml", 0) for x in self.expected]

    def step(self, count, lengths):
        q, k = (RANDOM.standard_normal((len(lengths), count, x), np.float32) for x in (32, 16))
        feeds = {"q": q, "k": k, "last": np.array(lengths, np.int32) - 1}
        feeds["total"] = np.array(max(lengths), np.int32)
        pasts = dict(zip(("pk", "pv"), self.expected, strict=True))
        y, *self.expected = self.cpu.run(None, feeds | pasts)

        binding = self.ours.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        for name, value in zip("kv", self.values, strict=True):
            binding.bind_ortvalue_input(f"p{name}", value)
            binding.bind_ortvalue_output(f"n{name}", value)
        self.ours.run_with_iobinding(binding)
        for row, length in enumerate(lengths):
            found = binding.get_outputs()[0].numpy()[row, :length]
            np.testing.assert_allclose(found, y[row, :length], atol=1e-5)
            for value, right in zip(self.values, self.expected, strict=True):
                np.testing.assert_array_equal(
                    value.numpy()[row, :, :length], right[row, :, :length]
                )


@pytest.fixture
def uploads(monkeypatch):
    """How many rows of the past each run has taken from the host."""
    counts, pasts = [], SharedCaches._pasts

    def counted(*arguments):
        given = pasts(*arguments)
        counts.append(sum(x.shape[2] for x in given.values() if isinstance(x, np.ndarray)) // 2)
        return given

    monkeypatch.setattr(SharedCaches, "_pasts", counted)
    return counts


def test_a_buffer_on_the_device_is_appended_to_and_rewound(uploads):
    decoding = Decoding(capacity=4096)
    for count, total in [(5, 5), (1, 6), (1, 7), (3, 10), (1, 11), (1, 8), (1, 9), (2, 2)]:
        decoding.step(count, [total])
    assert uploads == [0] * 8


def test_a_write_from_outside_is_seen(uploads):
    decoding = Decoding()
    decoding.step(5, [5])
    decoding.expected[1][0, 0, 2, 3] = 9
    decoding.values[1].update_inplace(decoding.expected[1])
    decoding.step(1, [6])
    decoding.step(1, [7])
    assert uploads == [0, 5, 0]


def test_sequences_that_end_in_different_places(uploads):
    decoding = Decoding(batch=2)
    for count, lengths in [(5, [5, 2]), (1, [6, 3]), (1, [7, 4]), (1, [8, 5])]:
        decoding.step(count, lengths)
    assert len(uploads) == 4


def test_a_buffer_that_is_not_shared_stays_as_it_was(uploads):
    ours, cpu = session(MODEL), onnxruntime.InferenceSession(MODEL)
    shapes = {"q": (1, 1, 32), "k": (1, 1, 16), "pk": (1, 1, 9, 16), "pv": (1, 1, 9, 16)}
    for total in (4, 5):
        feeds = {name: RANDOM.standard_normal(x, np.float32) for name, x in shapes.items()}
        feeds |= {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
        before = feeds["pk"].copy()
        (y, keys, _), (right, right_keys, _) = ours.run(None, feeds), cpu.run(None, feeds)
        np.testing.assert_allclose(y, right, atol=1e-5)
        np.testing.assert_array_equal(keys[:, :, :total], right_keys[:, :, :total])
        np.testing.assert_array_equal(keys[:, :, total:], before[:, :, total:])
        np.testing.assert_array_equal(feeds["pk"], before)
    assert uploads == [3, 4]
