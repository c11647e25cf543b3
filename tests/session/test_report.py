"""What a session says of the nodes that the device cannot take."""

import pytest

import anygpu
from anygpu.session.report import Fallback, explain
from tests.inputs.models import parse


@pytest.mark.parametrize(("count", "last"), [(5, "Op4"), (12, "Op7, and 4 more")])
def test_every_unknown_operator_is_named_or_counted(device, count, last):
    fallbacks = [Fallback(f"n{n}", f"Op{n}", "unknown") for n in range(count)]
    assert f"Op3, {'Op4, Op5, Op6, ' * (count > 5)}{last}: unknown" in explain(fallbacks)
    body = " ".join(f"x{n + 1} = own.Op{n}(x{n})" for n in range(count))
    model = parse(f"g (float x0) => (float x{count}) {{ {body} }}")
    ending = "Op4$" if count == 5 else "Op8, and 3 more$"
    with pytest.raises(anygpu.UnsupportedError, match=f"Op0.*Op1, Op2, Op3.*{ending}"):
        anygpu.Session(model, device, fallback=False)
