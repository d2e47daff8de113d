"""Turns PTX text into the listing that the C++ interpreter decodes.

This file knows syntax only. Every operand becomes a group of slots in a warp's register file:
constants, labels and addresses of variables get slots too, so that instructions see only registers.
A vector `{a, b}`, a pair `a|b` and an address `[base+offset]` are groups of several slots.

The listing is whitespace-separated:

    parameter_bytes local_bytes dynamic_shared_start slot_count instruction_count
    for each slot:         "register", "constant VALUE" or the name of a special register
    for each instruction:  line guard negated opcode operand_count (size slot...)... source text
"""

import math
import re
import struct
from collections import ChainMap
from dataclasses import dataclass

PARAMETER_BYTES = 8  # each parameter has a cell of this size
SHARED_START = 1024  # Hopper reserves the first KiB

_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\b[^\n]*", re.DOTALL | re.MULTILINE)
_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<statement>[^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?)\s*(\S+)\s+)?([\w.:]+)\s*(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"\.(shared|local)\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)\s+([\w$]+)(?:\[(\d*)\])?"
)

Scope = ChainMap[str, "Register | list[str] | int"]


class EmulationError(RuntimeError):
    """A kernel did something invalid, or something that the emulator does not implement."""


class Register:
    """One declaration: a single register, or a numbered family such as `%r<9>`."""


@dataclass(frozen=True)
class Kernel:
    listing: str
    parameter_sizes: list[int]
    static_shared_bytes: int
    threads: int | None


def _literal(text: str) -> int:
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if "." in text:
        return int.from_bytes(struct.pack("<f", float(text)), "little")
    return int(text.rstrip("U"), 0)


def _place_variables(text: str, scope: Scope) -> tuple[int, int]:
    """Assigns addresses. Returns the local bytes and the start of dynamic shared memory."""
    ends = {"local": 0, "shared": SHARED_START}
    variables = [match.groups() for match in _VARIABLE.finditer(text)]
    for space, alignment, bits, name, count in sorted(variables, key=lambda v: v[-1] == ""):
        step = int(alignment or int(bits) // 8)
        scope[name] = address = -(-ends[space] // step) * step
        ends[space] = address + int(bits) // 8 * (1 if count is None else int(count or 0))
    return ends["local"], ends["shared"]


class _Body:
    """The instructions of one kernel, with names resolved to slots."""

    def __init__(self, text: str, start: int, scope: Scope) -> None:
        self.slots: dict[object, int] = {}
        self.slot_kinds: list[str] = []
        self.statements: list[tuple[int, str, Scope]] = []
        outermost = len(scope.maps)
        line = text.count("\n", 0, start) + 1
        label = ""
        while token := _TOKEN.match(text, start):
            line += token[0].count("\n")
            start = token.end()
            if token["brace"]:
                scope = scope.new_child() if token["brace"] == "{" else scope.parents
                if len(scope.maps) == outermost:
                    self.statements.append((line, "ret", scope))
                    return
            elif token["label"]:
                label = token["label"]
                scope[label] = len(self.statements)
            else:
                self._add(line, " ".join(token["statement"].split()), scope, label)
        raise EmulationError(f"PTX line {line}: the kernel has no closing brace")

    def _add(self, line: int, statement: str, scope: Scope, label: str) -> None:
        if declaration := re.match(r"\.reg\s*\.\w+ (.*)", statement):
            for name in declaration[1].replace(" ", "").split(","):
                scope[re.sub(r"<\d+>", "<>", name)] = Register()
        elif statement.startswith(".branchtargets"):
            scope[label] = statement.replace(",", " ").split()[1:]
        elif statement and not statement.startswith((".pragma", ".local", ".shared")):
            if negated := re.search(r", ?(!([%\w$]+))", statement):
                scope["%negated"] = Register()
                self.statements.append((line, f"not.pred %negated, {negated[2]}", scope))
                statement = statement.replace(negated[1], "%negated")
            self.statements.append((line, statement, scope))

    def _slot(self, key: object, kind: str) -> int:
        if key not in self.slots:
            self.slots[key] = len(self.slot_kinds)
            self.slot_kinds.append(kind)
        return self.slots[key]

    def _constant(self, value: int) -> int:
        return self._slot(value, f"constant {value % 2**64}")

    def _resolve(self, name: str, scope: Scope) -> list[int]:
        if name[0].isdigit() or name[0] == "-":
            return [self._constant(_literal(name))]
        family = name.rstrip("0123456789") + "<>"
        found = next((m[key] for m in scope.maps for key in (name, family) if key in m), None)
        if isinstance(found, Register) or name == "_":
            return [self._slot((found, name), "register")]
        if isinstance(found, list):
            return [slot for target in found for slot in self._resolve(target, scope)]
        if found is not None:
            return [self._constant(found)]
        if name.startswith("%"):
            return [self._slot(name, name)]
        raise ValueError(f"unknown name {name}")

    def _operand(self, text: str, scope: Scope) -> list[int]:
        text = text.replace(" ", "")
        if text.startswith("["):
            base, *offsets = text[1:-1].split("+")
            return [*self._resolve(base, scope), self._constant(sum(map(_literal, offsets)))]
        names = re.split("[,|]", text.strip("{}"))
        return [slot for name in names for slot in self._resolve(name, scope)]

    def _encode(self, line: int, statement: str, scope: Scope) -> str:
        try:
            if not (parts := _INSTRUCTION.fullmatch(statement)):
                raise ValueError("not an instruction")
            negated, guard, opcode, rest = parts.groups()
            guard_slot = self._resolve(guard, scope)[0] if guard else -1
            operands = [self._operand(text, scope) for text in _OPERAND.findall(rest)]
        except ValueError as error:
            raise EmulationError(f"PTX line {line}: unsupported `{statement}`: {error}") from None
        groups = " ".join(str(number) for group in operands for number in (len(group), *group))
        source = re.sub(r"\{([^,}]+,)[^}]{60,}\}", r"{\1 ...}", statement)
        return (
            f"{line} {guard_slot} {int(bool(negated))} {opcode} {len(operands)} {groups} {source}"
        )

    def listing(self) -> str:
        instructions = [self._encode(*statement) for statement in self.statements]
        counts = f"{len(self.slot_kinds)} {len(instructions)}"
        return "\n".join([counts, *self.slot_kinds, *instructions])


def parse(ptx: str, entry: str) -> Kernel:
    text = _IGNORED.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
    header = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)([^{{]*)", text)
    if not header:
        raise EmulationError(f"the PTX has no kernel named {entry}")
    parameters = re.findall(r"\.param\s+\.[a-z](\d+)[^,]*?([\w$]+)\s*(?:,|$)", header[1])
    scope: Scope = ChainMap({"WARP_SZ": 32})
    scope.update({name: PARAMETER_BYTES * i for i, (_, name) in enumerate(parameters)})
    local_bytes, dynamic_start = _place_variables(text, scope)
    body = _Body(text, header.end(), scope).listing()
    required = re.search(r"\.reqntid([\d,\s]+)", header[2])
    return Kernel(
        listing=f"{PARAMETER_BYTES * len(parameters)} {local_bytes} {dynamic_start} {body}",
        parameter_sizes=[int(bits) // 8 for bits, _ in parameters],
        static_shared_bytes=dynamic_start - SHARED_START,
        threads=math.prod(map(int, required[1].split(","))) if required else None,
    )
