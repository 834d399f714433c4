"""numba-dpex's compiler pipeline, with the kernel language's lowering laid over it."""

import inspect
import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import lowering, typed_passes, untyped_passes
from numba.core.compiler import StateDict
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.errors import TypingError
from numba.core.ir import Assign, Expr, SetItem, StaticSetItem, Stmt, Var
from numba.core.ir_utils import build_definitions
from numba_dpex.core.passes.passes import NoPythonBackend, QualNameDisambiguationLowering
from numba_dpex.core.pipelines.kernel_compiler import KernelCompiler
from numba_dpex.kernel_api_impl.spirv.dispatcher import SPIRVKernelDispatcher
from numba_dpex.kernel_api_impl.spirv.target import CompilationMode

from dpkernels.compiler.frontend import misuses
from dpkernels.compiler.frontend.rules import TESTS, applied, present, rule_for
from dpkernels.compiler.frontend.typing_context import Typing
from dpkernels.compiler.lowering import arithmetic, cooperation
from dpkernels.compiler.lowering.emitter import Emitter, Value
from dpkernels.compiler.lowering.kernel_types import (
    Item,
    Method,
    Operation,
    Vector,
)
from dpkernels.compiler.lowering.tiles.layout import LocalTile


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
        return Value(present(kind), self.context.cast(self.builder, loaded, kind, present(kind)))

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
        elif expr.op == "getattr" and isinstance(self.typeof(expr.value.name), LocalTile):
            return Value(self.typeof(expr.value.name).turned(), self.loadvar(expr.value.name))
        else:
            return None
        kinds = [self.typeof(variable.name) for variable in variables]
        rule = rule_for(function, kinds, self.func_ir.func_id.func.as_numba)
        if rule is None:
            return None
        named = {name: self._value(variable) for name, variable in keywords.items()}
        return applied(rule, e, [*receiver, *map(self._value, variables)], named)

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
            if getattr(statement.value, "op", None) == "binop" and statement.value.fn not in TESTS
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
        state.typingctx = Typing(state.typingctx, function.default_float, function.as_numba)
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
