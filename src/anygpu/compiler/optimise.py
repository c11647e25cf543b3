"""Runs the passes. Sizes stay symbolic, so this happens once for a graph."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from anygpu.backends.base import Capabilities
from anygpu.compiler.options import Options
from anygpu.compiler.passes.alias import Placement, place
from anygpu.compiler.passes.concatenate import parts_to_store, prepare_concatenations
from anygpu.compiler.passes.decompose import decompose
from anygpu.compiler.passes.delicate import delicate
from anygpu.compiler.passes.fold import fold
from anygpu.compiler.passes.fold_affine import fold_affine
from anygpu.compiler.passes.fuse import Group, cut_chains, fuse
from anygpu.compiler.passes.integers import keep_quantised
from anygpu.compiler.passes.key_ranges import find_key_ranges
from anygpu.compiler.passes.layout import lay_out
from anygpu.compiler.passes.merge_products import merge_products
from anygpu.compiler.passes.orders import Orders, row_major
from anygpu.compiler.passes.precision import storage_types, without_overflowing_casts
from anygpu.compiler.passes.prune import prune
from anygpu.compiler.passes.recognise import recognise
from anygpu.compiler.passes.recognise_attention import recognise_attention
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Kind, Value, walk
from anygpu.ir.interpret import describe
from anygpu.kernels.matrix import fragment
from anygpu.kernels.matrix.cooperative import shapes_for
from anygpu.kernels.problem import PLAIN_VIEWS, Order, pack
from anygpu.kernels.registry import Implementation, named
from anygpu.kernels.support import obstacle
from anygpu.ops import views

_TAKE_PLAIN_WEIGHTS = ("cooperative_product", "cooperative_bfloat16_product", "scalar_product")
_DECODING = ("fragment_quantised_product", "fragment_vector_product")


def _passes(fp16: bool) -> list[Callable[[Sequence[Value]], list[Value]]]:
    return [
        keep_quantised,
        fold,
        recognise,
        recognise_attention,
        decompose,
        prune,
        functools.partial(fold_affine, fp16=fp16),
        fold,
        merge_products,
    ]


@dataclass(frozen=True)
class Optimised:
    placement: Placement
    aliases: Mapping[str, Value]  # the input that each such output overwrites
    orders: Orders
    transposed: Mapping[str, Order]  # the order in which each output has its value's axes
    storage: Mapping[Value, DType]
    groups: list[Group]  # before any has been placed in an output
    copies: Mapping[str, Value]  # that the outputs end in
    wholes: Mapping[Value, Sequence[Value]]  # concatenations whose parts are stored
    unwidenable: Collection[Value]  # the copies, and what overwrites an input
    has_float16: bool

    def widened(self, values: Iterable[Value]) -> "Optimised":
        """With these stored in float32, should they be stored at all."""
        storage = dict(self.storage)
        for value in values:
            if value.dtype == dtypes.float32:
                storage.pop(value, None)
            elif value.dtype == dtypes.float16 and value not in self.unwidenable:
                storage[value] = dtypes.float32
        if storage == self.storage:
            return self
        placement = place(self.groups, self.copies, self.aliases, self.wholes, self.orders, storage)
        return replace(self, storage=storage, placement=placement)


def optimise(
    outputs: Mapping[str, Value],
    aliases: Mapping[str, Value],
    capabilities: Capabilities,
    options: Options,
    trusts: Callable[[Implementation], bool],
) -> Optimised:
    fp16 = options.precision == "fp16"
    values = list(outputs.values())
    for run_pass in _passes(fp16):
        values = run_pass(values)
    values = find_key_ranges(values, capabilities.buffers)

    def cooperative(dtype: DType) -> bool:
        return options.metacommands and bool(shapes_for(capabilities, dtype))

    def may_take(dtype: DType, *kernels: str) -> bool:
        offered = options.metacommands and fragment.has_fragments(capabilities, dtype)
        wanted = not (options.prefer or "").startswith(_TAKE_PLAIN_WEIGHTS)
        return offered and wanted and any(map(trusts, map(named, kernels)))

    def fragments(dtype: DType) -> bool:
        return dtype in fragment.PRODUCTS and may_take(dtype, fragment.PRODUCTS[dtype].__name__)

    decodes = functools.partial(may_take, dtypes.float16, *_DECODING)
    values = prepare_concatenations(fold(values))
    values = fold(lay_out(fold(values), fp16, cooperative, fragments, decodes, options.hinted))
    values = cut_chains(without_overflowing_casts(values) if options.guards_float16 else values)

    for value in walk(values):
        if value.op.kind is not Kind.LEAF and (reason := obstacle(value, capabilities)):
            raise UnsupportedError(f"{describe(value)} cannot run on this device: {reason}")

    copies, overwriting = {}, []
    for name, value in zip(outputs, values, strict=True):
        with value.graph.origin(value.origin):
            if name in aliases:  # it may have to wait in scratch memory for the input's readers
                if not value.inputs or value.op in PLAIN_VIEWS:  # kernels look through views
                    value = pack(value, row_major(value.rank), f"{name}'")
                overwriting.append(value)
            axes = row_major(value.rank)
            if value.op is views.TRANSPOSE and name not in aliases:
                value, axes = value.inputs[0], value.attrs["order"]
            copies[name] = pack(value, axes, name)

    storage = storage_types(values, fp16)
    for value in overwriting:
        storage.pop(value, None)
    orders = Orders()
    wholes = parts_to_store(values)
    stored = [*overwriting, *(x for parts in wholes.values() for x in parts)]
    groups = fuse(list(copies.values()), stored, capabilities.buffers)
    placement = place(groups, copies, aliases, wholes, orders, storage)
    transposed = {name: copy.attrs["order"] for name, copy in copies.items()}
    unwidenable, order = {*copies.values(), *overwriting}, walk(copies.values())
    guarded = (x.dtype == dtypes.float16 and options.guards_float16 for x in order)
    has_float16 = fp16 or any(guarded)
    placing = (groups, copies, wholes)
    optimised = Optimised(
        placement, aliases, orders, transposed, storage, *placing, unwidenable, has_float16
    )
    return optimised.widened(delicate(order, {})) if has_float16 else optimised
