"""The small steps that graphs are made of. Each adds lines to a draft, and returns its result."""

from tests.differential.draft import ALL, FLOATS, INTEGERS, NUMBERS, Unfit

STEPS = {}
AT_LEAST_ONE = range(1, 8)


def step(weight):
    def register(function):
        STEPS[function] = weight
        return function

    return register


@step(10)
def arithmetic(d):
    x = d.operand(NUMBERS)
    y = d.partner(x)
    a, b = d.pick((x, y), (y, x))
    forms = ["{} + {}", "{} * {}", "{} - {}", "{} / {}", "ops.maximum({}, {})"] * 2
    forms += ["ops.minimum({}, {})", "ops.fmod({}, {})", "ops.mod({}, {})"]
    forms += ["ops.floor_divide({}, {})", "ops.power({}, {})", "ops.squared_difference({}, {})"]
    forms += ["ops.atan2({}, {})"] * (x.dtype in FLOATS)
    return d.let(d.pick(*forms).format(a, b))


@step(7)
def function(d):
    x = d.operand(NUMBERS)
    names = ["relu", "negative", "absolute", "sign"]
    if x.dtype in FLOATS:
        names += ["tanh", "sigmoid", "gelu", "silu", "erf", "sin", "cos", "floor", "ceil", "rint"]
        names += ["leaky_relu", "elu", "softplus", "hard_swish", "softsign", "trunc", "is_nan"]
        names += ["exp", "expm1", "sqrt", "log", "log1p", "round_half_away", "is_inf"]
    name = d.pick(*names)
    if name in ("sqrt", "log", "log1p") and not d.chance(0.2):
        x = f"ops.absolute({x})"
    return d.let(f"ops.{name}({x})")


@step(2)
def bits(d):
    x = d.operand((*INTEGERS, "bool"))
    forms = ["{} & {}", "{} | {}", "{} ^ {}", "ops.maximum({}, {})", "ops.minimum({}, {})", "~{}"]
    forms += ["ops.shift_left({}, {})", "ops.shift_right({}, {})"] * (x.dtype != "bool")
    form = d.pick(*forms)
    return d.let(form.format(x, None if form == "~{}" else d.partner(x)))


@step(4)
def convert(d):
    x = d.operand()
    if x.dtype != "bool" and d.chance(0.15):
        width = 8 * x.value.dtype.itemsize
        return d.let(f"ops.bitcast({x}, '{d.pick('int', 'uint')}{width}')")
    y = d.cast(x, d.dtype([dtype for dtype in ALL if dtype != x.dtype]))
    return d.cast(y, x.dtype) if d.chance(0.3) else y


@step(4)
def compare(d):
    x = d.operand(NUMBERS)
    form = d.pick("{} < {}", "{} >= {}", "ops.equal({}, {})", "{} > {}", "ops.not_equal({}, {})")
    if d.chance(0.25):
        condition = d.partner(x, "bool", numbers=False)
    else:
        condition = d.let(form.format(x, d.partner(x)))
    if d.chance(0.2):
        return condition
    a, b = d.pick((x, y := d.partner(x)), (y, x))
    return d.let(f"ops.where({condition}, {a}, {b})")


@step(2)
def positions(d):
    """Values that come from the sizes alone."""
    x = d.operand(NUMBERS, AT_LEAST_ONE)
    axis = d.axis(x)
    way = d.pick("iota", "size", "full", "tail")
    if way == "size":
        return d.let(f"{x} {d.pick('+', '*', '/')} ({x.length(axis)} {d.pick('+ 1', '// 2 + 1')})")
    if way == "full":
        return d.let(f"{x} + ops.full(g.graph, {x}.shape, {d.number(x.dtype)}, {x.dtype!r})")
    at = d.let(f"ops.iota(g.graph, {x.length(axis)})[:{', None' * (x.rank - 1 - axis)}]")
    if way == "tail":
        return d.let(f"ops.where({at} < {x.length(axis)} // 2, {x}, {d.number(x.dtype)})")
    return d.let(f"{x} {d.pick('+', '*')} {d.cast(at, x.dtype)}")


@step(4)
def reshape(d):
    x = d.operand()
    lengths = [x.length(axis) for axis in range(x.rank)]
    for _ in range(d.pick(1, 1, 2)):
        way, at = d.pick("merge", "split", "split", "insert", "swap"), d.below(len(lengths) or 1)
        factor = d.pick(2, 4, 3, 8)
        if way == "merge" and len(lengths) > at + 1:
            lengths[at : at + 2] = [f"{lengths[at]} * {lengths[at + 1]}"]
        elif way == "swap" and len(lengths) > at + 1:
            lengths[at : at + 2] = lengths[at + 1], lengths[at]
        elif (
            way == "split" and lengths and lengths[at].isdigit() and int(lengths[at]) % factor == 0
        ):
            parts = [str(int(lengths[at]) // factor), str(factor)]
            lengths[at : at + 1] = parts[:: d.pick(1, -1)]
        else:
            lengths.insert(at, "1")
    if lengths and d.chance(0.2):
        lengths[d.below(len(lengths))] = "-1"
    return d.let(f"ops.reshape({x}, [{', '.join(lengths)}])")


@step(4)
def transpose(d):
    x = d.operand(ranks=range(2, 8))
    left = list(range(x.rank))
    return d.let(f"ops.transpose({x}, {[left.pop(-1 - d.below(len(left))) for _ in x.shape]})")


@step(1)
def shuffle(d):
    """Views that mix all axes, on enough elements for a product of indices to overflow."""
    long = d.fixed(30000, 41001, 50003)
    x = d.operand(ranks=range(2, 8)) if d.chance(0.5) else d.fresh((d.size(3), long), d.dtype())
    for _ in range(d.pick(2, 3, 4)):
        x = d.let(f"ops.reshape(ops.transpose({x}), {x}.shape{d.pick('', '', '[::-1]')})")
        x = d.let(f"{x}[::-1]") if d.chance(0.2) else x
    return x


@step(5)
def cut(d):
    x = d.operand(ranks=AT_LEAST_ONE)
    items = [":"] * x.rank
    for _ in range(d.pick(1, 1, 2)):
        axis = d.axis(x)
        half = f"{x.length(axis)} // 2"
        items[axis] = d.pick(
            *("1:", ":-1", "::2", "::-1", "0", "-1", ":1", "-1:", f":{half}", f"{half}:", "1::3"),
            *("-2::-2", "1:4", "4:", ":8", "-3:", "3:1:-1"),
        )
    return d.let(f"{x}[{', '.join(items)}]")


@step(3)
def pad(d):
    x = d.operand(ranks=AT_LEAST_ONE)
    inside = d.chance(0.25)
    amounts = (1, 0, 2, 4, 0, 3, 8) + (-1, -2) * (not inside)
    widths = [(d.pick(*amounts), d.pick(*amounts)) for _ in range(1 + d.below(min(x.rank, 3)))]
    if inside:
        mode = d.pick("edge", "reflect", "wrap", "symmetric")
        return d.let(f"ops.pad({x}, {widths}, mode={mode!r})")
    return d.let(f"ops.pad({x}, {widths}, {d.pick(0, 0, 1)})")


@step(4)
def join(d):
    x = d.operand(ranks=AT_LEAST_ONE)
    axis, parts = d.axis(x), [x]

    def fits(y):
        others = (a for a in range(x.rank) if a != axis)
        same = (y.dtype, y.rank) == (x.dtype, x.rank)
        return same and all(x.shape[a] == y.shape[a] for a in others)

    for _ in range(d.pick(1, 1, 2, 1, 5, 9)):
        if d.chance(0.5):
            shape = [d.size(17) if a == axis else size for a, size in enumerate(x.shape)]
            parts.append(d.fresh(shape, x.dtype, constant=d.chance(0.3)))
        else:
            parts.append(d.pick(*filter(fits, d.terms)))
    return d.let(f"ops.concat({parts[:: d.pick(1, -1)]}, {axis})")


@step(2)
def expand(d):
    x = d.operand(ranks=AT_LEAST_ONE)
    axis, count = d.axis(x), d.pick(2, 3, 4)
    way = d.pick("broadcast", "repeat", "tile", "windows", "windows")
    if way == "broadcast":
        return d.let(f"ops.broadcast_to({x}, ({count}, *{x}.shape))")
    if way == "repeat":
        return d.let(f"ops.repeat({x}, {count}, {axis})")
    if way == "tile":
        return d.let(f"ops.tile({x}, {[count if a == axis else 1 for a in range(x.rank)]})")
    n = 1 + d.below(min(x.rank, 2))
    kernel, stride, gap = ([d.pick(*x) for _ in range(n)] for x in ((2, 3, 1), (1, 2), (1, 1, 2)))
    return d.let(f"ops.views.windows({x}, {kernel}, {stride}, {gap})")


@step(2)
def update(d):
    x = d.operand(ranks=AT_LEAST_ONE)
    axis, start = d.axis(x), d.pick(0, 1, 2, 4)
    shape = [d.pick(1, 2, 4) if a == axis else size for a, size in enumerate(x.shape)]
    own = d.chance(0.4)  # which is a hazard where the tensor is updated in place
    part = d.let(f"{x}[{':, ' * axis}:{shape[axis]}]") if own else d.fresh(shape, x.dtype)
    return d.let(f"ops.update_slice({x}, {part}, {[start * (a == axis) for a in range(x.rank)]})")


@step(6)
def reduce(d):
    x = d.operand(ranks=AT_LEAST_ONE)
    hows = ["max", "min"]
    if x.dtype != "bool":
        hows += ["sum", "mean", "sum", "prod", "sum_square", "l1"]
    hows += ["l2", "log_sum_exp"] * (x.dtype in FLOATS)
    y = d.let(f"ops.reduce_{d.pick(*hows)}({x}, {d.axes(x)}, keepdims={d.chance(0.6)})")
    if y.rank == x.rank and x.dtype != "bool" and d.chance(0.3):
        return d.let(f"{x} - {y}")
    return y


@step(2)
def arg_reduce(d):
    x = d.operand(NUMBERS, AT_LEAST_ONE)
    options = f"keepdims={d.chance(0.5)}, last={d.chance(0.3)}"
    return d.let(f"ops.{d.pick('argmax', 'argmin')}({x}, {d.axes(x)}, {options})")


@step(2)
def scan(d):
    x = d.operand(NUMBERS, AT_LEAST_ONE)
    options = f"exclusive={d.chance(0.3)}, reverse={d.chance(0.3)}"
    return d.let(
        f"ops.cumulative_{d.pick('sum', 'max', 'sum', 'prod')}({x}, {d.axis(x)}, {options})"
    )


@step(2)
def sort(d):
    x = d.operand(NUMBERS, AT_LEAST_ONE)
    if d.chance(0.4):
        return d.let(f"ops.argsort({x}, {d.axis(x)}, descending={d.chance(0.5)})")
    call = f"ops.top_k({x}, {d.pick(2, 1, 3, 5)}, {d.axis(x)}, largest={not d.chance(0.3)})"
    return d.let(f"{call}[{d.below(2)}]")


def _element_indices(d, x, axis):
    shape = [d.size(17) if a == axis else size for a, size in enumerate(x.shape)]
    return d.indices(shape, x, axis)


def _indexable(d):
    x = d.operand(ranks=AT_LEAST_ONE)
    if 0 in x.shape:
        raise Unfit
    return x, d.axis(x)


@step(3)
def gather(d):
    x, axis = _indexable(d)
    way = d.pick("axis", "elements", "axis", "computed", "nd")
    if way == "elements":
        return d.let(f"ops.gather_elements({x}, {_element_indices(d, x, axis)}, {axis})")
    if way == "nd":
        return d.let(f"ops.gather_nd({x}, {d.indices([d.size(17), 1], x, 0)})")
    if way == "computed":
        codes = d.cast(d.operand(NUMBERS, range(3)), "int32")
        return d.let(f"ops.gather({x}, {codes} % {x.length(axis)}, {axis})")
    shape = [d.size(17) for _ in range(d.pick(1, 0, 2, 1))]
    return d.let(f"ops.gather({x}, {d.indices(shape, x, axis)}, {axis})")


@step(2)
def scatter(d):
    x, axis = _indexable(d)
    how = d.pick("add", "replace", "max", "min", "mul", "replace")
    how = "replace" if x.dtype == "bool" else how
    if d.chance(0.3):
        at = d.indices([d.size(8), 1], x, 0)
        updates = d.fresh(d.broadcastable((at.shape[0], *x.shape[1:])), x.dtype)
        return d.let(f"ops.scatter_nd({x}, {at}, {updates}, reduction={how!r})")
    at = _element_indices(d, x, axis)
    updates = d.fresh(d.broadcastable(at.shape), x.dtype)
    return d.let(f"ops.scatter_elements({x}, {at}, {updates}, {axis}, reduction={how!r})")
