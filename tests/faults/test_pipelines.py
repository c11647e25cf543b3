"""A pipeline that the driver refuses, or that spills, costs only that variant of its kernel."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends.base import Usage
from anygpu.backends.vulkan.pipelines import Pipelines
from anygpu.runtime.device import opening
from tests.checking import check, random
from tests.faults import driver
from tests.faults.models import parse

A, B = random(137, 52), random(52, 132)
ERROR_UNKNOWN = -13


def kernel(device, **options):
    (dispatch,) = check(device, ops.matmul, A, B, **options)
    return dispatch.kernel


def in_the_next_process():
    opening._opened.clear()
    return anygpu.Device("vulkan")


def test_a_refused_variant_is_replaced_and_remembered(device, first_use):
    usual, own = kernel(device), anygpu.Device("vulkan")
    with driver.failing(own, "CreateComputePipelines", ERROR_UNKNOWN, calls={0}):
        other = kernel(own)
    assert other != usual and other.startswith("scalar_product")

    own = in_the_next_process()
    with driver.counting(own, "CreateComputePipelines") as counts:
        assert kernel(own, prefer=usual) == other
    assert counts["CreateComputePipelines"] == 1


def test_an_access_violation_is_a_refusal(device, first_use, monkeypatch):
    usual, own, create = kernel(device), anygpu.Device("vulkan"), Pipelines._create

    def crashing_once(*arguments, **options):
        monkeypatch.setattr(Pipelines, "_create", create)
        raise OSError("exception: access violation reading 0x0000000000000008")

    monkeypatch.setattr(Pipelines, "_create", crashing_once)
    assert kernel(own) != usual


def test_when_all_are_refused_a_session_takes_the_cpu_and_the_driver_is_asked_once(first_use):
    own, x = anygpu.Device("vulkan"), random(5, 7)
    model = parse("g (float[5, 7] x) => (float[5, 7] y) { y = Softmax(x) }")
    with (
        driver.failing(own, "CreateComputePipelines", ERROR_UNKNOWN),
        pytest.warns(anygpu.FallbackWarning, match="driver has failed to build each kernel"),
    ):
        y = anygpu.Session(model, device=own).run({"x": x})["y"]
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)

    with (
        driver.counting(own, "CreateComputePipelines") as counts,
        pytest.raises(anygpu.UnsupportedError, match="driver has failed to build"),
    ):
        anygpu.Session(model, device=own, fallback=False).run({"x": x})
    assert not counts


@pytest.mark.parametrize("usage", [Usage(spills=40), Usage(waves=1, is_starved=True)])
def test_a_variant_that_does_not_fit_is_replaced_and_remembered(
    device, first_use, monkeypatch, usage
):
    usual, own, reports = kernel(device), anygpu.Device("vulkan"), iter([usage])
    monkeypatch.setattr(own._queue.backend, "usage", lambda _: next(reports, Usage()))
    other = kernel(own)
    assert other != usual
    own = in_the_next_process()
    assert (kernel(own), kernel(own, prefer=usual)) == (other, usual)


def test_when_all_spill_the_least_is_taken(first_use, monkeypatch):
    own, spills, chosen = anygpu.Device("vulkan"), iter([9, 8, 2, 7]), []
    backend, record = own._queue.backend, own._queue.backend.record
    seen = {}
    monkeypatch.setattr(backend, "usage", lambda x: seen.setdefault(x, Usage(next(spills, 50))))
    monkeypatch.setattr(backend, "record", lambda x: chosen.append(x[0].pipeline) or record(x))
    kernel(own)
    assert [seen[pipeline].spills for pipeline in chosen] == [2]
