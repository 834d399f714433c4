"""The SPIR-V target."""

import functools
import re
import subprocess

import dpcpp_llvm_spirv
from llvmlite import binding, ir

from dpkernels.compiler.lowering.emitter import Emitter
from dpkernels.compiler.lowering.kernel_types import I32, I64
from dpkernels.compiler.targets import linking, spirv_binary
from dpkernels.errors import CompileError

_EXTENSIONS = (
    "SPV_EXT_shader_atomic_float_add",
    "SPV_EXT_shader_atomic_float_min_max",
    "SPV_INTEL_arbitrary_precision_integers",
    "SPV_INTEL_subgroups",
    "SPV_KHR_no_integer_wrap_decoration",
)
_BUILTINS = {
    "id": "GlobalInvocationId",
    "local_id": "LocalInvocationId",
    "local_range": "WorkgroupSize",
    "group_id": "WorkgroupId",
    "group_range": "NumWorkgroups",
}
# OpenCL's own prefetch does not become one instruction. The CPU driver is LLVM, and takes LLVM's.
_HOST_PREFETCH = "call void @llvm.prefetch.p1i8(i8 addrspace(1)* %a0, i32 0, i32 {}, i32 1)\n"
_HOST_SUPPORT = """
declare void @llvm.prefetch.p1i8(i8 addrspace(1)*, i32, i32, i32)
!0 = !{i32 1}
"""
_BARRIER_DECLARED = (
    "declare spir_func void @_Z22__spirv_ControlBarrieriii(i32, i32, i32) convergent\n"
)
_BARRIER = "call spir_func void @_Z22__spirv_ControlBarrieriii(i32 2, i32 2, i32 272)\nret void"
_INTEGER_STEP = re.compile(
    r"\s*(%\S+) = (?:add|sub|mul|shl|[al]shr|[su]div|and|x?or|trunc|[sz]ext) (?!i1 )(.*)"
)
_COMPARISON = re.compile(r"\s*(%\S+ = icmp \w+) (i8|i16|i32|i64) ([^\s,]+), ([^\s,]+)$")


def position(e: Emitter, extent: list, size: list, groups: list) -> dict[str, list]:
    """SPIR-V counts axes from the fastest; SYCL, and we, from the slowest."""

    def read(builtin: str, axis: int) -> ir.Value:
        value = e.call_builtin(f"__spirv_BuiltIn{builtin}", I64, [I32(axis)], "readnone")
        e.builder.assume(e.builder.icmp_unsigned("<", value, I64(2**31)))
        return value

    axes = range(len(extent))[::-1]
    return {field: [read(builtin, axis) for axis in axes] for field, builtin in _BUILTINS.items()}


def finish(module: binding.ModuleRef, for_host: bool) -> binding.ModuleRef:
    """Define the dpk.* functions and optimise. `for_host` turns the CPU's cache hints on."""
    text = _HOST_SUPPORT
    for function in linking.declarations(module):
        verb = function.name.split(".")[1] if function.name.startswith("dpk.") else None
        if verb == "prefetch":
            locality = 3 if function.name.endswith("near") else 2
            text += function.define(_HOST_PREFETCH.format(locality) * for_host + "ret void")
        elif verb == "band_barrier":
            text += _BARRIER_DECLARED + function.define(_BARRIER)
        elif verb == "aligned":  # only PTX has faster accesses for it
            text += function.define("ret i1 false")
        elif verb == "stream" and for_host:
            lanes, itemsize = linking.vector_bytes(function.parameters[1])
            alignment = min(lanes * itemsize, 64)
            text += function.define(linking.memory_access(function, alignment, ", !nontemporal !0"))
        elif verb in ("load", "store", "stream"):
            text += function.define(linking.memory_access(function, None))
    linking.link_text(module, text)
    # Unless told which integers are native, LLVM narrows to the likes of i7, which crash drivers.
    module.data_layout += "-n8:16:32:64"
    whole = linking.edit(linking.inline_everything(module), _without_switch_tables)
    return linking.edit(linking.optimised(whole), _without_opaque)


def _without_switch_tables(text: str) -> str:
    """LLVM would put such a table outside any address space that SPIR-V allows there."""
    return re.sub(r"^define .*@entry\(.*\)", r'\g<0> "no-jump-tables"="true"', text, flags=re.M)


def _without_opaque(text: str) -> str:
    text = re.sub(r"declare .*@dpk\.(opaque|zero).*", "", text)
    text = re.sub(r"= .*call .*@dpk\.zero\(\).*", "= lshr i64 %range.first, 62", text)
    return re.sub(r"= .*call .*@dpk\.opaque\(i64 (\S+)\).*", r"= add i64 \1, 0", text)


def _without_negation(text: str) -> str:
    """The CPU driver takes the result of `fneg` for uniform, and keeps one work-item's across a
    barrier. So multiply instead, by a -1 that it cannot fold: the sign of minus the range."""
    negation = re.compile(r"= fneg (float|double|<(\d+) x (\w+)>) ([^\s,]+)")
    kinds = sorted({(int(m[2] or 1), m[3] or m[1]) for m in negation.finditer(text)})
    lines, declared = ["%range.negated = sub i64 0, %range.first"], ""
    for real in sorted({real for _, real in kinds}):
        copysign = f"@_Z8copysign{real[0] * 2}"
        declared += f"declare spir_func {real} {copysign}({real}, {real})\n" * (
            copysign not in text
        )
        lines += [
            f"%sign.{real} = sitofp i64 %range.negated to {real}",
            f"%minus.1.{real} = call spir_func {real} {copysign}({real} 1.0, {real} %sign.{real})",
        ]
    for lanes, real in (kind for kind in kinds if kind[0] > 1):
        name, vector = f"%minus.{lanes}.{real}", f"<{lanes} x {real}>"
        lines += [
            f"{name}.first = insertelement {vector} undef, {real} %minus.1.{real}, i32 0",
            f"{name} = shufflevector {vector} {name}.first, {vector} undef, "
            f"<{lanes} x i32> zeroinitializer",
        ]
    text = negation.sub(lambda m: f"= fmul {m[1]} {m[4]}, %minus.{m[2] or 1}.{m[3] or m[1]}", text)
    return _at_entry(text, lines) + declared


def _with_hidden_guards(text: str) -> str:
    """The CPU driver turns a guard such as `n - i > 0` into the bounds of its loop over the
    work-items, and gets them wrong: it skips work-items, or runs ones outside the range. So hide
    from it each comparison on an id but `i < n`, by an xor with a 0 that it cannot fold."""
    ids = set(re.findall(r"(%\S+) = .*BuiltIn(?:Global|Local)InvocationId", text))
    derived: set[str] = set()
    lines, hidden = [], 0
    for line in text.splitlines():
        if step := _INTEGER_STEP.match(line):
            if any(name in ids or name in derived for name in re.findall(r"%[^\s,]+", step[2])):
                derived.add(step[1])
        elif test := _COMPARISON.match(line):
            start, kind, *operands = test.groups()
            for side, operand in enumerate(operands):
                below = start.endswith(("gt", "le") if side else ("lt", "ge"))
                if operand in derived or (operand in ids and not below):
                    hidden, operands[side] = hidden + 1, f"%hidden.{hidden}"
                    lines.append(f"{operands[side]} = xor {kind} {operand}, %zero.{kind}")
            line = f"{start} {kind} {', '.join(operands)}"
        lines.append(line)
    zeros = ["%zero.i64 = lshr i64 %range.first, 62"]
    zeros += [f"%zero.i{bits} = trunc i64 %zero.i64 to i{bits}" for bits in (8, 16, 32)]
    return _at_entry("\n".join(lines), zeros)


def _at_entry(text: str, lines: list[str]) -> str:
    start = re.compile(r"define .*@entry\(.*\n.*:\n")
    return start.sub(lambda m: m[0] + "\n".join([*lines, ""]), text)


def _with_wrapping_negatives(text: str) -> str:
    """The CPU driver takes the least integer's negative for positive, so subtract from a 0 that it
    cannot fold. `_with_hidden_guards` defines those."""
    lines: dict[str, None] = {}

    def subtracted(found: re.Match[str]) -> str:
        kind, lanes, element, operand = found.groups()
        zero = f"%zeros.{lanes}.{element}" if lanes else f"%zero.{kind}"
        if lanes:
            first = f"{zero}.first = insertelement {kind} undef, {element} %zero.{element}, i32 0"
            mask = f"<{lanes} x i32> zeroinitializer"
            lines[f"{first}\n{zero} = shufflevector {kind} {zero}.first, {kind} undef, {mask}"] = (
                None
            )
        return f"= sub {kind} {zero}, {operand}"

    integer = "i(?:8|16|32|64)"
    negation = rf"= sub ({integer}|<(\d+) x ({integer})>) (?:0|zeroinitializer), (%[^\s,]+)"
    return _at_entry(re.sub(negation, subtracted, text), list(lines))


def _with_stepwise_recurrences(text: str) -> str:
    """The CPU driver of 2026 regroups `total += step`, or its product, if the step is the same in
    each turn of a loop. So hide the running value from it, by an xor with a run-time 0."""
    homes: dict[str, str] = {}
    successors: dict[str, list[str]] = {}
    for label, block in re.findall(r"^(\S+):.*\n((?:  .*\n)+)", text, re.M):
        homes.update(dict.fromkeys(re.findall(r"^  (%\S+) =", block, re.M), label))
        successors[label] = re.findall(r"label %([^\s,]+)", block)
    phis = dict(re.findall(r"(%\S+) = phi (?:float|double) (.*)", text))

    def is_before(value: str, header: str) -> bool:
        reached, open_blocks = {header}, [next(iter(successors))]
        while open_blocks:
            if (block := open_blocks.pop()) not in reached:
                reached.add(block)
                open_blocks += successors[block]
        return value not in homes or homes[value] in reached - {header}

    def hidden(found: re.Match[str]) -> str:
        name, operation, real, *operands = found.groups()
        new, bits = f"%running.{found.start()}", "i32" if real == "float" else "i64"
        for side, running in enumerate(operands):
            if f"[ {name}," in phis.get(running, "") and is_before(operands[~side], homes[running]):
                operands[side] = new
                return f"""{new}.0 = bitcast {real} {running} to {bits}
                    {new}.1 = xor {bits} {new}.0, %zero.{bits}
                    {new} = bitcast {bits} {new}.1 to {real}
                    {name} = {operation} {real} {", ".join(operands)}"""
        return found[0]

    return re.sub(r"(%\S+) = (fadd|fsub|fmul) (float|double) ([^\s,]+), ([^\s,]+)", hidden, text)


def _without_boolean_vector_logic(text: str) -> str:
    """Intel's GPU driver 22.43 crashes on logic over vectors of booleans, so do it on integers."""

    def widened(found: re.Match[str]) -> str:
        name, operation, lanes, *operands = found.groups()
        wide, new = f"<{lanes} x i32>", f"%widened.{found.start()}"
        lines = [f"{new}.{n} = zext <{lanes} x i1> {x} to {wide}" for n, x in enumerate(operands)]
        lines.append(f"{new} = {operation} {wide} {new}.0, {new}.1")
        return "\n".join([*lines, f"{name} = icmp ne {wide} {new}, zeroinitializer"])

    operand = r"(<[^>]*>|[^\s,]+)"
    return re.sub(rf"(%\S+) = (and|x?or) <(\d+) x i1> {operand}, {operand}", widened, text)


def _with_vector_conditions(text: str) -> str:
    """Before SPIR-V 1.4, choosing between vectors takes a condition for each lane, and complex
    numbers are chosen part by part."""

    def by_parts(found: re.Match[str]) -> str:
        name, condition, pair, part, *sides = found.groups()
        new, lines = f"%parts.{found.start()}", []
        for n in range(2):
            lines += [f"{new}.{n}.{k} = extractvalue {pair} {x}, {n}" for k, x in enumerate(sides)]
            choices = f"{part} {new}.{n}.0, {part} {new}.{n}.1"
            lines.append(f"{new}.{n} = select i1 {condition}, {choices}")
        lines.append(f"{new} = insertvalue {pair} undef, {part} {new}.0, 0")
        return "\n".join([*lines, f"{name} = insertvalue {pair} {new}, {part} {new}.1, 1"])

    def repeated(found: re.Match[str]) -> str:
        name, condition, lanes = found.groups()
        wide, new = f"<{lanes} x i32>", f"%condition.{found.start()}"
        return f"""{new}.0 = zext i1 {condition} to i32
            {new}.1 = insertelement {wide} undef, i32 {new}.0, i32 0
            {new}.2 = shufflevector {wide} {new}.1, {wide} undef, {wide} zeroinitializer
            {new} = icmp ne {wide} {new}.2, zeroinitializer
            {name} = select <{lanes} x i1> {new}, <{lanes} x """

    side = r"(\{[^}]*\}|[^\s,]+)"
    of_pairs = rf"(%\S+) = select i1 ([^\s,]+), (\{{ (float|double), \4 \}}) {side}, \3 {side}"
    text = re.sub(of_pairs, by_parts, text)
    return re.sub(r"(%\S+) = select i1 ([^\s,]+), <(\d+) x ", repeated, text)


def _separate_cases(module: binding.ModuleRef) -> None:
    """Where two cases of a switch lead to one phi, SPIR-V wants their block named once, and the
    CPU driver crashes unless it is named twice. So each case gets a block of its own."""
    passes = binding.ModulePassManager()
    passes.add_break_critical_edges_pass()
    passes.run(module)


def translate(
    module: binding.ModuleRef, symbol: str, vectorise: bool, cooperative: bool, for_host: bool
) -> bytes:
    """`vectorise` lets the CPU driver run neighbouring work-items in the lanes of a vector."""
    cures = [_with_stepwise_recurrences, linking.with_signed_booleans, _with_wrapping_negatives]
    cures += [_with_hidden_guards, _with_vector_conditions]
    cures += [_without_boolean_vector_logic] * (not for_host)
    module = linking.edit(
        module, lambda text: functools.reduce(lambda t, cure: cure(t), cures, text)
    )
    if cooperative and "fneg" in str(module):
        module = linking.edit(module, _without_negation)
    if not vectorise:
        hint = "!vec_type_hint !{<16 x float> undef, i32 0}"
        module = linking.edit(
            module, lambda text: re.sub(r"(define .*@entry\(.*) \{", rf"\1 {hint} {{", text)
        )
    if "  switch " in str(module):
        _separate_cases(module)
    module.get_function("entry").name = symbol
    command = [
        dpcpp_llvm_spirv.get_llvm_spirv_path(),
        "--spirv-ext=" + ",".join("+" + name for name in _EXTENSIONS),
        "--spirv-allow-unknown-intrinsics=llvm.prefetch",
        "--spirv-max-version=1.2",
        *("-o", "-", "-"),
    ]
    done = subprocess.run(command, input=module.as_bitcode(), capture_output=True, check=False)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise CompileError(f"the kernel cannot be translated to SPIR-V: {reason}")
    return spirv_binary.valid(done.stdout)
