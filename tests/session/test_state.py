"""`State`: values that a model carries from run to run."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import anygpu
from anygpu.session import caches
from tests import tested
from tests.checking import assert_close, kernels, random


def model(text):
    imports = '["" : 23, "com.microsoft" : 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {text}")


def decoder(body, extra=""):
    """Takes `x` of two heads of 8, and the caches `k` and `v`, which become `k2` and `v2`."""
    return model(
        f"""g (float[b, 2, n, 8] x, float[b, 2, past, 8] k, float[b, 2, past, 8] v {extra})
        => (float[b, 2, n, 8] y, float[b, 2, total, 8] k2, float[b, 2, total, 8] v2) {{ {body} }}"""
    )


KV = {"k2": "k", "v2": "v"}
ATTEND = """kt = Transpose<perm = [0, 1, 3, 2]>({k}) s = MatMul({q}, kt)
    p = Softmax(s) {y} = MatMul(p, {v})"""
DECODERS = {
    "concat": decoder(
        "a = Tanh(x) k2 = Concat<axis = 2>(k, a) v2 = Concat<axis = -2>(v, x)"
        + ATTEND.format(q="x", k="k2", v="v2", y="y")
    ),
    "casts": decoder(
        """h = Cast<to = 10>(x) kh = Cast<to = 10>(k) vh = Cast<to = 10>(v) a = Neg(h)
        kc = Concat<axis = 2>(kh, a) vc = Concat<axis = 2>(vh, h)
        k2 = Cast<to = 1>(kc) v2 = Cast<to = 1>(vc)"""
        + ATTEND.format(q="h", k="kc", v="vc", y="yh")
        + " y = Cast<to = 1>(yh)"
    ),
    "Attention": decoder('a = Neg(x) y, k2, v2 = Attention(x, a, x, "", k, v)'),
    "MultiHeadAttention": decoder(
        """t = Transpose<perm = [0, 2, 1, 3]>(x) flat = Constant<value_ints = [0, 0, 16]>()
        q = Reshape(t, flat) a = Neg(q)
        y, k2, v2 = com.microsoft.MultiHeadAttention<num_heads = 2>(q, a, q, "", "", "", k, v)"""
    ),
}
CELL = model(
    """g (float[2, 4] x, float[2, 4] h, int32[1] i) => (float[1, 4] y, float[2, 4] h2) {
        s = Add(x, h) h2 = Tanh(s) y = Gather(h2, i)
    }"""
)


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr(caches, "_SPARE_BYTES", 0)


def compare(session, carried, first, feeds, tolerance=None, reference=None):
    """Runs with a state, and yields it each time it agrees with runs that pass arrays along."""
    reference = reference or anygpu.Session(session._model.parsed().proto(), "cpu")
    state, arrays = anygpu.State(carried), first
    for feed in feeds:
        outputs = session.run(feed | (first if arrays is first else {}), state)
        expected = reference.run(feed | arrays)
        arrays = {source: expected.pop(name) for name, source in carried.items()}
        assert list(outputs) == list(expected)
        for name, right in (expected | arrays).items():
            assert_close(outputs[name] if name in outputs else state[name], right, tolerance)
        yield state


def tokens(batch, lengths):
    return [{"x": random(batch, 2, n, 8, seed=step)} for step, n in enumerate(lengths)]


def past(batch, length):
    return {name: random(batch, 2, length, 8, seed=ord(name)) for name in "kv"}


def held(state, name):
    return state._held.values()[name]


def assert_in_place(session, states, moves):
    """The keys move only so often, and no kernel writes more than a step's own entries."""
    buffers = []
    for state in states:
        buffers.append(held(state, "k")._buffer)
        (group,), program = state._held.bound._groups, state._held.bound._program
        compilation = program._plans.compilation()
        lowering = compilation.lowering(
            next(reversed(program._bound.values())).bindings, tuple(group.layouts)
        )
        slots = (x for level in lowering.levels() for launch, _, _ in level for x in launch.slots)
        written = str([slot.tensor.shape for slot in slots if slot.written])
        assert "past" not in written
        assert "capacity" not in written
    assert len(set(buffers)) == 1 + moves
    assert not session.report().fallbacks


def test_a_cache_grows_in_place_and_doubles(any_device):
    session = anygpu.Session(DECODERS["concat"], any_device)
    states = compare(session, KV, past(3, 0), tokens(3, [2, 1, 1, 1, 5, 1, 1]))
    assert_in_place(session, states, moves=2)  # it has room for 4, then 10, then 22


@pytest.mark.parametrize("name", ["Attention", "MultiHeadAttention"])
def test_attention_operators_append_in_place(device, name):
    session = anygpu.Session(DECODERS[name], device)
    assert_in_place(session, compare(session, KV, past(2, 1), tokens(2, [1, 2, 1, 1])), moves=1)


@pytest.mark.parametrize(("name", "precision"), [("casts", "model"), ("concat", "fp16")])
def test_a_float32_cache_that_is_read_in_float16_is_stored_so(device, name, precision):
    session = anygpu.Session(DECODERS[name], device, precision)
    states = list(compare(session, KV, past(2, 2), tokens(2, [1, 1, 1, 1]), 2e-2))
    assert held(states[-1], "k")._stored == np.float16
    assert_in_place(session, states[-1:], moves=0)


WIDENED = {
    "model": "a = Cast<to = 10>(x) k2 = Concat<axis = 2>(k, a) keys = Cast<to = 1>(k2)",
    "fp16": "a = Cast<to = 1>(k) keys = Concat<axis = 2>(a, x) k2 = Cast<to = 10>(keys)",
}


@pytest.mark.parametrize("precision", WIDENED)
def test_a_float16_cache_is_widened_as_it_is_read(device, precision):
    widening = model(
        f"""g (float[b, 2, n, 8] x, float16[b, 2, past, 8] k)
        => (float[b, 2, n, 8] y, float16[b, 2, total, 8] k2)
        {{ {WIDENED[precision]} {ATTEND.format(q="x", k="keys", v="keys", y="y")} }}"""
    )
    session = anygpu.Session(widening, device, precision)
    first, feeds = {"k": random(2, 2, 1, 8, dtype="float16")}, tokens(2, [1, 2, 1, 1])
    states = compare(session, {"k2": "k"}, first, feeds, 2e-2 if precision == "fp16" else None)
    assert_in_place(session, states, moves=1)


GROUPED = model(
    """g (float[b, n, 64] x, float[b, 1, past, 16] k, float[b, 1, past, 16] v, int32[b] last,
        int32 total, float[16, 8] cos, float[16, 8] sin)
    => (float[b, n, 32] y, float[b, 1, ?, 16] k2, float[b, 1, ?, 16] v2) {
        y, k2, v2 = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1>(x, "", "", k, v, last, total, cos, sin)
    }"""
)


def grouped(session, steps):
    """Each step is its number of tokens, and then the length of each sequence after it."""
    tables = {"cos": np.cos(random(16, 8)), "sin": np.sin(random(16, 8))}
    feeds = [
        {
            "x": random(2, count, 64, seed=number),
            "last": np.array(lengths, "int32") - 1,
            "total": np.array(max(lengths), "int32"),
            **tables,
        }
        for number, (count, *lengths) in enumerate(steps)
    ]
    return compare(session, KV, dict.fromkeys("kv", random(2, 1, 0, 16)), feeds, 1e-4)


def test_group_query_attention_appends_in_place(device):
    session = anygpu.Session(GROUPED, device)
    states = grouped(session, [(2, 2, 2), (1, 3, 3), (1, 4, 4), (1, 5, 5), (1, 6, 6)])
    assert_in_place(session, states, moves=1)


def test_group_query_attention_follows_sequences_that_end_in_different_places(device):
    states = grouped(anygpu.Session(GROUPED, device), [(2, 2, 2), (1, 3, 3), (1, 4, 3), (1, 5, 4)])
    kinds = [type(held(state, "k")) for state in states]
    assert kinds == [caches.Cache, caches.Cache, caches.Ragged, caches.Ragged]


def test_a_layers_appends_share_a_dispatch(device):
    session = anygpu.Session(DECODERS["concat"], device)
    session.run(tokens(1, [1])[0] | past(1, 3), anygpu.State(KV))
    assert kernels(session.report().dispatches).count("elementwise") == 1


def test_a_first_value_beyond_float16_is_kept(device):
    session = anygpu.Session(DECODERS["concat"], device, "fp16")
    inputs = tokens(1, [1])[0] | {name: x * 1e6 for name, x in past(1, 2).items()}
    session.run(inputs, state := anygpu.State(KV))
    np.testing.assert_array_equal(state.fork()["v"][:, :, :2], inputs["v"])


def cell_feeds(count):
    return [{"x": random(2, 4, seed=n), "i": np.array([n % 2], "int32")} for n in range(count)]


def test_an_rnn_state_stays_on_the_device(any_device):
    session = anygpu.Session(CELL, any_device)
    states = compare(session, {"h2": "h"}, {"h": random(2, 4)}, cell_feeds(5))
    assert len({held(state, "h")._buffer for state in states}) == 2


def test_a_failed_run_leaves_the_state_as_it_was(device):
    looks_up = decoder(
        "k2 = Concat<axis = 2>(k, x) s = ReduceSum(k2) v2 = Add(v, s) y = Gather(x, i)",
        ", int64[1] i",
    )
    session, good = anygpu.Session(looks_up, device), {"i": np.array([0])}
    feeds = [feed | good for feed in tokens(1, [1, 1, 1, 1])]
    for state in compare(session, KV, past(1, 2), feeds):
        before = {name: state[name] for name in "kv"}
        for restart in ({}, past(1, 3)):
            with pytest.raises(anygpu.InputError, match="out of range"):
                session.run(tokens(1, [1])[0] | restart | {"i": np.array([7])}, state)
        for name, array in before.items():
            np.testing.assert_array_equal(state[name], array)


HISTORY = "g (float[n, 4] x, float[past, 4] h) => (float[?, ?] y, float[?, 4] h2)"
OTHERS = {
    "a window": """c = Concat<axis = 0>(h, x) from = Constant<value_ints = [-5]>()
        to = Constant<value_ints = [99]>() h2 = Slice(c, from, to) y = Neg(c)""",
    "entries made from the past": "a = Neg(h) h2 = Concat<axis = 0>(h, x, a) y = Abs(h)",
    "stages": """h2 = Concat<axis = 0>(h, x) r = Relu(h2) at = NonZero(r)
        f = Cast<to = 1>(at) s = ReduceSum(h2) y = Add(f, s)""",
    "a CPU node": """s = SequenceConstruct(h, x) h2 = ConcatFromSequence<axis = 0>(s)
        y = Neg(h2)""",
    "a CPU node that reads the cache": """h2 = Concat<axis = 0>(h, x)
        s = SequenceConstruct(h2, h) y = ConcatFromSequence<axis = 0>(s)""",
    "no change": "h2 = Identity(h) y = Neg(x)",
}


@pytest.mark.filterwarnings("ignore::anygpu.FallbackWarning")
@pytest.mark.parametrize(
    ("name", "where"), [*((name, tested.name()) for name in OTHERS), ("a window", "cpu")]
)
def test_any_model_carries_its_state(name, where):
    session = anygpu.Session(model(f"{HISTORY} {{ {OTHERS[name]} }}"), where)
    feeds = [{"x": random(n, 4, seed=step)} for step, n in enumerate([2, 1, 3, 2])]
    assert len(list(compare(session, {"h2": "h"}, {"h": random(2, 4)}, feeds))) == 4
    if where == tested.name():
        assert bool(session.report().fallbacks) == ("CPU node" in name)


def test_a_given_input_restarts_its_value_and_is_never_written(device):
    session, state = anygpu.Session(DECODERS["concat"], device), anygpu.State(KV)
    (feed,), first = tokens(1, [1]), past(1, 3)
    tensors = {name: device.tensor(array) for name, array in first.items()}
    expected = session.run(feed | first, state)["y"]
    session.run(feed, state)
    assert_close(session.run(feed | tensors, state)["y"], expected)
    assert state["k2"].shape == (1, 2, 4, 8)
    np.testing.assert_array_equal(tensors["k"].numpy(), first["k"])


def test_a_profile_leaves_the_state_as_it_was(device, monkeypatch):
    monkeypatch.setattr("anygpu.runtime.profiling.profile._SECONDS", 0)
    session = anygpu.Session(DECODERS["concat"], device)
    for state in compare(session, KV, past(1, 0), tokens(1, [2, 1])):
        assert len(session.profile(tokens(1, [1])[0], state)) == len(session.report().dispatches)


@pytest.mark.parametrize(
    ("carried", "message"),
    [
        ({"h3": "h"}, r"'h3', which is not an output .*\['y', 'h2'\]"),
        ({"h2": "g"}, "'g', which is not an input"),
        ({"h2": "i"}, "'h2', which is float32, to input 'i', which must be int32"),
        ({"h2": "h"}, "'h' is missing: the state needs its first value"),
        ({"h2": "h", "y": "h"}, "two outputs cannot both become the input 'h'"),
        (["h2", "h"], "expected a dict"),
    ],
)
def test_a_wrong_state_is_named(device, carried, message):
    with pytest.raises(anygpu.InputError, match=message):
        anygpu.Session(CELL, device).run(cell_feeds(1)[0], anygpu.State(carried))


def test_misuse_is_named(device):
    session, state, (feed,) = anygpu.Session(CELL, device), anygpu.State({"h2": "h"}), cell_feeds(1)
    with pytest.raises(anygpu.InputError, match="no value for 'h' before its first run"):
        state["h"]
    session.run(feed | {"h": random(2, 4)}, state)
    with pytest.raises(anygpu.InputError, match="does not carry 'x'"):
        state["x"]
    with pytest.raises(anygpu.InputError, match="'x' must be float32"):
        session.run(feed | {"x": np.zeros((2, 4))}, state)
    with pytest.raises(anygpu.InputError, match="another device"):
        anygpu.Session(CELL, "cpu").run(feed, state)
    with pytest.raises(anygpu.InputError, match=r"must be an anygpu\.State"):
        session.run(feed, {"h2": "h"})


def test_a_state_serves_one_thread_at_a_time(device):
    session, state, (feed,) = anygpu.Session(CELL, device), anygpu.State({"h2": "h"}), cell_feeds(1)
    entered, finish = threading.Event(), threading.Event()

    class Slow:
        def __array__(self, dtype=None, copy=None):
            entered.set()
            finish.wait()
            return feed["x"]

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(session.run, feed | {"x": Slow(), "h": feed["x"]}, state)
        entered.wait()
        try:
            with pytest.raises(anygpu.InputError, match="in use by another thread"):
                session.run(feed, state)
        finally:
            finish.set()
        first.result()
    assert_close(state["h"], np.tanh(2 * feed["x"]))


@pytest.mark.parametrize(
    ("fork", "name", "on_gpu"),
    [
        (anygpu.State.fork, "concat", True),
        (copy.copy, "casts", True),
        (copy.deepcopy, "concat", True),
        (copy.copy, "concat", False),
    ],
)
def test_forks_of_a_cache_go_their_own_ways(device, fork, name, on_gpu, transfers):
    session = anygpu.Session(DECODERS[name], device if on_gpu else "cpu", fallback=not on_gpu)
    start, *steps = tokens(1, [3, 1, 1, 1, 1])
    session.run(start | past(1, 2), state := anygpu.State(KV))
    before = dict(transfers)
    states = [state, fork(state)]
    assert transfers == before
    arrays = [{name: state[name] for name in "kv"} for _ in states]
    reference = anygpu.Session(DECODERS[name], "cpu")
    for turn, step in enumerate(steps):
        right = reference.run(step | arrays[turn % 2])
        arrays[turn % 2] = {"k": right["k2"], "v": right["v2"]}
        y = session.run(step, states[turn % 2])["y"]
        assert_close(y, right["y"], 5e-3 if name == "casts" else None)
    for each, right in zip(states, arrays, strict=True):
        assert_close(each["v"], right["v"])


def test_a_fork_of_a_value_that_keeps_its_shape(device):
    session, x = anygpu.Session(CELL, device, fallback=False), random(2, 4)
    feed, state = {"x": x, "i": [0]}, anygpu.State({"h2": "h"}).fork()
    session.run(feed | {"h": x}, state)
    fork = state.fork()
    for _ in range(3):  # its two tensors take turns
        session.run(feed, state)
    assert_close(fork["h"], np.tanh(2 * x))
    assert_close(session.run(feed, fork)["y"], np.tanh(x + np.tanh(2 * x))[:1])
