"""Models whose results are exact, and easy to work out."""

from tests.images.models import parse

# x + turns
COUNTING = parse(
    "(int64 turns, float[4] x) => (float[4] y)",
    """go = Constant<value = bool {1}>()
    y = Loop(turns, go, x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {
        d = Identity(c)  one = Constant<value_float = 1.0>()  w = Add(v, one)
    }>""",
)
