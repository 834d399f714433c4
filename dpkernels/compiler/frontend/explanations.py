"""numba's report of a failure, as one sentence and the user's line."""

import re
from collections.abc import Mapping, Sequence

from dpkernels.compiler.request import SourceLine
from dpkernels.errors import CompileError, located_error

Suspects = Mapping[tuple[str, int], str]  # by file and line, what its syntax alone suggests
_NOISE = re.compile(
    r"Failed in|Internal error|During:|File \"|There are \d|With argument|- Of which|- Resolution"
)
_TYPES = {
    r"\x1b\[[0-9;]*m": "",
    r"USMNdArray\(dtype=([\w]+)[\w ]*, ndim=(\d+).*?sycl_queue=[^)]*\)": r"\2-D \1 array",
    r"Literal\[str\]\(([^)]*)\)": r"the string '\1'",
    r"Literal\[\w+\]\(([^)]*)\)": r"\1",
    r"UniTuple\(([^()]+) x (\d+)\)": r"tuple of \2 \1",
    r"Tuple\(": "tuple (",
    r"\b(bool|u?int\d+|float\d+)x(\d+)\b": r"vector of \2 \1",
    r"Item\(\d\)": "the work-item",
    r"\bnone\b": "None",
}
_SENTENCES = {
    r"^(Numba\w+|Typing)Error: ": "",
    r"^>>> ": "no operation matches ",
    r"Cannot unify (.*) and (.*) for '([^.']+).*": (
        r"\3 is a \1 on one path and a \2 on another, but a variable has one type; "
        "give it that type from the start, with dl.full for a vector"
    ),
    r"Can't unify return type from the following types: (.*)": (
        r"a function must return one type, and this one returns \1"
    ),
    r".*Variable '([^.']+).*' is not defined.*": r"\1 is used before it has a value",
    r".*wrong tuple length.*expected (\d+), got (\d+).*": (
        r"cannot unpack a tuple of \2 into \1 names"
    ),
    r"^tuple index out of range": "an index is past the end of a tuple, such as a shape",
    r".*op_LOAD_CLOSURE.*": "an inner function cannot read a variable that changes; pass it in",
}


def _reworded(text: str, changes: Mapping[str, str]) -> str:
    for pattern, replacement in changes.items():
        text = re.sub(pattern, replacement, text)
    return text


def suspected(suspects: Suspects, cause: str, filename: str, line: int) -> CompileError:
    """For a failure that has no line of its own."""
    for place, suspicion in suspects.items():
        return located_error(suspicion, *place)
    return located_error(cause, filename, line)


def explained(error: Exception, places: Sequence[SourceLine], suspects: Suspects) -> CompileError:
    """numba nests the cause deep in its report."""
    report = _reworded(str(error), _TYPES)
    lines = [line.strip() for line in report.splitlines()]
    told = [line for line in lines if line and not _NOISE.match(line)]
    specific = [line for line in told if re.match(r"\w+Error: ", line) and "Failed in" not in line]
    causes = specific or [line for line in told if not line.startswith("No implementation")] or told
    cause = _reworded(causes[0], _SENTENCES) if causes else type(error).__name__
    sites = [
        (file, int(line)) for file, line in re.findall(r"During: .* at (.+) \((\d+)\)", report)
    ]
    if location := getattr(error, "loc", None):
        sites.append((location.filename, location.line))
    files = {filename for filename, _ in places}
    for site in (site for site in sites if site[0] in files):
        return located_error(suspects.get(site, cause), *site)
    return suspected(suspects, cause, *places[0])
