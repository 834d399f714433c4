"""One compile: a job in, a binary and its facts per target out."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence

from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.target_extension import target_override
from numba_dpex.core import config
from numba_dpex.core.descriptor import dpex_kernel_target

from dpkernels.compiler.frontend import entry, explanations, rebuild
from dpkernels.compiler.lowering import checks, memory
from dpkernels.compiler.lowering.cooperation import ASKS_FOR_ITS_GROUP, WORK_GROUP
from dpkernels.compiler.lowering.kernel_types import Item
from dpkernels.compiler.request import Facts, Job, Request, SourceLine
from dpkernels.compiler.targets import linking, ordering, ptx, spirv
from dpkernels.errors import CompileError, located_error

_COOPERATION = re.compile(
    r"__spirv_(ControlBarrier|Group|Subgroup|BuiltIn\w*Subgroup)|addrspace\(3\)"
)


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """Our addressing, and no optimisation before linking, for this compile alone."""
    stock = cgutils.get_item_pointer2, cgutils.pointer_add, config.DPEX_OPT
    cgutils.get_item_pointer2, cgutils.pointer_add = memory.item_pointer, memory.add_bytes
    config.DPEX_OPT = 0
    try:
        with target_override("spirv"), checks.in_numba(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cpu_target.target_context.refresh()
            context = dpex_kernel_target.target_context
            context.refresh()
            # numba's casts expect a library to link into, even outside a function's lowering.
            with context.push_code_library(context.codegen().create_library("outside")):
                yield
    finally:
        cgutils.get_item_pointer2, cgutils.pointer_add, config.DPEX_OPT = stock


def _typed(request: Request, places: Sequence[SourceLine]) -> tuple[rebuild.Rebuilt, CompileResult]:
    kinds = (Item(request.rank), *map(entry.numba_type, request.arguments))
    program = rebuild.Rebuilt(request, places)
    try:
        program.kernel.compile(kinds)
    except CompileError:
        raise
    except Exception as error:
        raise explanations.explained(error, places, program.suspects) from None
    compiled = program.kernel.overloads[kinds]
    if compiled.signature.return_type != types.none:
        cause = "a kernel cannot return a value; write it to an array"
        raise located_error(cause, *places[0])
    return program, compiled


def _may_fail(module: binding.ModuleRef) -> bool:
    (record,) = (each for each in module.get_function("entry").arguments if each.name == "faults")
    return b"readnone" not in set(record.attributes)


def _written(plain: binding.ModuleRef, arrays: int) -> list[int]:
    parameters = list(plain.get_function("entry").arguments)[:arrays]
    untouched = {b"readonly", b"readnone"}
    return [n for n, each in enumerate(parameters) if not untouched & set(each.attributes)]


def _exchanged_bytes(plain: str) -> int:
    summed = re.findall(rf"(\w+) @\w+__spirv_Group\w+\(i32 {WORK_GROUP},", plain)
    return max((linking.vector_bytes(kind)[1] for kind in summed), default=0)


def _refuse_host_calls(
    plain: binding.ModuleRef, places: Sequence[SourceLine], suspects: explanations.Suspects
) -> None:
    for function in linking.declarations(plain):
        if not re.match(r"_Z\d|llvm\.", function.symbol):
            cause = f"the kernel needs {function.name}, which a device does not have"
            raise explanations.suspected(suspects, cause, *places[0])


def compile_job(job: Job) -> list[tuple[bytes, Facts]]:
    request, places, targets = job
    with global_compiler_lock, _own_settings():
        program, compiled = _typed(request, places)
        compiled.library.finalize()
        body = compiled.library.final_module
        text = str(body)
        rank, arguments = request.rank, request.arguments
        local = any(argument.kind == "local" for argument in arguments)
        cooperative = local or bool(request.tiling) or _COOPERATION.search(text) is not None

        printed = ["printed"] * ("dpk.printed" in text)

        def linked(position: entry.Position, errors: bool, indices: bool) -> binding.ModuleRef:
            records = printed + ["faults"] * errors
            start = entry.entry_module(
                compiled, rank, arguments, position, records, not cooperative
            )
            module = binding.parse_assembly(str(start))
            module.link_in(body, preserve=True)
            # NVIDIA's barriers do not wait for threads that have ended.
            stops = not cooperative or position is ptx.position
            linking.define_checks(module, errors, indices, stops)
            return module

        indices, errors = request.checks_indices, request.checks_errors
        if errors and not indices:
            errors = _may_fail(spirv.finish(linked(spirv.position, True, False), for_host=False))
        plain = spirv.finish(linked(spirv.position, False, False), for_host=False)
        _refuse_host_calls(plain, places, program.suspects)
        optimised = str(plain)
        facts = Facts(
            symbol=request.symbol,
            formats=entry.value_formats(rank, arguments),
            written=_written(plain, sum(argument.kind == "array" for argument in arguments)),
            local_bytes=sum(nbytes for _, nbytes in linking.local_arrays(plain).values()),
            exchanged_bytes=_exchanged_bytes(optimised),
            uses_float64=re.search(r"(?<![%\w.])double\b", optimised) is not None,
            names_float64=program.names_float64,
            needs_groups=cooperative or ASKS_FOR_ITS_GROUP in text,
            may_fail=errors,
            variables=program.doubted,
            prints=program.prints if printed else [],
        )
        # The driver's vectoriser only takes explicit vectors apart, and sub-groups are its lanes.
        explicit = not request.vectorise or re.search(r"<\d+ x ", text) is not None
        vectorise = (
            not explicit or re.search("__spirv_(Group|Subgroup|BuiltIn(?!Local))", text) is not None
        )
        symbol, results = request.symbol, []
        for target in targets:
            if target == "ptx":
                code = ptx.translate(linked(ptx.position, errors, indices), symbol, request.tiling)
            else:
                hints = target == "spirv-host" and re.search(r"dpk\.(stream|prefetch)", text)
                final = plain
                if errors or hints:
                    final = spirv.finish(linked(spirv.position, errors, indices), bool(hints))
                if request.tiling and not request.tiling.in_warps:
                    final = linking.edit(final, ordering.in_order_of_need)
                code = spirv.translate(
                    final, symbol, vectorise, cooperative, target == "spirv-host"
                )
            results.append((code, facts))
        return results
