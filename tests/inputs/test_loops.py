"""Loops that would never end, and those that only look so."""

import numpy as np
import pytest

import anygpu
from anygpu import limits
from anygpu.onnx import assertions
from anygpu.session import loops
from tests.inputs.models import parse

FOREVER = np.iinfo(np.int64).max
HEAD = "g (int64 n, bool go, float x, float end) => (float y) <float one = {1}>"
COUNTED, UNTIL = "on = Identity(going)", "on = Less(next, end)"


def loop(condition, arguments="n, go"):
    return parse(
        f"""{HEAD} {{ [turns] y = Loop({arguments}, x) <
        body = b (int64 i, bool going, float sum) => (bool on, float next)
        {{ next = Add(sum, one) {condition} }}> }}"""
    )


def nest(depth, condition=COUNTED):
    """The outermost loop runs `n` times under `condition`, and the others 1,000 times."""
    text = f"s{depth}_ = Add(s{depth}, one)"
    for k in range(depth, 0, -1):
        on = (condition if k == 1 else COUNTED).replace("on =", f"on{k} =")
        text = f"""s{k - 1}_ = Loop({"n" if k == 1 else "many"}, go, s{k - 1}) <
            body = b (int64 i{k}, bool going{k}, float s{k}) => (bool on{k}, float s{k}_)
            {{ {text} {on.replace("going", f"going{k}")} }}>"""
    start = "many = Constant <value_int = 1000> () s0 = Identity(x)"
    return parse(f"{HEAD} {{ {start} {text} y = Identity(s0_) }}")


def run(session, n, end=5.0, go=True):
    return session.run({"n": n, "go": go, "x": 0.0, "end": end})["y"]


@pytest.mark.parametrize(
    "model",
    [
        loop(COUNTED),
        loop(COUNTED, 'n, ""'),
        loop("on = Constant <value = bool {1}> ()"),
        loop("on = Less(x, end)"),
    ],
)
def test_a_huge_trip_count_is_refused_at_once(where, model):
    session = anygpu.Session(model, where)
    for n in (FOREVER, 10_000_001):
        with pytest.raises(anygpu.InputError, match=r"'turns' \(Loop\) would not end.*10,000,000"):
            run(session, n)
    assert [run(session, n) for n in (3, 0, -1)] == [3, 0, 0]


def test_a_loop_with_no_end_at_all(where):
    session = anygpu.Session(loop(COUNTED, '"", go'), where)
    with pytest.raises(anygpu.InputError, match=r"'turns' \(Loop\) would not end"):
        run(session, 0)
    assert run(session, 0, go=False) == 0


def test_a_while_loop_may_have_any_trip_count_but_must_end(where, monkeypatch):
    for module in (loops, limits, assertions):
        monkeypatch.setattr(module, "MOST_OPEN_ITERATIONS", 50)
    session = anygpu.Session(loop(UNTIL), where)
    with pytest.raises(anygpu.InputError, match=r"'turns' \(Loop\) has not ended after 50 "):
        run(session, FOREVER, end=51.0)
    assert run(session, FOREVER, end=50.0) == 50


def test_nested_trip_counts_multiply(where):
    with pytest.raises(anygpu.InputError, match="those of the loops around it"):
        run(anygpu.Session(nest(8), where), 1000)
    once = nest(2, "on = Constant <value = bool {0}> ()")
    assert run(anygpu.Session(once, where), FOREVER) == 1000


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (loop(COUNTED, "x, go"), "its trip count must be one integer"),
        (loop("on = Neg(x)"), "its condition must be one bool"),
    ],
)
def test_a_count_or_a_condition_of_the_wrong_kind(device, model, fault):
    with pytest.raises(anygpu.InputError, match=f"'turns'.*{fault}"):
        run(anygpu.Session(model, device), 2)
