"""A small network built by hand, with explicit buffers and one command list for every batch.

Usage: python examples/explicit_commands.py [DEVICE]
"""

import sys

import numpy as np

import anygpu
from anygpu import ops

BATCH, PIXELS, HIDDEN, CLASSES = 32, 784, 128, 10


def dense_layer(device, weights, activation):
    graph = anygpu.Graph()
    x = graph.input("x", ("batch", len(weights)))
    return device.compile(graph, {"y": activation(x @ graph.constant(weights))})


def reference(images, first, second):
    scores = np.exp(np.maximum(images @ first, 0) @ second)
    return scores / scores.sum(-1, keepdims=True)


def main(spec="auto"):
    device = anygpu.Device(spec)
    random = np.random.default_rng(0)
    first = random.standard_normal((PIXELS, HIDDEN), np.float32) / PIXELS**0.5
    second = random.standard_normal((HIDDEN, CLASSES), np.float32) / HIDDEN**0.5
    encoder = dense_layer(device, first, ops.relu)
    classifier = dense_layer(device, second, ops.softmax)

    # One buffer holds the input, the hidden layer and the scratch, which the programs share.
    x_bytes, hidden_bytes = 4 * BATCH * PIXELS, 4 * BATCH * HIDDEN
    scratch_bytes = max(
        encoder.scratch_size({"x": (BATCH, PIXELS)}),
        classifier.scratch_size({"x": (BATCH, HIDDEN)}),
    )
    memory = device.buffer(x_bytes + hidden_bytes + scratch_bytes)
    x = memory.tensor((BATCH, PIXELS))
    hidden = memory.tensor((BATCH, HIDDEN), offset=x_bytes)
    scratch = memory.view(x_bytes + hidden_bytes, scratch_bytes)
    images = device.buffer(x_bytes, "upload").tensor((BATCH, PIXELS))
    probabilities = device.empty((BATCH, CLASSES), memory="readback")

    commands = device.commands()
    commands.copy(images, x)
    commands.dispatch(encoder, inputs={"x": x}, outputs={"y": hidden}, scratch=scratch)
    commands.dispatch(
        classifier, inputs={"x": hidden}, outputs={"y": probabilities}, scratch=scratch
    )

    weights = encoder.persistent_size + classifier.persistent_size
    print(f"{device.info.name}: {weights:,} bytes of weights, {scratch_bytes:,} of scratch")
    for step in range(3):
        batch = random.standard_normal((BATCH, PIXELS), np.float32)
        images.mapped()[...] = batch
        fence = device.queue.submit(commands)
        expected = reference(batch, first, second)  # the host works while the device does
        fence.wait()
        np.testing.assert_allclose(probabilities.mapped(), expected, rtol=1e-3)
        print(f"batch {step}: classes {probabilities.mapped().argmax(-1)[:8]} ..., as NumPy gives")


if __name__ == "__main__":
    main(*sys.argv[1:])
