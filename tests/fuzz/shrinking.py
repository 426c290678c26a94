"""Makes a program smaller for as long as it still goes wrong."""

import re
from dataclasses import replace

from fuzz.data import FINE

_CLAUSES = ("else:", "except Exception:")


def _indent(line):
    return len(line) - len(line.lstrip())


def _end_of(lines, start):
    """Of the statement that starts there, with its blocks."""
    depth = _indent(lines[start])
    later = (i for i in range(start + 1, len(lines)) if _indent(lines[i]) <= depth)
    return next(later, len(lines))


def _needed(program):
    """Without the statements that mention nothing that the outputs follow from."""
    lines, live, kept = program.lines, set(program.outputs), []
    starts = [i for i, line in enumerate(lines) if not _indent(line) and line not in _CLAUSES]
    for start, end in reversed([*zip(starts, [*starts[1:], len(lines)], strict=False)]):
        defined = re.match(r"(\w+) = ", lines[start])
        if not defined or defined[1] in live:
            kept[:0] = lines[start:end]
            live.update(re.findall(r"\w+", " ".join(lines[start:end])))
    return replace(program, lines=tuple(kept))


def _as_argument(program, name):
    """With an argument of the same type in the place of a variable."""
    argument, spec = f"x{name}", program.given[name]
    spec = spec._replace(is_wild=program.is_wild and spec.dtype.startswith("float"))
    defines = [i for i, line in enumerate(program.lines) if line.startswith(f"{name} = ")]
    lines = [f"{name} = {argument}" if i in defines else x for i, x in enumerate(program.lines)]
    given = program.given | {argument: spec}
    return replace(program, lines=tuple(lines), given=given)


def _smaller(program):
    lines = program.lines
    variables = [name for name in program.names("v") if name in program.given]
    yield replace(program, is_optimised=False)
    if len(program.calls) > 1:
        yield from (replace(program, calls=(call,)) for call in program.calls)
    for name in variables:
        # None is left if the only reader is in an arm that is not taken.
        writes = [i for i, line in enumerate(lines) if re.match(rf"\s*{name}\b", line)]
        if writes and program.outputs != (name,):
            after = range(writes[-1] + 1, len(lines))
            end = next((i for i in after if not _indent(lines[i])), None)
            yield replace(program, outputs=(name,), lines=lines[:end])
    yield from (_as_argument(program, name) for name in reversed(variables))
    for start in range(len(lines)):
        end = _end_of(lines, start)
        yield replace(program, lines=lines[:start] + lines[end:])
        if end > start + 1:
            body = tuple(line[4:] for line in lines[start + 1 : end])
            yield replace(program, lines=lines[:start] + body + lines[end:])
            if lines[start].strip() == "try:" and end < len(lines):
                yield replace(program, lines=lines[:start] + body + lines[_end_of(lines, end) :])
    if program.mode != "infer":
        yield replace(program, mode="infer", optimizer="")
    yield replace(program, has_small_limits=False)
    yield replace(program, cpu="")
    yield replace(program, left_out="")
    for name in program.names("x") + program.names("w"):
        if (given := program.given[name]).pattern != FINE:
            yield replace(program, given=program.given | {name: given._replace(pattern="")})
    tame = {
        name: spec._replace(is_wild=False, is_turned=False) for name, spec in program.given.items()
    }
    yield replace(program, given=tame)


def shrunk(program, goes_wrong):
    tried = {program.script()}

    def is_new(candidate):
        is_known = candidate.script() in tried
        tried.add(candidate.script())
        return not is_known

    while True:
        candidates = filter(is_new, map(_needed, _smaller(program)))
        if (found := next(filter(goes_wrong, candidates), None)) is None:
            return program
        program = found
