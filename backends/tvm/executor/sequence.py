"""Reads a lowered Relax function as a sequence of steps over buffers.

Tuples, views, shapes and constants are resolved here, and cost a pass nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm
from tvm import relax, tirx

from qplan.backends.tvm.executor.sizes import Size, SizeWriter, is_real, unsupported, whole
from qplan.runtime.format.stage_abi import MAX_RANK

TENSOR_TO_SHAPE = "vm.builtin.tensor_to_shape"
ALL_REDUCE, COLLECT = "qplan.all_reduce", "qplan.collect"
PROVIDED = {TENSOR_TO_SHAPE, ALL_REDUCE, COLLECT}  # the functions that a stage may call beside its kernels


@dataclass(frozen=True)
class Type:
    name: str  # of its `tensor_type` in C
    dtype: str
    shape: tuple[Size, ...]

    @property
    def late(self) -> bool:
        return any(size.late for size in self.shape)

    @property
    def typical_bytes(self) -> float:
        return math.prod(size.typical for size in self.shape) * tvm.DataType(self.dtype).bits / 8


@dataclass(eq=False)
class Allocation:
    type: Type
    address: str = ""  # in C. A kernel's result has none until memory is planned


class View(NamedTuple):
    buffer: Allocation
    type: Type


@dataclass(frozen=True)
class Shape:
    sizes: tuple[Size, ...]


@dataclass(frozen=True)
class Statement:
    """A statement of C, in which `{0}` is the address of its first buffer."""

    code: str
    buffers: tuple[Allocation, ...] = ()


@dataclass
class CallSequence:
    sizes: list[str] = field(default_factory=list)  # statements that need only the inputs' shapes
    steps: list[Statement] = field(default_factory=list)
    kernels: dict[Any, str] = field(default_factory=dict)  # by global variable, a name that C can spell
    constants: dict[bytes, int] = field(default_factory=dict)
    inputs: list[Type] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    weight_bytes: int = 0

    @property
    def dtypes(self) -> dict[str, list[str]]:
        return {
            "inputs": [each.dtype for each in self.inputs],
            "outputs": [each.type.dtype for each in self.outputs],
        }


def read(module: Any) -> CallSequence:
    """Its `main` has been through `CallTIRRewrite`. Parameters past `num_input` are caches and weights."""
    return _Reader(module).read(module["main"])


class _Reader:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._program = CallSequence()
        self._sizes = SizeWriter(self._write)
        self._values: dict[Any, Any] = {}
        self._types: dict[tuple[str, tuple[Size, ...]], Type] = {}
        self._checked: set[tuple[str, str]] = set()

    def read(self, main: Any) -> CallSequence:
        count = int(main.attrs["num_input"])
        self._take_inputs(main.params[:count])
        for number, parameter in enumerate(main.params[count:]):
            slots = [dim for dim in parameter.ty.shape.values if isinstance(dim, tirx.Var)]
            self._sizes.variables |= dict.fromkeys(slots, Size("slots", 1))
            kind = self._declared(parameter.ty)
            self._values[parameter] = _whole_of(kind, f"resident[{number}]")
            self._program.weight_bytes += 0 if slots else int(kind.typical_bytes)
        for binding in (binding for block in main.body.blocks for binding in block.bindings):
            value = self._value(binding.value)
            if isinstance(binding, relax.MatchCast):
                self._match(value, binding.ty)
            self._values[binding.var] = value
            if isinstance(value, Size):
                self._sizes.variables[binding.var] = value
        self._program.outputs = list(self._value(main.body.body))
        for output in self._program.outputs:
            if not isinstance(output, View) or len(output.type.shape) > MAX_RANK:
                raise unsupported(f"a result that is no tensor of up to {MAX_RANK} axes")
        return self._program

    def _take_inputs(self, parameters: Sequence[Any]) -> None:
        pairs = []
        for number, parameter in enumerate(parameters):
            if (rank := parameter.ty.ndim) > MAX_RANK:
                raise unsupported(f"with an input of more than {MAX_RANK} axes")
            self._expect(Size(f"inputs[{number}].rank", 0), whole(rank), f"the rank of input {number}")
            for axis, dim in enumerate(parameter.ty.shape.values):
                found = self._sizes.given(f"inputs[{number}].shape[{axis}]")
                pairs.append((found, dim, f"axis {axis} of input {number}"))
        self._match_sizes(pairs)
        for number, parameter in enumerate(parameters):
            self._program.inputs.append(kind := self._declared(parameter.ty))
            name = f"input{number}"
            self._write(f"void *{name}; TRY(take_input(p, &inputs[{number}], &{kind.name}, &{name}));", True)
            self._values[parameter] = _whole_of(kind, name)

    def _value(self, expression: Any) -> Any:
        if isinstance(expression, relax.Var) and expression in self._values:
            return self._values[expression]
        if isinstance(expression, relax.Tuple):
            return [self._value(part) for part in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return self._value(expression.tuple_value)[expression.index]
        if isinstance(expression, relax.ShapeExpr):
            return Shape(tuple(map(self._sizes.of, expression.values)))
        if isinstance(expression, tvm.ir.GenericConst):
            data, constants = expression.value.numpy().tobytes(), self._program.constants
            return _whole_of(
                self._declared(expression.ty), f"constant{constants.setdefault(data, len(constants))}"
            )
        if isinstance(expression.ty, tvm.ir.PrimType):
            return self._sizes.of(expression)
        if isinstance(expression, relax.Call):
            return self._call(expression)
        raise unsupported(f"a {type(expression).__name__}")

    def _call(self, call: Any) -> Any:
        if isinstance(call.op, tvm.ir.GlobalVar):
            return self._call_kernel(call)
        name = str(call.op.global_symbol if isinstance(call.op, relax.ExternFunc) else call.op.name)
        if name == "relax.builtin.alloc_tensor":
            return _whole_of(self._type(str(call.args[1].value), self._value(call.args[0]).sizes))
        if name == "relax.reshape":
            tensor, shape = map(self._value, call.args)
            view = self._type(tensor.type.dtype, shape.sizes)
            found, wanted = (Size(f"bytes_of(p, &{t.name})", 0, t.late) for t in (view, tensor.type))
            self._expect(found, wanted, "the size in bytes of a reshaped tensor")
            return View(tensor.buffer, view)
        if name == "relax.shape_of":
            return Shape(self._value(call.args[0]).type.shape)
        if name in (TENSOR_TO_SHAPE, "relax.tensor_to_shape"):
            return self._read_shape(self._value(call.args[0]), call.ty.ndim)
        if name in (ALL_REDUCE, COLLECT):
            return self._exchange(name, *map(self._value, call.args))
        raise unsupported(f"the operator {name.removeprefix('relax.')} for these sizes")

    def _exchange(self, name: str, part: View, *others: Any) -> list[Any]:
        """The last of `others` takes the result. Any tensor before it only orders the calls."""
        code = f"all_reduce(p, &{part.type.name}, {{0}}, {{1}})"
        if name == COLLECT:
            widths = ", ".join(size.code for size in others[0].sizes)
            code = f"gather(p, &{part.type.name}, {{0}}, {{1}}, LIST(int64_t, {widths}))"
        self._program.steps.append(Statement(f"TRY({code});", (part.buffer, others[-1].buffer)))
        return []

    def _call_kernel(self, call: Any) -> list[Any]:
        kernels = self._program.kernels
        if call.op not in kernels:
            hint = "".join(c if c.isascii() and c.isalnum() else "_" for c in call.op.name_hint[:60])
            kernels[call.op] = f"k{len(kernels)}_{hint}"
        arguments: list[str] = []
        buffers: list[Allocation] = []
        values = [*map(self._value, call.args)]
        for given, value in zip(call.args, values, strict=True):
            if isinstance(value, View):
                arguments.append(f"TENSOR({{{len(buffers)}}}, {value.type.name})")
                buffers.append(value.buffer)
            elif isinstance(value, Size):
                arguments.append(f"{'REAL' if is_real(given) else 'INTEGER'}({value.code})")
            else:
                raise unsupported(f"{call.op.name_hint}, which takes a {type(given.ty).__name__}")
        self._check_arguments(kernels[call.op], self._module[call.op].params, call.args, values)
        self._program.steps.append(
            Statement(f"CALL({kernels[call.op]}, {', '.join(arguments)});", (*buffers,))
        )
        return []

    def _check_arguments(
        self, kernel: str, parameters: Sequence[Any], arguments: Sequence[Any], values: Sequence[Any]
    ) -> None:
        """Kernels check nothing. Types are compared now, and sizes once a pass if they could differ."""
        pairs = []
        for number, (parameter, given, value) in enumerate(zip(parameters, arguments, values, strict=True)):
            what = f"argument {number} of {kernel}"
            if isinstance(value, Size):
                if is_real(given) and not is_real(parameter):
                    raise unsupported(f"with a fraction as {what}")
                pairs.append((value, parameter, what))
                continue
            found, dtype, dims = value.type, str(parameter.dtype), parameter.shape
            if (found.dtype, len(found.shape)) != (dtype, len(dims)):
                raise unsupported(f"with {what} as {found.dtype} of {len(found.shape)} axes")
            pairs += [(found.shape[axis], dim, f"axis {axis} of {what}") for axis, dim in enumerate(dims)]
        outer, self._sizes.variables = self._sizes.variables, {}  # a kernel's sizes are its own
        self._match_sizes(pairs)
        self._sizes.variables = outer

    def _read_shape(self, tensor: View, rank: int) -> Shape:
        """The one way in which a size depends on data."""
        if rank < 0 or len(tensor.type.shape) != 1 or tensor.type.dtype not in ("int32", "int64"):
            raise unsupported("a shape whose rank depends on the data")
        self._expect(tensor.type.shape[0], whole(rank), "the length of a shape")
        name, element = f"shape{len(self._program.steps)}", f"const {tensor.type.dtype}_t *"
        self._program.steps.append(Statement(f"{element}{name} = ({element}){{0}};", (tensor.buffer,)))
        sizes = tuple(self._sizes.given(f"{name}[{axis}]", late=True) for axis in range(rank))
        self._program.steps.append(Statement("", (tensor.buffer,)))  # it must last until they are read
        return Shape(sizes)

    def _match(self, value: Any, wanted: Any) -> None:
        """As `match_cast`: it defines the sizes that are new, and checks the others."""
        if isinstance(value, list):
            for part, kind in zip(value, wanted.fields, strict=True):
                self._match(part, kind)
            return
        if isinstance(value, Size):
            return
        if isinstance(value, View):
            found, dims = value.type.shape, getattr(wanted.shape, "values", None)
            if wanted.dtype and str(wanted.dtype) != value.type.dtype:
                raise unsupported(f"a result as {wanted.dtype}, since its operator gives {value.type.dtype}")
        else:
            found, dims = value.sizes, wanted.values
        if wanted.ndim not in (-1, len(found)):
            raise unsupported(f"a result of {wanted.ndim} axes, since its operator gives {len(found)}")
        pairs = enumerate(zip(found, dims or (), strict=False))
        self._match_sizes([(size, dim, f"axis {axis} of a result") for axis, (size, dim) in pairs])

    def _match_sizes(self, pairs: Sequence[tuple[Size, Any, str]]) -> None:
        for found, dim, _ in pairs:  # first, since `2 * n` may come before `n`
            if isinstance(dim, tirx.Var):
                self._sizes.variables.setdefault(dim, found)
        for found, dim, what in pairs:
            self._expect(found, self._sizes.of(dim), what)

    def _expect(self, found: Size, wanted: Size, what: str) -> None:
        if found.code != wanted.code and (found.code, wanted.code) not in self._checked:
            self._checked.add((found.code, wanted.code))
            self._write(f'TRY(expect(p, {found.code}, {wanted.code}, "{what}"));', found.late or wanted.late)

    def _declared(self, tensor: Any) -> Type:
        return self._type(str(tensor.dtype), tuple(map(self._sizes.of, tensor.shape.values)))

    def _type(self, dtype: str, shape: tuple[Size, ...]) -> Type:
        if (dtype, shape) not in self._types:
            kind = self._types[dtype, shape] = Type(f"t{len(self._types)}", dtype, shape)
            element, sizes = tvm.DataType(dtype), ", ".join(size.code for size in shape) or "0"
            fields = f"{int(element.type_code)}, {element.bits}, {len(shape)}, (const int64_t[]){{{sizes}}}"
            self._write(f"const tensor_type {kind.name} = {{{fields}}};", kind.late)
        return self._types[dtype, shape]

    def _write(self, line: str, late: bool) -> None:
        if late:
            self._program.steps.append(Statement(line.replace("{", "{{").replace("}", "}}")))
        else:
            self._program.sizes.append(line)


def _whole_of(kind: Type, address: str = "") -> View:
    return View(Allocation(kind, address), kind)
