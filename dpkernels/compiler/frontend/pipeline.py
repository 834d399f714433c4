"""numba-dpex's compiler pipeline, with the kernel language's typing and lowering laid over it."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

from llvmlite import ir
from numba import types
from numba.core import lowering, typed_passes, untyped_passes
from numba.core.compiler import StateDict
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.errors import NumbaError, TypingError
from numba.core.ir import Assign, Expr, SetItem, StaticSetItem, Stmt, Var
from numba.core.ir_utils import build_definitions
from numba.core.typing import BaseContext, Signature, signature
from numba_dpex.core.descriptor import dpex_kernel_target
from numba_dpex.core.passes.passes import NoPythonBackend, QualNameDisambiguationLowering
from numba_dpex.core.pipelines.kernel_compiler import KernelCompiler
from numba_dpex.kernel_api_impl.spirv.dispatcher import SPIRVKernelDispatcher
from numba_dpex.kernel_api_impl.spirv.target import CompilationMode

from dpkernels.compiler.frontend import as_numba, misuses
from dpkernels.compiler.lowering import arithmetic, cooperation, integers
from dpkernels.compiler.lowering.emitter import Emitter, Value, element_of
from dpkernels.compiler.lowering.kernel_types import (
    WEAK,
    WHOLE_NUMBERS,
    Exact,
    Item,
    Method,
    Narrow,
    Operation,
    Vector,
    Weak,
    mixed_integers,
)

Rule = Callable[..., Value | None]
_REAL = (*WHOLE_NUMBERS, types.Float, Vector)
_TESTS = (operator.is_, operator.is_not, operator.eq, operator.ne)  # these may be given None
_OPERATORS: dict[Callable[..., object], Rule] = {
    **arithmetic.OPERATORS,
    int: integers.to_integer,
    divmod: integers.divide_with_remainder,
    bool: lambda e, x: e.cast(x, types.boolean),
    operator.not_: lambda e, x: arithmetic.invert(e, e.cast(x, types.boolean)),
}


@functools.cache
def _cast_rule(dtype: types.Type) -> Rule:
    return lambda e, value: e.cast(value, element_of(dtype))


@functools.cache
def _method_rule(method: Method) -> Rule:
    return functools.partial(cooperation.call_method, method.method)


T = TypeVar("T")


def _rule_for(
    function: Callable[..., object], kinds: Sequence[types.Type], numbas_types: bool
) -> Rule | None:
    """The language's own rule for a call or an operator. None leaves it to numba."""
    key, plain = getattr(function, "typing_key", function), tuple(map(_present, kinds))
    if plain != tuple(kinds) and key in (bool, operator.not_, *_TESTS):
        return None
    rule = _general_rule(function, plain)
    if rule and numbas_types and not any(isinstance(kind, Vector) for kind in plain):
        language = isinstance(function, (Operation, Method, types.NumberClass))
        return rule if language else as_numba.operator_rule(key, plain, rule)
    whole = all(isinstance(kind, WHOLE_NUMBERS) for kind in plain)
    return integers.IN_PLACE_OF.get(rule, rule) if rule and whole else rule


def _present(kind: types.Type) -> types.Type:
    """The type of a result that a helper may have left out."""
    return kind.type if isinstance(kind, types.Optional) else kind


def _general_rule(
    function: types.Type | Callable[..., object], kinds: tuple[types.Type, ...]
) -> Rule | None:
    if isinstance(function, Operation):
        return function.rule
    if isinstance(function, Method):
        return _method_rule(function)
    if not kinds or not all(isinstance(kind, (*_REAL, types.Complex)) for kind in kinds):
        return None
    key = function.typing_key if isinstance(function, types.Function) else function
    if any(isinstance(kind, types.Complex) for kind in kinds):
        return arithmetic.divide_complex if key in (operator.truediv, operator.itruediv) else None
    if isinstance(function, types.NumberClass) and isinstance(function.dtype, _REAL):
        return _cast_rule(function.dtype) if len(kinds) == 1 else None
    if isinstance(kinds[0], Vector) and key in (operator.getitem, bool):
        return None if key is bool else arithmetic.lane
    return _OPERATORS.get(key)


def _apply(rule: Rule, e: Emitter, values: list[Value], keywords: dict[str, Value]) -> Value:
    return rule(e, *values, **keywords) or Value(types.none, e.context.get_dummy_value())


@functools.lru_cache(maxsize=4096)
def _result_type(
    rule: Rule, kinds: tuple, keywords: tuple, default_float: types.Type
) -> types.Type:
    """A rule's result type, found by emitting it into a function that is thrown away."""
    context = dpex_kernel_target.target_context
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "trial")
    e = Emitter(context, ir.IRBuilder(function.append_basic_block()), default_float)

    def unknown(kind: types.Type) -> Value:
        return Value(kind, ir.Constant(context.get_value_type(kind), ir.Undefined))

    named = {name: unknown(kind) for name, kind in keywords}
    return _apply(rule, e, [unknown(kind) for kind in kinds], named).type


def _loaded(kind: types.Type) -> types.Type:
    return types.float32 if isinstance(kind, Narrow) else kind


def _for_numba(kind: types.Type) -> types.Type:
    """What is left to numba takes Python's floats as float32, such as complex arithmetic, and
    a run-time index into a tuple that has both."""
    if isinstance(kind, types.BaseAnonymousTuple) and set(kind) == {WEAK, types.float32}:
        return types.UniTuple(types.float32, len(kind))
    return types.float32 if kind == WEAK else _loaded(kind)


def _as_index(kind: types.Type) -> types.Type:
    if isinstance(kind, types.BaseAnonymousTuple) and any(isinstance(k, Exact) for k in kind):
        return types.Tuple([_as_index(member) for member in kind])
    return types.int64 if isinstance(kind, Exact) else kind


def _expect_arguments(
    name: str,
    function: Callable[..., object],
    skipped: int,
    kinds: Sequence[types.Type],
    keywords: dict[str, types.Type],
) -> None:
    whole = inspect.signature(function)
    parameters = list(whole.parameters.values())[skipped:]
    try:
        whole.replace(parameters=parameters).bind(*kinds, **dict(keywords))
    except TypeError as error:
        listed = ", ".join(each.name for each in parameters)
        raise TypingError(f"wrong arguments for {name}({listed}): {error}") from None


def _or_refused(resolve: Callable[[], T], cause: Callable[[], str | None]) -> T:
    """numba's answer; where it has none, the reason in our words."""
    try:
        if (found := resolve()) is not None or (reason := cause()) is None:
            return found
    except NumbaError:
        if (reason := cause()) is None:
            raise
    raise TypingError(reason)


class _Typing:
    """numba-dpex's typing context, seen through the language's rules."""

    def __init__(self, stock: BaseContext, default_float: types.Type, numbas_types: bool) -> None:
        self._stock, self.default_float, self._numbas_types = stock, default_float, numbas_types

    def __getattr__(self, name: str) -> object:
        return getattr(self._stock, name)

    def resolve_value_type(self, value: object) -> types.Type:
        if isinstance(value, Operation):
            return value
        if type(value) is float:
            return self.default_float
        if type(value) is complex and self.default_float != types.float64:
            return types.complex64
        if type(value) is tuple and value:
            literal = (type(member) is int and types.literal(member) for member in value)
            return types.Tuple(
                [kind or self.resolve_value_type(member) for kind, member in zip(literal, value)]
            )
        return self._stock.resolve_value_type(value)

    def resolve_getattr(self, kind: types.Type, name: str) -> types.Type:
        if not isinstance(kind, Item):
            found = self._stock.resolve_getattr(kind, name)
        elif name in cooperation.METHODS:
            found = Method(kind, name)
        else:
            found = {"dimensions": types.int64, "leader": types.boolean}.get(name)
        return _or_refused(lambda: found, lambda: misuses.attribute(kind, name))

    def resolve_function_type(
        self, function: types.Type, kinds: Sequence[types.Type], keywords: dict[str, types.Type]
    ) -> Signature | None:
        rule = _rule_for(function, kinds, self._numbas_types)
        if rule is None:
            given = [_for_numba(_as_index(kind)) for kind in kinds]
            if isinstance(function, types.Dispatcher):
                given, helper = list(map(_loaded, kinds)), function.dispatcher.py_func
                _expect_arguments(helper.__name__, helper, 0, kinds, keywords)
            if function is operator.getitem:  # a tuple's members keep their types
                given[0] = _for_numba(kinds[0])
            if getattr(function, "typing_key", None) is range:
                misuses.expect_whole_bounds(list(map(_present, kinds)))
            return _or_refused(
                lambda: self._stock.resolve_function_type(function, given, keywords),
                lambda: misuses.call(function, kinds),
            )
        receiver = (function.item,) if isinstance(function, Method) else ()
        named = tuple((name, _present(kind)) for name, kind in dict(keywords).items())
        try:
            result = _result_type(
                rule, (*receiver, *map(_present, kinds)), named, self.default_float
            )
        except TypeError:
            name = function.method if receiver else str(function)
            _expect_arguments(name, rule, 1 + len(receiver), kinds, keywords)
            raise
        return signature(result, *kinds)

    def resolve_static_getitem(self, value: types.Type, index: object) -> Signature | None:
        if isinstance(value, Vector):
            return signature(value.dtype, value, types.intp) if isinstance(index, int) else None
        return self._stock.resolve_static_getitem(value=value, index=index)

    def resolve_setitem(
        self, target: types.Type, index: types.Type, value: types.Type
    ) -> Signature | None:
        return _or_refused(
            lambda: self._stock.resolve_setitem(target, _as_index(index), value),
            lambda: misuses.writing(target, index, value),
        )

    def unify_pairs(self, first: types.Type, second: types.Type) -> types.Type | None:
        """A variable that holds a float32 at one time and an integer at another is a float32."""
        if first == second:
            return first
        first, second = _loaded(first), _loaded(second)
        if self._numbas_types:
            return self._stock.unify_pairs(first, second)
        for one, other in ((first, second), (second, first)):
            if isinstance(one, types.Float) and isinstance(other, (*WHOLE_NUMBERS, Weak)):
                return one
            if isinstance(one, types.Complex) and other == WEAK:
                return one
            if isinstance(one, types.Optional) and other != types.none:
                inner = self.unify_pairs(one.type, _present(other))
                return inner and types.Optional(inner)
        tuples = all(isinstance(kind, types.BaseAnonymousTuple) for kind in (first, second))
        if tuples and len(first) == len(second):
            members = list(map(self.unify_pairs, first, second))
            return None if None in members else types.Tuple(members)
        mixed = mixed_integers([first, second], self.default_float)
        return mixed or self._stock.unify_pairs(first, second)

    def unify_types(self, *kinds: types.Type) -> types.Type | None:
        return functools.reduce(lambda a, b: a and self.unify_pairs(a, b), kinds)


class _Lowering(lowering.Lower):
    def lower_inst(self, inst: Stmt) -> None:
        self.builder.site = self.func_ir.func_id.func.site_base + inst.loc.line
        try:
            super().lower_inst(inst)
        except Exception:
            if (cause := self._misuse(inst)) is None:
                raise
            raise TypingError(cause, inst.loc) from None

    def _misuse(self, inst: Stmt) -> str | None:
        """numba gives types to much work on whole arrays that it then has no device code for."""
        if isinstance(inst, (SetItem, StaticSetItem)):
            index = inst.index if isinstance(inst, SetItem) else inst.index_var
            return misuses.writing(*(self.typeof(x.name) for x in (inst.target, index, inst.value)))
        if not isinstance(inst, Assign) or not isinstance(expr := inst.value, Expr):
            return None
        kinds = [self.typeof(variable.name) for variable in expr.list_vars()]
        if expr.op == "call":
            function, kinds = self.typeof(expr.func.name), [self.typeof(x.name) for x in expr.args]
            return None if isinstance(function, Operation) else misuses.call(function, kinds)
        if not any(isinstance(kind, types.Array) for kind in kinds):
            return None
        if expr.op == "getattr":
            return misuses.attribute(kinds[0], expr.attr)
        indexes = expr.op in ("getitem", "static_getitem")
        return misuses.call(operator.getitem if indexes else getattr(expr, "fn", None), kinds)

    def _value(self, variable: Var) -> Value:
        kind, loaded = self.typeof(variable.name), self.loadvar(variable.name)
        return Value(_present(kind), self.context.cast(self.builder, loaded, kind, _present(kind)))

    def _own_result(self, expr: Expr) -> Value | None:
        e = Emitter(self.context, self.builder, self.func_ir.func_id.func.default_float)
        keywords, receiver = {}, []
        if expr.op == "call" and expr.vararg is None:
            function, variables = self.typeof(expr.func.name), expr.args
            keywords = dict(expr.kws)
            if isinstance(function, Method):
                receiver = [Value(function.item, self.loadvar(expr.func.name))]
        elif expr.op in ("binop", "inplace_binop"):
            function, variables = expr.fn, [expr.lhs, expr.rhs]
        elif expr.op == "unary":
            function, variables = expr.fn, [expr.value]
        elif expr.op == "static_getitem" and isinstance(self.typeof(expr.value.name), Vector):
            return arithmetic.lane(
                e, self._value(expr.value), Value(types.literal(expr.index), None)
            )
        elif expr.op == "getitem":
            function, variables = operator.getitem, [expr.value, expr.index]
        elif expr.op == "getattr" and isinstance(self.typeof(expr.value.name), Item):
            return _item_attribute(e, self._value(expr.value), expr.attr)
        else:
            return None
        kinds = [self.typeof(variable.name) for variable in variables]
        rule = _rule_for(function, kinds, self.func_ir.func_id.func.as_numba)
        if rule is None:
            return None
        named = {name: self._value(variable) for name, variable in keywords.items()}
        return _apply(rule, e, [*receiver, *map(self._value, variables)], named)

    def lower_expr(self, resty: types.Type, expr: Expr) -> ir.Value:
        result = self._own_result(expr)
        if result is None:
            return super().lower_expr(resty, expr)
        return self.context.cast(self.builder, result.ir, result.type, resty)


def _item_attribute(e: Emitter, item: Value, name: str) -> Value:
    if name == "dimensions":
        return e.constant(item.type.rank)
    if name == "leader":
        place = cooperation.call_method("get_local_linear_id", e, item)
        return arithmetic.compare("==", e, place, e.constant(0))
    return Value(Method(item.type, name), item.ir)


@register_pass(mutates_CFG=True, analysis_only=False)
class _LoweringPass(QualNameDisambiguationLowering):
    _name = "dpkernels_lowering"
    lowering_class = _Lowering


@register_pass(mutates_CFG=True, analysis_only=False)
class _BranchPruning(untyped_passes.DeadBranchPrune):
    """numba takes any operator that decides a pruned branch for a comparison, and puts 0 or 1 in
    its place. After `a = 2.0; b = a * 3; if b:`, b would be 1."""

    _name = "dpkernels_branch_pruning"

    def run_pass(self, state: StateDict) -> bool:
        operations = [
            (statement, statement.value)
            for block in state.func_ir.blocks.values()
            for statement in block.find_insts(Assign)
            if getattr(statement.value, "op", None) == "binop" and statement.value.fn not in _TESTS
        ]
        super().run_pass(state)
        for statement, value in operations:
            statement.value = value
        state.func_ir._definitions = build_definitions(state.func_ir.blocks)
        return True


class _Compiler(KernelCompiler):
    """Only the passes that kernels need: each pass walks, and re-analyses, the whole function."""

    def define_pipelines(self) -> list[PassManager]:
        state = self.state
        function = state.func_id.func
        state.typingctx = _Typing(state.typingctx, function.default_float, function.as_numba)
        state.flags.no_cpython_wrapper = state.flags.no_cfunc_wrapper = True
        state.flags.no_compile = True
        has_closures = any(inspect.iscode(c) for c in state.func_id.code.co_consts)
        passes = PassManager("dpkernels")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            *([untyped_passes.InlineClosureLikes] if has_closures else []),
            untyped_passes.RewriteSemanticConstants,
            _BranchPruning,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            _LoweringPass,
            NoPythonBackend,
        ):
            passes.add_pass(step, step.name())
        passes.finalize()
        return [passes]


def device_function(function: Callable[..., object]) -> SPIRVKernelDispatcher:
    """NumPy's error model: under Python's, a division by zero silently ends the work-item."""
    options = {"_compilation_mode": CompilationMode.DEVICE_FUNC, "error_model": "numpy"}
    return SPIRVKernelDispatcher(function, targetoptions=options, pipeline_class=_Compiler)
