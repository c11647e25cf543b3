"""Models that are damaged at random either run, or fail with one of our errors."""

import os
import random

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor

import anygpu
from anygpu.session.cpu import provider
from tests.inputs.models import function, parse
from tests.onnx.cases import normal

ROUNDS = int(os.environ.get("ANYGPU_TEST_MUTANTS", "400"))
FEEDS = {"x": normal(1, 2, 4, 4), "i": np.int64([1, 0])}
MODEL = parse(
    """g (float[n, 2, 4, 4] x, int64[2] i) => (float[?, ?] y, string[?] label, float[?, ?] rows)
    <float[1, 2, 1, 1] w = {1, 2}, int64[2] flat = {-1, 2}, int64 two = {2}, bool yes = {1}> {
    c = Conv <strides = [1, 1], pads = [0, 0, 0, 0], group = 1> (x, w)
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2], auto_pad = "VALID"> (c)
    r = Reshape(p, flat)
    picked = Gather <axis = 1> (r, i)
    f = own.f(picked)
    looped = Loop(two, yes, f) <body = b (int64 k, bool on, float[?, ?] s)
        => (bool again, float[?, ?] t) { again = Identity(on) t = Add(s, picked) }>
    y = If(yes) <then_branch = a () => (float[?, ?] u) { u = Softmax <axis = -1> (looped) },
        else_branch = e () => (float[?, ?] v) { v = Constant <value = float[1, 1] {3}> () }>
    last, rows = Scan <num_scan_inputs = 1, scan_input_axes = [0], body = s (float[?, ?] h,
        float[?] row) => (float[?, ?] h2, float[?] o) { h2 = Mul(h, row) o = Neg(row) }> (r, f)
    class, scores = ai.onnx.ml.LinearClassifier <coefficients = [1.0, 2.0, 3.0, 4.0],
        intercepts = [0.0, 0.0], classlabels_strings = ["a", "b"]> (last)
    label = Identity(class)
    }"""
    + function("f", "h = Elu <alpha = 0.5> (a) b = Cast <to = 1> (h)")
)
NUMBERS = [0, 1, 2, 3, 7, 8, 9, 16, -1, -2, 100, 2**31 - 1, 2**62, -(2**63)]
WORDS = ["", "x", "y", "r", "s", "on", "i", "f", "own", "Loop", "If", "Scan", "Split", "body", "?"]


def fields_of(message):
    for field, value in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from fields_of(inner)


def with_damaged_field(chance):
    model = onnx.load_from_string(MODEL.SerializeToString())
    message, field = chance.choice(list(fields_of(model)))
    value = getattr(message, field.name)
    others = {
        FieldDescriptor.TYPE_STRING: WORDS,
        FieldDescriptor.TYPE_BYTES: [b"", b"\xff", b"SAME_UPPER"],
        FieldDescriptor.TYPE_FLOAT: [0.0, float("nan"), float("inf")],
        FieldDescriptor.TYPE_INT64: NUMBERS,
        FieldDescriptor.TYPE_INT32: NUMBERS[:-2],
        FieldDescriptor.TYPE_ENUM: range(15),
    }.get(field.type)
    if chance.random() < 0.2 or not (others or hasattr(value, "append")):
        message.ClearField(field.name)
    elif not hasattr(value, "append"):
        setattr(message, field.name, chance.choice(others))
    elif others and chance.random() < 0.6:
        value[chance.randrange(len(value))] = chance.choice(others)
    elif chance.random() < 0.5:
        value.append(chance.choice(value))
    else:
        del value[chance.randrange(len(value))]
    return model


def with_damaged_bytes(chance):
    data = bytearray(MODEL.SerializeToString())
    for _ in range(chance.choice([1, 1, 2])):
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    return bytes(data)


@pytest.mark.filterwarnings("ignore::anygpu.FallbackWarning")
@pytest.mark.parametrize("damage", [with_damaged_field, with_damaged_bytes])
def test_a_damaged_model_never_ends_in_a_bare_error(damage, monkeypatch):
    monkeypatch.setattr(provider, "onnxruntime", lambda: None)
    assert list(anygpu.Session(MODEL, "cpu").run(FEEDS)) == ["y", "label", "rows"]
    refused = 0
    for seed in range(ROUNDS):
        try:
            anygpu.Session(damage(random.Random(seed)), "cpu").run(FEEDS)
        except anygpu.Error:
            refused += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert 0 < refused < ROUNDS
