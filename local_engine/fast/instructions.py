"""Lets a function that writes LLVM instructions be called from a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 16

IrValue = Any
"""An LLVM value."""
Builder = Any
Instruction = Callable[..., Any]

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


class TileType(types.Type):  # type: ignore[misc]
    """A few rows of 16 numbers, which live in vector registers."""

    def __init__(self, height: int, exact: bool = False) -> None:
        self.height, self.exact = height, exact
        super().__init__(f"Tile({height}, {'int32' if exact else 'float32'})")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: TileType) -> None:
        row = vector(I32 if tile.exact else F32)
        super().__init__(manager, tile, ir.ArrayType(row, tile.height))


class FlatArray(NamedTuple):
    """A contiguous array, whatever its shape, indexed from its first element."""

    builder: Builder
    start: IrValue

    def pointer(self, at: IrValue, kind: Any) -> IrValue:
        return self.builder.bitcast(self.builder.gep(self.start, [at]), kind.as_pointer())

    def read(self, at: IrValue, kind: Any) -> IrValue:
        return self.builder.load(self.pointer(at, kind), align=1)

    def write(self, at: IrValue, value: IrValue) -> None:
        self.builder.store(value, self.pointer(at, value.type), align=1)


def instruction(returns: Any) -> Callable[[Callable[..., Any]], Instruction]:
    """Defines an intrinsic. `returns` is its type, or a function of the arguments' types.

    The decorated function gets a builder, and then each argument: a tile as a list of rows, an
    array as a FlatArray, an integer as 64 bits, and a float as 32.
    """

    def define(emit: Callable[..., Any]) -> Instruction:
        def generate(context: Any, builder: Builder, signature: Any, packed: Any) -> IrValue:
            given = zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
            result = emit(builder, *(_unwrapped(context, builder, *each) for each in given))
            if isinstance(result, list):
                return cgutils.pack_array(builder, result)
            return context.get_dummy_value() if result is None else result

        def typed(_: Any, *kinds: Any) -> Any:
            result = returns if isinstance(returns, types.Type) else returns(*kinds)
            return result(types.StarArgTuple.from_types(kinds)), generate

        typed.__name__ = emit.__name__
        defined: Instruction = intrinsic(typed)
        return defined

    return define


def _unwrapped(context: Any, builder: Builder, kind: Any, value: IrValue) -> Any:
    if isinstance(kind, TileType):
        return cgutils.unpack_tuple(builder, value, kind.height)
    if isinstance(kind, types.Array):
        assert kind.is_c_contig
        return FlatArray(builder, context.make_array(kind)(context, builder, value).data)
    wanted = types.float32 if isinstance(kind, types.Float) else types.int64
    return context.cast(builder, value, kind, wanted)


def vector(element: Any, length: int = LANES) -> Any:
    return ir.VectorType(element, length)


def constant(element: Any, number: float) -> IrValue:
    return vector(element)([element(number)] * LANES)


def shuffle(builder: Builder, lanes: Any, first: IrValue, second: IrValue | None = None) -> IrValue:
    chosen = [I32(lane) for lane in lanes]
    return builder.shuffle_vector(first, second or first, vector(I32, len(chosen))(chosen))


def splat(builder: Builder, scalar: IrValue) -> IrValue:
    first = builder.insert_element(vector(scalar.type)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, [0] * LANES, first)


def call(builder: Builder, name: str, result: Any, *arguments: IrValue) -> IrValue:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
