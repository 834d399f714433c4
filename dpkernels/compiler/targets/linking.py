"""What both targets do to a kernel's LLVM module: define what it calls, inline, optimise."""

import re
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import binding

_ANY_SIZE = 100_000_000
# Each copy of a value lengthens its name, and LLVM's parser takes names cut at 1,024 for one.
binding.set_option("", f"--non-global-value-max-name-size={_ANY_SIZE}")
# Any helper may call these, which become values of the entry point once all is inlined.
_OF_THE_ENTRY = {
    "dpk.faults": "bitcast i64 addrspace(1)* %faults to i64 addrspace(1)*",
    "dpk.printed": "bitcast i64 addrspace(1)* %printed to i64 addrspace(1)*",
    "dpk.work_item": "add i64 %work.item, 0",
}
_EXPECT = "define spir_func i1 @dpk.expect(i1 %holds, i64 %index, i64 %extent, i64 %site)"
_IN_BOUNDS = "define spir_func i1 @dpk.in_bounds(i64 %index, i64 %extent, i64 %site)"
_SPARE = "define spir_func i8 addrspace(1)* @dpk.spare()"
_ALWAYS = "{ ret i1 true }\n"
# Racing work-items may mix their records' fields, so the first to fail claims the record.
_RECORDING = """{{
  br i1 %holds, label %done, label %claim, !prof !{{!"branch_weights", i32 1000000, i32 1}}
claim:
  %record = call spir_func i64 addrspace(1)* @dpk.faults()
  %to.claims = getelementptr i64, i64 addrspace(1)* %record, i64 4
  %claims = bitcast i64 addrspace(1)* %to.claims to i32 addrspace(1)*
  %earlier = call spir_func i32 @_Z18__spirv_AtomicIAddPU3AS1iiii(i32 addrspace(1)* %claims, i32 1, i32 0, i32 1)
  %first = icmp eq i32 %earlier, 0
  br i1 %first, label %write, label %failed
write:
  %to.site = getelementptr i64, i64 addrspace(1)* %record, i64 1
  %to.index = getelementptr i64, i64 addrspace(1)* %record, i64 2
  %to.extent = getelementptr i64, i64 addrspace(1)* %record, i64 3
  store i64 %site, i64 addrspace(1)* %to.site
  store i64 %index, i64 addrspace(1)* %to.index
  store i64 %extent, i64 addrspace(1)* %to.extent
  store i64 1, i64 addrspace(1)* %record
  br label %failed
failed:
  {}
done:
  ret i1 true
}}
declare spir_func void @dpk.stop()
declare spir_func i64 addrspace(1)* @dpk.faults()
declare spir_func i32 @_Z18__spirv_AtomicIAddPU3AS1iiii(i32 addrspace(1)*, i32, i32, i32)
"""  # noqa: E501
_COMPARING = """{
  %inside = icmp ult i64 %index, %extent
  %holds = call spir_func i1 @dpk.expect(i1 %inside, i64 %index, i64 %extent, i64 %site)
  ret i1 %holds
}
"""
_IN_THE_RECORD = """{
  %record = call spir_func i64 addrspace(1)* @dpk.faults()
  %spare = getelementptr i64, i64 addrspace(1)* %record, i64 8
  %raw = bitcast i64 addrspace(1)* %spare to i8 addrspace(1)*
  ret i8 addrspace(1)* %raw
}
"""


class Declared(NamedTuple):
    """A function that a module calls and does not define, with its types as LLVM text."""

    symbol: str
    result: str
    parameters: list[str]

    @property
    def name(self) -> str:
        """The symbol without Itanium's mangling."""
        length = re.match(r"_Z(\d+)", self.symbol)
        return self.symbol[length.end() :][: int(length[1])] if length else self.symbol

    def define(self, body: str) -> str:
        """The definition with this body, in which the parameters are %a0, %a1, ..."""
        listed = ", ".join(f"{kind} %a{n}" for n, kind in enumerate(self.parameters))
        return f'define spir_func {self.result} @"{self.symbol}"({listed}) {{\n{body}\n}}\n'


def declarations(module: binding.ModuleRef) -> list[Declared]:
    return [
        Declared(
            function.name,
            str(function.type).split(" (")[0],
            [str(argument.type) for argument in function.arguments],
        )
        for function in module.functions
        if function.is_declaration
    ]


def local_arrays(module: binding.ModuleRef) -> dict[str, tuple[str, int]]:
    """By name, the type of each one's address, and its bytes."""
    sizes = binding.create_target_data(module.data_layout)
    return {
        each.name: (str(each.type), sizes.get_pointee_abi_size(each.type))
        for each in module.global_variables
        if "addrspace(3)" in str(each.type)
    }


def link_text(module: binding.ModuleRef, text: str) -> None:
    addition = binding.parse_assembly(text)
    addition.triple, addition.data_layout = module.triple, module.data_layout
    module.link_in(addition)


def define_checks(module: binding.ModuleRef, errors: bool, indices: bool, stops: bool) -> None:
    """After a fault a work-item `stops`, unless others might then wait for it at a barrier."""
    failed = "call spir_func void @dpk.stop()\nunreachable" if stops else "ret i1 false"
    definitions = [
        _EXPECT + (_RECORDING.format(failed) if errors else _ALWAYS),
        _IN_BOUNDS + (_COMPARING if indices else _ALWAYS),
        _SPARE + (_IN_THE_RECORD if indices else "{ ret i8 addrspace(1)* undef }"),
    ]
    link_text(module, "".join(definitions))


def vector_bytes(kind: str) -> tuple[int, int]:
    """The lanes of an LLVM scalar or vector type, and the bytes of each."""
    found = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", kind)
    assert found is not None
    bits = {"float": 32, "double": 64}.get(found[2]) or int(found[2][1:])
    return int(found[1] or 1), bits // 8


def memory_access(function: Declared, alignment: int | None, hint: str = "") -> str:
    """A body for dpk.load, dpk.store or dpk.stream, with a faster form for aligned addresses."""
    loads = function.result != "void"
    kind = function.result if loads else function.parameters[1]
    pointer = f"{function.parameters[0]} %a0"

    def access(label: str, align: int, suffix: str) -> str:
        if loads:
            return f"%{label} = load {kind}, {pointer}, align {align}\nret {kind} %{label}"
        return f"store {kind} %a1, {pointer}, align {align}{suffix}\nret void"

    loose = access("loose", vector_bytes(kind)[1], "")
    if alignment is None:
        return loose
    if loads:  # or LLVM merges the two loads into one, with the lesser alignment
        loose = loose.replace(f"ret {kind} %loose", f"%own = freeze {kind} %loose\nret {kind} %own")
    return f"""%address = ptrtoint {pointer} to i64
        %low = and i64 %address, {alignment - 1}
        %aligned = icmp eq i64 %low, 0
        br i1 %aligned, label %fast, label %slow
        fast:
        {access("whole", alignment, hint)}
        slow:
        {loose}"""


def inline_everything(module: binding.ModuleRef) -> binding.ModuleRef:
    for function in module.functions:
        if not function.is_declaration and function.name != "entry":
            function.linkage = "internal"
    for variable in module.global_variables:
        if not variable.is_declaration and not variable.name.startswith("llvm."):
            variable.linkage = "internal"
    passes = binding.ModulePassManager()
    passes.add_global_dce_pass()
    passes.add_sroa_pass()
    passes.add_function_inlining_pass(_ANY_SIZE)
    passes.add_global_dce_pass()
    passes.run(module)
    if any(function.name in _OF_THE_ENTRY for function in module.functions):
        return edit(module, _with_the_entrys_values)
    return module


def _with_the_entrys_values(text: str) -> str:
    for function, value in _OF_THE_ENTRY.items():
        text = re.sub(rf"call .*@{re.escape(function)}\(\).*", value, text)
    return re.sub(r"call .*@dpk\.stop\(\).*\n\s*unreachable", "ret void", text)


def edit(module: binding.ModuleRef, change: Callable[[str], str]) -> binding.ModuleRef:
    return binding.parse_assembly(change(str(module)))


def with_signed_booleans(text: str) -> str:
    """LLVM's true is -1 where it is read as signed, and both of its translators take it for 1."""

    def negated(found: re.Match[str]) -> str:
        (name, kind, value, real), one = found.groups(), f"%one.{found.start()}"
        return (
            f"{one} = uitofp {kind} {value} to {real}\n{name} = fsub {real} zeroinitializer, {one}"
        )

    return re.sub(r"(%\S+) = sitofp (i1|<\d+ x i1>) (\S+) to (<.*>|\w+)", negated, text)


def optimised(
    module: binding.ModuleRef, machine: binding.TargetMachine | None = None
) -> binding.ModuleRef:
    builder, passes = binding.PassManagerBuilder(), binding.ModulePassManager()
    builder.opt_level = 2
    builder.loop_vectorize = builder.slp_vectorize = False
    builder.disable_unroll_loops = machine is None  # a SPIR-V driver unrolls for its own hardware
    if machine is not None:
        machine.add_analysis_passes(passes)
    builder.populate(passes)
    passes.run(module)
    # numba names SVML as the process's vector library, so LLVM declares it beside each math call.
    unused = r'^(@llvm.compiler.used|declare .*@__svml).*$|"vector-function-abi-variant"="[^"]*"'
    if any(function.name.startswith("__svml") for function in module.functions):
        return edit(module, lambda text: re.sub(unused, _placeholder, text, flags=re.MULTILINE))
    return module


def _placeholder(found: re.Match) -> str:
    return "nounwind" if found[0].startswith('"') else ""
