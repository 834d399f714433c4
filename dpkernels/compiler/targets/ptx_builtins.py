"""SPIR-V's and OpenCL's built-in functions as LLVM text for NVIDIA GPUs. A sub-group is a warp."""

import re

from dpkernels.compiler.lowering.arithmetic import OPENCL_MATH
from dpkernels.compiler.targets.linking import Declared, memory_access, vector_bytes

# `members` is the size of this warp, which is short at the end of an uneven work-group.
_SUPPORT = """
define i32 @dpk.thread() {
  %x = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %y = call i32 @llvm.nvvm.read.ptx.sreg.tid.y()
  %width = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  %rows = mul i32 %y, %width
  %thread = add i32 %rows, %x
  ret i32 %thread
}
define i32 @dpk.threads() {
  %x = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  %y = call i32 @llvm.nvvm.read.ptx.sreg.ntid.y()
  %threads = mul i32 %x, %y
  ret i32 %threads
}
"""
_WARP = """%thread = call i32 @dpk.thread()
    %threads = call i32 @dpk.threads()
    %lane = and i32 %thread, 31
    %warp = lshr i32 %thread, 5
    %padded = add i32 %threads, 31
    %warps = lshr i32 %padded, 5
    %leader = and i32 %thread, -32
    %left = sub i32 %threads, %leader
    %short = icmp ult i32 %left, 32
    %members = select i1 %short, i32 %left, i32 32
    %absent = sub i32 32, %members
    %mask = lshr i32 -1, %absent
"""
_FACTS = {
    "SubgroupSize": "members",
    "SubgroupId": "warp",
    "NumSubgroups": "warps",
    "SubgroupLocalInvocationId": "lane",
}
_ATOMICS = {
    "IAdd": "add", "ISub": "sub", "FAddEXT": "fadd", "Exchange": "xchg",
    "SMin": "min", "SMax": "max", "UMin": "umin", "UMax": "umax",
    "And": "and", "Or": "or", "Xor": "xor",
}  # fmt: skip
_EXACT_MATH = ("sqrt", "fabs", "floor", "ceil", "trunc", "rint")


def with_support(definitions: str) -> str:
    """Add the shared helpers, and declare each external function from its first call."""
    text = _SUPPORT + definitions
    declared = {}
    for result, name, operands in re.findall(r"call (\w+) @((?:llvm\.|__nv_)[\w.]+)\((.*)\)", text):
        kinds = ", ".join(operand.split()[0] for operand in operands.split(",") if operand)
        declared[name] = f"declare {result} @{name}({kinds})\n"
    return text + "".join(declared.values())


def _assembly(text: str, constraints: str = "", operands: str = "") -> str:
    """LLVM 14 would move a read of local memory across its own barrier, which names no such array.
    So these touch all memory."""
    return f'call void asm sideeffect "{text}", "{constraints}~{{memory}}"({operands}) convergent\n'


_BARRIER = _assembly("bar.sync 0;")
_FOR_TILES = {
    "__spirv_BuiltInLocalInvocationId": """%x = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        %id = zext i32 %x to i64
        ret i64 %id""",
    "dpk.band_barrier": _assembly("bar.warp.sync -1;") + "ret void",
    "dpk.copy_async": "%here = ptrtoint i8 addrspace(3)* %a0 to i32\n"
    + _assembly(
        "cp.async.cg.shared.global [$0], [$1], 16, $2;",
        "r,l,r,",
        "i32 %here, i8 addrspace(1)* %a1, i32 %a2",
    )
    + "ret void",
}


def definition(function: Declared, has_copies: bool) -> str:
    """The text that defines `function`, or nothing if there is no translation. In a kernel that
    `has_copies` under way, a barrier waits for those too."""
    name = function.name
    short = name.removeprefix("__spirv_")
    if name.startswith(("dpk.load", "dpk.store", "dpk.stream")):
        lanes, itemsize = vector_bytes(
            [function.result, *function.parameters][-1 if "dpk.s" in name else 0]
        )
        return function.define(memory_access(function, min(lanes * itemsize, 16)))
    if name in _FOR_TILES:
        return function.define(_FOR_TILES[name])
    if name == "dpk.aligned":
        low = "%address = ptrtoint i8 addrspace(1)* %a0 to i64\n%low = and i64 %address, 15"
        return function.define(f"{low}\n%aligned = icmp eq i64 %low, 0\nret i1 %aligned")
    if name == "dpk.zero":
        return function.define("ret i64 0")
    if name == "dpk.opaque":
        return function.define("ret i64 %a0")
    if name.startswith("dpk.prefetch"):
        hint = 'call void asm sideeffect "prefetch.global.L2 [$0];", "l"(i8 addrspace(1)* %a0)'
        return function.define(f"{hint}\nret void")
    if name in OPENCL_MATH or name in ("isnan", "isinf"):
        return function.define(_math(function))
    if short == "ControlBarrier":
        wait = _assembly("cp.async.wait_all;") * has_copies
        return function.define(f"{_fence('sync', 'icmp ult i32 %a1, 2')}{wait}{_BARRIER}ret void")
    if short == "MemoryBarrier":
        return function.define("call void @llvm.nvvm.membar.gl()\nret void")
    if fact := _FACTS.get(short.removeprefix("BuiltIn")):
        return function.define(f"{_WARP}ret i32 %{fact}")
    if short == "SubgroupShuffleINTEL":
        shuffled = _shuffle("got", function.result, "%a0", "idx", "%a1")
        return function.define(f"{_WARP}{shuffled}ret {function.result} %got")
    if re.fullmatch("Group[FISU](Add|Min|Max)", short):
        return _reduction(function, short.removeprefix("Group"))
    if short.startswith("Atomic") and (body := _atomic(function, short.removeprefix("Atomic"))):
        return function.define(body)
    return ""


def _fence(label: str, condition: str) -> str:
    return f"""%{label}.needed = {condition}
        br i1 %{label}.needed, label %{label}.fence, label %{label}
        {label}.fence:
        call void @llvm.nvvm.membar.gl()
        br label %{label}
        {label}:
        """


def _math(function: Declared) -> str:
    kind = function.parameters[0]
    lanes, itemsize = vector_bytes(kind)
    scalar = "float" if itemsize == 4 else "double"
    if function.name in _EXACT_MATH:
        callee = f"llvm.{function.name}.f{8 * itemsize}"
    else:
        double_suffix = "d" if function.name.startswith("is") else ""
        callee = f"__nv_{function.name}{'f' if itemsize == 4 else double_suffix}"
    count = range(len(function.parameters))
    if lanes == 1:
        operands = ", ".join(f"{scalar} %a{n}" for n in count)
        return f"%r = call {function.result} @{callee}({operands})\nret {function.result} %r"
    lines, result = [], "undef"
    for lane in range(lanes):
        lines += [f"%x{n}.{lane} = extractelement {kind} %a{n}, i32 {lane}" for n in count]
        operands = ", ".join(f"{scalar} %x{n}.{lane}" for n in count)
        lines += [f"%y{lane} = call {scalar} @{callee}({operands})"]
        lines += [f"%r{lane} = insertelement {kind} {result}, {scalar} %y{lane}, i32 {lane}"]
        result = f"%r{lane}"
    return "\n".join([*lines, f"ret {kind} {result}"])


def _shuffle(out: str, kind: str, value: str, mode: str, source: str) -> str:
    """Warps exchange 32 bits at a time."""
    count = vector_bytes(kind)[1] // 4
    words = f"<{count} x i32>"
    lines, joined = [f"%{out}.words = bitcast {kind} {value} to {words}"], "undef"
    for n in range(count):
        operands = f"i32 %mask, i32 %{out}.sent{n}, i32 {source}, i32 31"
        lines += [
            f"%{out}.sent{n} = extractelement {words} %{out}.words, i32 {n}",
            f"%{out}.got{n} = call i32 @llvm.nvvm.shfl.sync.{mode}.i32({operands})",
            f"%{out}.joined{n} = insertelement {words} {joined}, i32 %{out}.got{n}, i32 {n}",
        ]
        joined = f"%{out}.joined{n}"
    return "\n".join([*lines, f"%{out} = bitcast {words} {joined} to {kind}\n"])


def _combine(out: str, operation: str, kind: str, a: str, b: str) -> str:
    if operation.endswith("Add"):
        return f"%{out} = {'fadd' if operation[0] == 'F' else 'add'} {kind} {a}, {b}\n"
    predicate = operation[0].lower() + ("lt" if operation.endswith("Min") else "gt")
    return f"""%{out}.keep = icmp {predicate} {kind} {a}, {b}
        %{out} = select i1 %{out}.keep, {kind} {a}, {kind} {b}
        """


def _warp_total(out: str, operation: str, kind: str, value: str, members: str) -> str:
    text = ""
    for distance in (16, 8, 4, 2, 1):
        step = f"{out}{distance}"
        text += _shuffle(f"{step}.other", kind, value, "down", str(distance))
        text += _combine(f"{step}.both", operation, kind, value, f"%{step}.other")
        text += f"""%{step}.source = add i32 %lane, {distance}
            %{step}.exists = icmp ult i32 %{step}.source, {members}
            %{step} = select i1 %{step}.exists, {kind} %{step}.both, {kind} {value}
            """
        value = f"%{step}"
    return text + _shuffle(out, kind, value, "idx", "0")


def _reduction(function: Declared, operation: str) -> str:
    """Each warp reduces by shuffles; for a larger work-group, their totals meet in local memory."""
    kind = function.result
    block, slot = f"[32 x {kind}]", f"{kind} addrspace(3)*"
    totals = f"@totals{function.symbol}"
    element = f"getelementptr {block}, {block} addrspace(3)* {totals}, i32 0"
    body = f"""{_WARP}{_warp_total("own", operation, kind, "%a2", "%members")}
        %wide = icmp eq i32 %a0, 2
        %several = icmp ugt i32 %warps, 1
        %meet = and i1 %wide, %several
        br i1 %meet, label %share, label %alone
        alone:
        ret {kind} %own
        share:
        {_BARRIER}%mine = {element}, i32 %warp
        %leads = icmp eq i32 %lane, 0
        br i1 %leads, label %write, label %written
        write:
        store {kind} %own, {slot} %mine
        br label %written
        written:
        {_BARRIER}%first.slot = {element}, i32 0
        %first = load {kind}, {slot} %first.slot
        br label %loop
        loop:
        %n = phi i32 [1, %written], [%next, %loop]
        %total = phi {kind} [%first, %written], [%grown, %loop]
        %slot = {element}, i32 %n
        %part = load {kind}, {slot} %slot
        {_combine("grown", operation, kind, "%total", "%part")}
        %next = add i32 %n, 1
        %more = icmp ult i32 %next, %warps
        br i1 %more, label %loop, label %done
        done:
        ret {kind} %grown"""
    return f"{totals} = internal addrspace(3) global {block} undef\n{function.define(body)}"


def _atomic(function: Declared, operation: str) -> str | None:
    kind, pointer = function.result, f"{function.parameters[0]} %a0"
    if operation in _ATOMICS:
        core = f"%old = atomicrmw {_ATOMICS[operation]} {pointer}, {kind} %a3 monotonic"
    elif operation == "Load":
        core = f"%old = load volatile {kind}, {pointer}, align {vector_bytes(kind)[1]}"
    elif operation == "Store":
        stored = function.parameters[3]
        core = f"store volatile {stored} %a3, {pointer}, align {vector_bytes(stored)[1]}"
    elif operation == "CompareExchange":
        core = f"""%pair = cmpxchg {pointer}, {kind} %a5, {kind} %a4 monotonic monotonic
            %old = extractvalue {{{kind}, i1}} %pair, 0"""
    elif operation in ("FMinEXT", "FMaxEXT"):
        bits = f"i{8 * vector_bytes(kind)[1]}"
        raw = function.parameters[0].replace(kind, bits)
        core = f"""%raw = bitcast {pointer} to {raw}
            %wanted = bitcast {kind} %a3 to {bits}
            br label %retry
            retry:
            %seen = load volatile {bits}, {raw} %raw, align {vector_bytes(kind)[1]}
            %old = bitcast {bits} %seen to {kind}
            %better = fcmp {"olt" if operation == "FMinEXT" else "ogt"} {kind} %a3, %old
            br i1 %better, label %swap, label %settled
            swap:
            %pair = cmpxchg {raw} %raw, {bits} %seen, {bits} %wanted monotonic monotonic
            %swapped = extractvalue {{{bits}, i1}} %pair, 1
            br i1 %swapped, label %settled, label %retry
            settled:"""
    else:
        return None
    ordered = "icmp ne i32 %ordering, 0"
    return f"""%ordering = and i32 %a2, 30
        {_fence("before", ordered)}{core}
        {_fence("after", ordered)}ret {"void" if kind == "void" else f"{kind} %old"}"""
