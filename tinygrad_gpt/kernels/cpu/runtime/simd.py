"""Vectors of float32 as a numba type, for the loops whose registers we must lay out by hand.

They are LLVM's portable vectors, so the same source becomes AVX2, AVX-512 or NEON. Nothing here checks bounds.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from tinygrad_gpt.kernels.cpu.runtime import native
from tinygrad_gpt.kernels.cpu.runtime.bfloat16 import bfloat16, narrow, widen
from tinygrad_gpt.kernels.cpu.runtime.compiler import intrinsic, literal_intrinsic

LANES = native.LANES  # floats in one register

malloc = types.ExternalFunction("malloc", types.int64(types.int64))
free = types.ExternalFunction("free", types.none(types.int64))
memset = types.ExternalFunction("memset", types.int64(types.int64, types.int32, types.int64))

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.count))


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda left, right: left if isinstance(left, Lanes) and left == right else None)
    lower_builtin(function, Lanes, Lanes)(
        lambda _, builder, __, values: getattr(builder, instruction)(*values, flags=("contract",))
    )


for _pair in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"), (operator.truediv, "fdiv")):
    _define_operator(*_pair)


def _address(context: Any, builder: Any, kind: Any, array: Any, indices: Any) -> Any:
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), indices)


def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The address of `array[row, column]`, which are an intrinsic's first three arguments."""
    return _address(context, builder, signature.args[0], values[0], values[1:3])


def _as_vector(builder: Any, address: Any, element: Any, count: int) -> Any:
    return builder.bitcast(address, ir.VectorType(element, count).as_pointer())


def _shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(picks)), picks))


def _repeat(builder: Any, scalar: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, single, single, [0] * count)


def _call(builder: Any, name: str, result: Any, arguments: list[Any], **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **flags)


@literal_intrinsic
def repeat(_: Any, value: Any, count: Any) -> Any:
    """`count` copies of a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _repeat(builder, values[0], count.literal_value)

    return Lanes(count.literal_value)(types.float32, count), emit


@literal_intrinsic
def load(_: Any, array: Any, row: Any, column: Any, count: Any) -> Any:
    """`array[row, column : column + count]`, which must be adjacent in memory. Other dtypes become float32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _element(context, builder, signature, values)
        vector = builder.load(
            _as_vector(builder, address, context.get_data_type(array.dtype), count.literal_value), align=1
        )
        if array.dtype == types.int8:
            return builder.sitofp(vector, ir.VectorType(_FLOAT, count.literal_value))
        return widen(builder, vector) if array.dtype == bfloat16 else vector

    return Lanes(count.literal_value)(array, types.intp, types.intp, count), emit


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, ir.IntType(64))

    return types.int64(array), emit


@intrinsic
def elements_of(_: Any, array_id: Any, like: Any, span: Any) -> Any:
    """Those from `span[0]` up to `span[1]`, of the array that has this `id` and the dtype of `like`."""
    kind = types.Array(like.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, (start, stop) = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, values[2])
        field = builder.add(values[0], values[0].type(object.__basicsize__))  # their address is the object's first
        first = builder.gep(builder.load(builder.inttoptr(field, array.data.type.as_pointer())), [start])
        size = start.type(like.dtype.bitwidth // 8)
        context.populate_array(
            array, data=first, shape=[builder.sub(stop, start)], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(types.int64, like, span), emit


@intrinsic
def rounded(_: Any, value: Any) -> Any:
    """To bfloat16's precision."""
    return types.float32(types.float32), lambda _, builder, __, values: widen(builder, narrow(builder, values[0]))


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _element(context, builder, signature, values)
        stored = narrow(builder, values[3]) if array.dtype == bfloat16 else values[3]
        builder.store(stored, _as_vector(builder, address, stored.type.element, vector.count), align=1)

    return types.none(array, types.intp, types.intp, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Start fetching the cache line of `array[row, column]`. An address out of bounds is harmless."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_element(context, builder, signature, values), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT(0), _INT(3), _INT(1)])  # read, keep, data

    return types.none(array, types.intp, types.intp), emit


@intrinsic
def itemsize(_: Any, array: Any) -> Any:
    """A constant, where anything made from `array.itemsize` is worked out each time."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, array.dtype.bitwidth // 8)


@intrinsic
def poke(_: Any, address: Any, value: Any) -> Any:
    """Write a float32 there."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.inttoptr(values[0], _FLOAT.as_pointer()))

    return types.none(types.int64, types.float32), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.count}f32"
        return _call(builder, name, _FLOAT, [_FLOAT(-0.0), values[0]], fastmath=("reassoc",))

    return types.float32(vector), emit


@intrinsic
def joined(_: Any, left: Any, right: Any) -> Any:
    """One vector after the other. It costs nothing, as a vector that is longer than a register lies in several."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _shuffle(builder, values[0], values[1], list(range(2 * left.count)))

    return Lanes(2 * left.count)(left, left), emit


@intrinsic
def totals(_: Any, vector: Any) -> Any:
    """A tuple with the sum of each register. They are halved together, and each in an order that never changes."""
    count = vector.count // LANES

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums, half = values[0], LANES // 2
        while half:
            low = [2 * half * row + lane for row in range(count) for lane in range(half)]
            sums = builder.fadd(*(_shuffle(builder, sums, sums, [at + by for at in low]) for by in (0, half)))
            half //= 2
        return cgutils.pack_array(builder, [builder.extract_element(sums, _INT(row)) for row in range(count)])

    return types.UniTuple(types.float32, count)(vector), emit


@intrinsic
def if_above(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then if left > right else otherwise`, in each lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])

    return left(left, left, left, left), emit


@intrinsic
def add_product(_: Any, vector: Any, left: Any, right: Any) -> Any:
    """`vector + left * right`, as one fused instruction where there is one. `right` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        factor = values[2] if right == vector else _repeat(builder, values[2], vector.count)
        return _call(builder, f"llvm.fmuladd.v{vector.count}f32", factor.type, [values[1], factor, values[0]])

    return vector(vector, vector, vector if right == vector else types.float32), emit
