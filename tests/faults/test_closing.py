"""Sessions share scratch, and give their memory back."""

import gc
import threading

import numpy as np
import pytest

import anygpu
from tests.checking import assert_close, random
from tests.faults.models import SUM, Layers, parse
from tests.images.models import PHOTO, UPSCALER
from tests.ort import sessions

MB = 1 << 20
LOOP = parse(
    """g (float[n] x) => (float[n] y, int64[1, m] found) {
        y = Loop(turns, "", x) <body = b (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
            on = Identity(go) b = Add(a, x)
        }>
        found = NonZero(y)
    }""",
    turns=np.int64(3),
)
USES = {
    "plain": (Layers().model, Layers().case()[0], {}),
    "stages": (LOOP, {"x": random(500)}, {}),
    "pictures": (UPSCALER, {"image": PHOTO.resize((24, 16))}, {}),
}


@pytest.fixture
def no_collector(open_device):
    """Memory must not have to wait for one."""
    gc.disable()
    yield
    gc.enable()


def held(device):
    """Unlike `memory_used`, this frees nothing."""
    return device._queue.backend._allocator._held()


@pytest.mark.filterwarnings("ignore::anygpu.AssumptionWarning")
@pytest.mark.parametrize("api", ["vulkan", "slangpy-vulkan"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("closes", [True, False])
def test_closing_or_dropping_returns_all(open_device, no_collector, api, use, closes):
    device, (model, inputs, options) = open_device(api), USES[use]
    session = anygpu.Session(model, device, **options)
    inputs = dict(zip((x.name for x in session.inputs), inputs.values(), strict=True))
    session.run(inputs)
    session.run_async(inputs).result() if closes else session.run(inputs)
    assert held(device)
    if closes:
        session.close()
    else:
        del session
    assert held(device) == 0


def test_onnx_runtimes_session_returns_all(own, monkeypatch):
    monkeypatch.setenv("ANYGPU_MEMORY_LIMIT", "99G")
    session = sessions.session(Layers().model.SerializeToString())
    for _ in range(3):
        session.run(None, Layers().case()[0])
    assert held(own)
    del session
    assert held(own) == 0


def test_three_sessions_share_one_scratch_which_shrinks_when_they_close(own):
    models = [Layers(16, 4096, seed) for seed in (0, 2, 4)]
    small = anygpu.Session(Layers().model, own)
    small.run(Layers().case()[0])
    before, opened, used = own.memory_used, [], []
    for each in models:
        inputs, right = each.case(2048)  # 32 MB lie between the products
        opened.append(anygpu.Session(each.model, own))
        assert_close(opened[-1].run(inputs)["y"], right)
        used.append(own.memory_used - before)
    assert used[0] >= 32 * MB and used[-1] <= used[0] + 4 * MB
    for session in opened:
        session.close()
    inputs, right = Layers().case()
    assert_close(small.run(inputs)["y"], right)
    assert own.memory_used <= before


def test_a_closed_session_says_so_and_still_describes_itself(own):
    inputs, _ = Layers().case()
    with anygpu.Session(Layers().model, own) as session:
        binding = session.bind(inputs)
        binding.run()
    session.close()
    for use in (
        binding.run,
        session.prepare,
        lambda: session.run(inputs),
        lambda: session.run_async(inputs).result(),
        lambda: session.profile(inputs),
    ):
        with pytest.raises(anygpu.InputError, match="the session has been closed"):
            use()
    assert session.device is own and session.report().dispatches and session.inputs


def test_tensors_and_states_keep_their_values_but_not_the_weights(own, no_collector):
    x, table = random(500), random(500, 4096)
    model = parse(
        "g (float[500] x, float[500] before) => (float[4096] y, float[500] after) "
        "{ after = Add(x, before) y = MatMul(after, table) }",
        table=table,
    )
    state = anygpu.State({"after": "before"})
    with anygpu.Session(model, own) as session:
        y = session.run({"x": x, "before": x}, state, outputs={"y": "tensor"})["y"]
        session.run({"x": x}, state)
        assert state._held.bound
    assert own.memory_used < table.nbytes
    assert_close(y.numpy(), 2 * x @ table)
    assert_close(anygpu.Session(SUM, own).run({"x": x}, state)["y"], 8 * x)


def test_runs_under_way_finish(own):
    (inputs, right), session = Layers().case(), anygpu.Session(Layers().model, own)
    futures = [session.run_async(inputs) for _ in range(8)]
    session.close()
    for future in futures:
        assert_close(future.result(0)["y"], right)

    session, results = anygpu.Session(Layers().model, own), []
    started, closed = threading.Event(), threading.Event()
    submit = own._queue.backend.submit

    def slow(recording):
        started.set()
        closed.wait()
        return submit(recording)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own._queue.backend, "submit", slow)
        thread = threading.Thread(target=lambda: results.append(session.run(inputs)))
        thread.start()
        started.wait()
        session.close()
        closed.set()
        thread.join()
    assert_close(results[0]["y"], right)
    assert held(own) == 0
