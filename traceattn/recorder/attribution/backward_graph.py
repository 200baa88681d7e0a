"""Which forward node each node of a compiled backward graph belongs to.

Inductor keeps that graph only as text, in which a node has the line of its forward op but no module. One line serves
all the layers, so the layer comes from the order: matmuls, convolutions and attention run in reverse, and the other
nodes lie between them.
"""

import re
from collections import defaultdict
from typing import NamedTuple

_LINE = re.compile(r"\s*# (?:.*)File: (.+?:\d+) in (.*)|\s*# No stacktrace")
_NODE = re.compile(r"\s*(\w+)(?:: .*?)? = (?:torch\.ops\.\w+\.(\w+))?")
_FAMILIES = {
    "matmul": re.compile(r"linear|matmul|einsum|(b?add)?b?mm"),
    "convolution": re.compile(r"conv(_transpose)?\dd|convolution(_backward)?"),
    "attention": re.compile(r"_?scaled_dot_product_\w*attention\w*"),
}
MOST_GRADIENTS = 2  # of one matmul: one for its input and one for its weight
# The first layer's input needs no gradient, so each of its projections (at most Q, K and V) lacks one.
MOST_MISSING_GRADIENTS = 3


class Node(NamedTuple):
    name: str
    line: str | None  # the innermost, with the file's whole path
    family: str | None
    statement: str | None = None  # what stands on that line, as `statement_of` gives it


def statement_of(function: str, code: str) -> str:
    """As the text of a graph has it."""
    return f"{function}, code: {code}".strip()


def family_of(op: str) -> str | None:
    return next((family for family, pattern in _FAMILIES.items() if pattern.fullmatch(op)), None)


def forward_nodes_of(forward: list[Node], forward_text: str, backward_text: str) -> dict[str, list[int]]:
    """By a backward node's name, the positions in `forward` of the nodes to which it may belong."""
    recomputed = {node.name for node in _read_nodes(forward_text)}
    backward = [node for node in _read_nodes(backward_text) if node.name not in recomputed]
    line_now = _lines_now(forward, backward)
    backward = [node._replace(line=line_now.get(node.line)) for node in backward]
    on_line = defaultdict(list)
    for position, node in enumerate(forward):
        on_line[node.line].append(position)
    anchors = _anchors(forward, backward, on_line)

    found = {}
    following = sorted(anchors, reverse=True)
    latest = len(forward)
    for at, node in enumerate(backward):
        if at in anchors:
            latest = anchors[following.pop()]
            found[node.name] = [latest]
            continue
        earliest, last = sorted((anchors[following[-1]] if following else 0, latest))
        near = [position for position in on_line[node.line] if earliest <= position <= last] if node.line else []
        found[node.name] = [position for position in near if forward[position].family == node.family] or near
    return found


def _lines_now(forward: list[Node], backward: list[Node]) -> dict[str | None, str]:
    """Where each line of the backward graph's text is today.

    Text from the disk cache has the lines of whichever script first compiled that graph. The file may have been moved
    or edited since, so a line is known by what stands on it.
    """
    now, then = _lines_by_statement(forward), _lines_by_statement(backward)
    found: dict[str | None, str] = {}
    for statement, lines in then.items():
        if len(lines) == len(now[statement]):
            found.update(zip(lines, now[statement], strict=True))
        elif set(lines) <= set(now[statement]):
            found.update(zip(lines, lines, strict=True))
    # A line that was itself reworded is known if it is the only one of its family that is left on either side.
    for family in _FAMILIES:
        old = {node.line for node in backward if node.line and node.family == family} - set(found)
        new = {node.line for node in forward if node.line and node.family == family} - set(found.values())
        if len(old) == len(new) == 1:
            found[old.pop()] = new.pop()
    return found


def _lines_by_statement(nodes: list[Node]) -> defaultdict[str | None, list[str]]:
    """Each statement's lines, in the order of the file."""
    statement_at = {node.line: node.statement for node in nodes if node.line}
    lines = defaultdict(list)
    for line in sorted(statement_at, key=_file_and_number):
        lines[statement_at[line]].append(line)
    return lines


def _file_and_number(line: str) -> tuple[str, int]:
    file, _, number = line.rpartition(":")
    return file, int(number)


def _anchors(forward: list[Node], backward: list[Node], on_line: dict[str | None, list[int]]) -> dict[int, int]:
    """Pairs the heavy ops of one line in reverse order, where their numbers leave no doubt."""
    heavy = defaultdict(list)
    for at, node in enumerate(backward):
        if node.family:
            heavy[node.line, node.family].append(at)
    anchors: dict[int, int] = {}
    for (line, family), gradients in heavy.items():
        origins = [position for position in reversed(on_line[line]) if forward[position].family == family]
        each = -(-len(gradients) // len(origins)) if origins else 0
        missing = each * len(origins) - len(gradients)
        if 0 < each <= MOST_GRADIENTS and missing <= min(MOST_MISSING_GRADIENTS, len(origins) // 2):
            anchors |= {at: origins[nth // each] for nth, at in enumerate(gradients)}
    return anchors


def _read_nodes(text: str) -> list[Node]:
    nodes, line, statement = [], None, None
    for row in text.splitlines():
        if comment := _LINE.match(row):
            line, statement = comment[1], comment[2] and comment[2].strip()
        elif node := _NODE.match(row):
            nodes.append(Node(node[1], line, family_of(node[2] or ""), statement))
    return nodes
