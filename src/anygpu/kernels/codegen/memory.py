"""Generated loads and stores. Neighbouring lanes move together, up to 16 bytes at a time."""

from anygpu.backends.base import stores_singly
from anygpu.ir import sizes
from anygpu.ir.sizes import Size
from anygpu.kernels.codegen import scalars
from anygpu.kernels.codegen.builder import UNITS
from anygpu.kernels.codegen.function import Function, Mask, Raw, Term, all_of
from anygpu.kernels.problem import STATUS, Assertion, Stored

_WORD = 4
_WIDEST_UNIT = 16


def _word(array: str, unit: int, number: str) -> str:
    """Word `number` of an array of units."""
    count = unit // _WORD
    if number.isdigit():
        return f"{array}[{int(number) // count}]" + f"[{int(number) % count}]" * (count > 1)
    if count == 1:
        return f"{array}[{number}]"
    return f"{array}[({number}) / {count}][({number}) % {count}]"


def _run_unit(function: Function, tensor: Stored, position: Size) -> tuple[int, Size] | None:
    """The unit in which the lanes can move together, and the number of the first one."""
    itemsize = tensor.dtype.itemsize
    whole = function.width * itemsize
    unit = function.builder.unit_bytes(tensor, min(whole, _WIDEST_UNIT))
    if not max(_WORD, itemsize) <= unit <= whole:
        return None
    start = function.run_start(position, unit // itemsize)
    return None if start is None else (unit, start // (unit // itemsize))


def is_run(function: Function, tensor: Stored, position: Size, mask: Mask) -> bool:
    varying = any(term.varying for term in mask)
    return not varying and _run_unit(function, tensor, position) is not None


def _masked(mask: Mask, code: str, zero: str = "0") -> str:
    return f"select({all_of(mask)}, {code}, {zero})" if mask else code


def load(function: Function, tensor: Stored, position: Size, mask: Mask) -> Term:
    """The element at `position`, or zero where `mask` fails.

    A masked load reads the slot's first bytes, which always exist, and does not branch: behind a
    branch, it would keep later loads from starting until it has arrived.
    """
    run = _run_unit(function, tensor, position)
    if run is None or any(term.varying for term in mask):
        return _load_one(function, tensor, position, mask)

    dtype, (unit, first) = tensor.dtype, run
    count = function.width * dtype.itemsize // unit
    slot, name = function.builder.slot(tensor, unit), function.name()
    start = _masked(mask, function.integer(first).code)
    loads = ", ".join(f"LOAD({slot}, {start} + {i})" for i in range(count))
    function.before.append(f"{UNITS[unit]} {name}[{count}] = {{ {loads} }};")

    parts = max(_WORD // dtype.itemsize, 1)
    numbers = ["2 * lane", "2 * lane + 1"] if dtype.itemsize == 8 else [f"lane / {parts}"]
    own = [_masked(mask, _word(name, unit, number), "0u") for number in numbers]
    function.builder.type(dtype)
    words = tuple(_word(name, unit, str(i)) for i in range(count * unit // _WORD))
    code = scalars.from_words(dtype, own, f"lane % {parts}")
    return Term(code, True, Raw(dtype, words, all_of(mask)))


def _load_one(function: Function, tensor: Stored, position: Size, mask: Mask) -> Term:
    dtype, builder = tensor.dtype, function.builder
    unit = builder.unit_bytes(tensor, max(_WORD, dtype.itemsize))
    per_unit, parts = unit // dtype.itemsize, max(_WORD // dtype.itemsize, 1)
    at = function.integer(position)
    # Mesa's software driver runs a loop's loads once more after its end. If they go backwards, a
    # position just below 0 would be gigabytes away as an unsigned number.
    may_descend = per_unit > 1 and not sizes.is_nonnegative(position)
    shifted = f"({at.code} >> {per_unit.bit_length() - 1})"
    unit_number = _masked(mask, shifted if may_descend else f"int(uint({at.code}) / {per_unit})")
    bits = function.let(
        UNITS[unit], f"LOAD({builder.slot(tensor, unit)}, {unit_number})", at, *mask
    )

    within = f"int(uint({at.code}) % {per_unit})"
    wide = dtype.itemsize == 8
    numbers = [f"2 * {within}", f"2 * {within} + 1"] if wide else [f"{within} / {parts}"]
    words = [bits.code] if unit == _WORD else [f"{bits.code}[{number}]" for number in numbers]
    code = scalars.from_words(dtype, [_masked(mask, w, "0u") for w in words], f"{within} % {parts}")
    return function.let(builder.type(dtype), code, bits)


def store(function: Function, tensor: Stored, position: Size, term: Term) -> None:
    dtype, builder = tensor.dtype, function.builder
    run = _run_unit(function, tensor, position)
    if run is None:
        _store_one(function, tensor, position, term)
        return

    unit, first = run
    slot = builder.slot(tensor, unit, written=True)
    start, name = function.integer(first), function.name()
    if term.raw and term.raw.dtype == dtype:
        words = [f"select({term.raw.valid}, {word}, 0u)" for word in term.raw.words]
    else:
        function.before.append(f"{builder.type(dtype)} {name}[{function.width}];")
        function.loop.append(f"{name}[lane] = {term.code};")
        words = scalars.to_words(dtype, [f"{name}[{lane}]" for lane in range(function.width)])
    count = unit // _WORD
    for i in range(len(words) // count):
        bits = f"{UNITS[unit]}({', '.join(words[i * count : (i + 1) * count])})"
        function.after.append(f"STORE({slot}, {start.code} + {i}, {bits});")


def _store_one(function: Function, tensor: Stored, position: Size, term: Term) -> None:
    builder, size = function.builder, tensor.dtype.itemsize
    at, words = function.integer(position), scalars.to_words(tensor.dtype, [term.code])
    if stores_singly(builder.problem.capabilities, size):
        bits = f"{UNITS[size]}({', '.join(words)})"
        statement = f"STORE({builder.slot(tensor, size, written=True)}, {at.code}, {bits});"
    else:
        slot = builder.slot(tensor, _WORD, written=True).split()[-1]
        statement = f"STORE_PART({slot}, {at.code}, {8 * size}, {words[0]})"
    function.emit(statement, function.width > 1)


def report(function: Function, check: Assertion) -> str:
    """A statement that fails the run with the message of `check`."""
    builder = function.builder
    return f"STORE({builder.slot(STATUS, _WORD)}, 0, uint({builder.size(check)}));"
