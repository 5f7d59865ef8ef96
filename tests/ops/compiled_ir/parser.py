"""Reads MLIR's generic form, in which every operation has the same syntax and a line of its own."""

import re
from dataclasses import dataclass, field

_OPERATION = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\((.*?)\)(.*)')


@dataclass
class Block:
    arguments: dict[str, str] = field(default_factory=dict)  # From a name to its type.
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    rest: str  # Its attributes and types.
    blocks: list[Block] = field(default_factory=list)

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.rest)
        assert match, (pattern, self)
        return match[1]

    def integers(self, attribute: str) -> list[int]:
        return list(map(int, re.findall(r"-?\d+", self.find(rf"{attribute} = array<i\d+(.*?)>"))))

    @property
    def result_type(self) -> str:
        return self.rest.rsplit("-> ", 1)[1]

    @property
    def operand_type(self) -> str:
        """Returns the type of the first operand, if that is a scalar."""
        return self.find(r": \((\w+)")


def parse_kernel(text: str) -> Block:
    """Returns the body of the module's kernel."""
    open_operations = [Operation("file", [], [], "", [Block()])]
    for line in map(str.strip, text.strip().splitlines()):
        parent = open_operations[-1]
        if line.startswith("^"):
            assert not parent.blocks[-1].operations, "a region with several blocks"
            parent.blocks[-1].arguments = dict(re.findall(r"(%\w+): ([^%]*?)(?:, (?=%)|\):)", line))
        elif line == "}, {":
            parent.blocks.append(Block())
        elif line.startswith("})"):
            open_operations.pop().rest += line
        else:
            name, count, kind, operands, rest = _OPERATION.fullmatch(line).groups()
            results = [f"{name}#{i}" for i in range(int(count))] if count else [name] * bool(name)
            operation = Operation(kind, results, re.findall(r"%[\w#]+", operands), rest)
            parent.blocks[-1].operations.append(operation)
            if line.endswith("({"):
                operation.blocks.append(Block())
                open_operations.append(operation)
    (module,) = open_operations[0].blocks[0].operations
    (kernel,) = (each for each in module.blocks[0].operations if "hacc.entry" in each.rest)
    return kernel.blocks[0]
