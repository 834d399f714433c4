"""The PTX target: SPIR-V's built-in functions are defined anew, and llvmlite emits the assembly."""

import functools
import importlib.metadata
import re

from llvmlite import binding, ir

from dpkernels.compiler.lowering.emitter import Emitter
from dpkernels.compiler.lowering.kernel_types import I32, I64
from dpkernels.compiler.lowering.tiles.layout import BANKS_BYTES
from dpkernels.compiler.request import Tiling
from dpkernels.compiler.targets import linking, ptx_builtins
from dpkernels.errors import CompileError

_TRIPLE = "nvptx64-nvidia-cuda"
_STATIC_LOCAL_BYTES = 48 << 10
# LLVM aborts the process on an intrinsic that it cannot select, so others are refused first.
_SELECTABLE = re.compile(
    r"llvm\.(nvvm|assume|lifetime|experimental\.noalias|mem(cpy|set|move)|fma|fabs|sqrt|floor|ceil"
    r"|trunc|rint|round|nearbyint|copysign|(min|max)num|[su](min|max)|abs|ct(lz|tz|pop)|bswap"
    r"|bitreverse|fsh[lr]|[su](add|sub|mul)\.(with|sat))(\.|$)"
)


def position(e: Emitter, extent: list, size: list, groups: list) -> dict[str, list]:
    """Unfold the launch: groups lie along the grid's x, and a block's y holds all but one axis."""
    builder = e.builder

    def register(name: str) -> ir.Value:
        return e.call(f"llvm.nvvm.read.ptx.sreg.{name}", I32, [])

    def unfold(linear: ir.Value, sizes: list) -> list:
        inner: list = []
        for length in reversed(sizes[1:]):
            inner.insert(0, builder.urem(linear, length))
            linear = builder.udiv(linear, length)
        return [linear, *inner]

    size = [builder.trunc(value, I32) for value in size] or [register("ntid.x")]
    groups = [builder.trunc(value, I32) for value in groups] or [register("nctaid.x")]
    group = unfold(register("ctaid.x"), groups)
    local = [*(unfold(register("tid.y"), size[:-1]) if len(size) > 1 else []), register("tid.x")]
    fields = {
        "id": [builder.add(builder.mul(g, n), i) for g, n, i in zip(group, size, local)],
        "local_id": local,
        "local_range": size,
        "group_id": group,
        "group_range": groups,
    }
    return {name: [builder.zext(value, I64) for value in values] for name, values in fields.items()}


@functools.cache
def _machine(uses_mma: bool) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(_TRIPLE)
    cpu, features = ("sm_80", "+ptx70") if uses_mma else ("sm_70", "+ptx63")
    return target.create_target_machine(cpu=cpu, features=features, opt=3)


@functools.cache
def _libdevice() -> bytes:
    files = importlib.metadata.files("nvidia-cuda-nvcc-cu12") or []
    return next(file for file in files if file.name == "libdevice.10.bc").read_binary()


def _for_nvptx(text: str) -> str:
    """SPIR's generic address space 4 is NVPTX's 0; global (1) and local (3) agree."""
    text = text.replace("spir_kernel", "ptx_kernel").replace("spir_func", "")
    return text.replace(" addrspace(4)", "")


def _with_wrapping_negatives(assembly: str) -> str:
    """The driver takes `abs` of the least integer for positive, and so `neg` of the least int16."""

    def by_bits(found: re.Match[str]) -> str:
        operation, bits, result, operand = found.groups()
        sign = f"shr.s{bits} t, {operand}, {int(bits) - 1};"
        steps = {
            "abs": f"{sign} xor.b{bits} {result}, {operand}, t; sub.s{bits} {result}, {result}, t;",
            "neg": f"not.b{bits} t, {operand}; add.s{bits} {result}, t, 1;",
        }
        return f"{{ .reg .s{bits} t; {steps[operation]} }}"

    return re.sub(r"\b(abs|neg(?=\.s16))\.s(\d+)\s+(%\w+), (%\w+);", by_bits, assembly)


def _with_widening_shifts(assembly: str) -> str:
    """LLVM 14 shifts a widened int32 by 31 with the factor 2**31, which as an int32 is negative.
    No true product has that factor: it becomes a shift and a negation first."""

    def shifted(found: re.Match[str]) -> str:
        bits, result, operand, factor = int(found[1]), found[2], found[3], int(found[4])
        if factor != 2 ** (bits - 1):
            return found[0]
        widen = f"cvt.s{2 * bits}.s{bits} {result}, {operand};"
        return f"{widen} shl.b{2 * bits} {result}, {result}, {bits - 1};"

    return re.sub(r"\bmul\.wide\.s(\d+)\s+(%\w+), (%\w+), -(\d+);", shifted, assembly)


def _with_signed_fields(assembly: str) -> str:
    """LLVM 14 turns `(x >> 63) & mask` into an unsigned field that runs past the sign."""

    def shifted(found: re.Match[str]) -> str:
        result, operand, start, length = found[1], found[2], int(found[3]), int(found[4])
        if start + length <= 64:
            return found[0]
        return f"shr.s64 {result}, {operand}, {start}; and.b64 {result}, {result}, {2**length - 1};"

    return re.sub(r"\bbfe\.u64\s+(%\w+), (%\w+), (\d+), (\d+);", shifted, assembly)


def _with_signed_exits(assembly: str) -> str:
    """The driver miscounts a loop that runs while its counter, as unsigned, is below -2."""

    def signed(found: re.Match[str]) -> str:
        bits, result, operand, bound = found.groups()
        below = f"setp.lt.s{bits} below, {operand}, {bound};"
        return f"{{ .reg .pred below; {below} setp.ge.or.s{bits} {result}, {operand}, 0, below; }}"

    return re.sub(r"\bsetp\.lt\.u(32|64)\s+(%\w+), (%\w+), (-\d+);", signed, assembly)


def _with_pooled_local_memory(module: binding.ModuleRef) -> binding.ModuleRef:
    """Past 48 KB, local memory is one block that the launch asks for. Its name has its size."""
    arrays, offsets, size = linking.local_arrays(module), {}, 0
    for name, (_, nbytes) in arrays.items():
        offsets[name], size = size, size + nbytes + -nbytes % BANKS_BYTES
    if size <= _STATIC_LOCAL_BYTES:
        return module
    text, pool = str(module), f"[0 x i8], [0 x i8] addrspace(3)* @pool_of_{size}"
    for name, (kind, _) in arrays.items():
        spelled = rf'@"?{re.escape(name)}"?(?![\w.$])'
        start = f"i8 addrspace(3)* getelementptr ({pool}, i64 0, i64 {offsets[name]})"
        text = re.sub(rf"^{spelled} = .*", "", text, flags=re.M)
        text = re.sub(spelled, f"bitcast ({start} to {kind})", text)
    declared = f"@pool_of_{size} = external addrspace(3) global [0 x i8], align {BANKS_BYTES}"
    return binding.parse_assembly(f"{text}\n{declared}")


def translate(module: binding.ModuleRef, symbol: str, tiling: Tiling | None) -> bytes:
    machine, declared = _machine(bool(tiling and tiling.uses_mma)), linking.declarations(module)
    has_copies = any(function.name == "dpk.copy_async" for function in declared)
    definitions = [ptx_builtins.definition(function, has_copies) for function in declared]
    linking.link_text(module, ptx_builtins.with_support("".join(definitions)))
    module = linking.edit(linking.inline_everything(module), _for_nvptx)
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    if any(function.name.startswith("__nv_") for function in linking.declarations(module)):
        library = binding.parse_bitcode(_libdevice())
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
        module = linking.inline_everything(module)
    module = _with_pooled_local_memory(linking.optimised(module, machine))
    for function in linking.declarations(module):
        if function.name != "__nvvm_reflect" and not _SELECTABLE.match(function.name):
            raise CompileError(f"the kernel uses {function.name}, which has no PTX translation")
    module.get_function("entry").name = symbol
    assembly = machine.emit_assembly(linking.edit(module, linking.with_signed_booleans))
    if tiling:  # so that the driver leaves registers for the whole group
        assembly = assembly.replace("\n)\n{", f"\n)\n.maxntid {tiling.members}\n{{", 1)
    if has_copies:  # its local memory is soon another group's
        assembly = assembly.replace("\tret;", "\tcp.async.wait_all;\n\tret;")
    cures = _with_wrapping_negatives, _with_widening_shifts, _with_signed_fields, _with_signed_exits
    return functools.reduce(lambda text, cure: cure(text), cures, assembly).encode()
