"""The module and the line behind a line of the code that Inductor generated.

Dynamo's graph stays alive and knows both for each of its nodes. Above each kernel's call, Inductor names the nodes in
a comment. So nothing has to be switched on before compiling, and a cached compilation serves as well as a fresh one.
"""

import linecache
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from traceattn.recorder.attribution.backward_graph import Node, family_of, forward_nodes_of, statement_of
from traceattn.recorder.attribution.files import Line, Owner, owner_and_name
from traceattn.recorder.attribution.module_calls import ModuleCalls
from traceattn.recorder.attribution.spots import GraphName, Spot

_SOURCE_NODES = re.compile(r"\s*# .*Source Nodes: \[(.*?)\]")
# Of the lines that follow a comment, these call its kernel. The others prepare, or belong to a kernel without one.
_KERNEL_CALL = re.compile(r"extern_kernels\.|torch\.ops\.|\baten\.|\.run\(")
_FUSED_KERNEL = re.compile(r"\btriton_(poi|per|red|for)")
_STACK_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_STATEMENT = re.compile(r'File ".+", line \d+, in (.+)\n *(.*)')
_ATTRIBUTE = re.compile(r"\w+")
MOST_LINES_AFTER_COMMENT = 12  # a kernel's call may first work out its sizes and find its stream


@dataclass(frozen=True)
class _Graph:
    """One of dynamo's graphs."""

    nodes: list[Node]
    by_name: dict[str, int]
    details: list[dict[str, Any]]  # each node's `meta`


class CompiledCode:
    def __init__(self, modules: ModuleCalls, live_objects: list[Any]) -> None:
        self._modules = modules
        self._live_objects = live_objects
        self._graphs: dict[str, list[_Graph]] = {}
        self._backward_nodes: dict[tuple[int, str], dict[str, list[int]]] = {}

    def resolve(self, spot: Spot) -> Spot:
        """The spot in the model's own code, or else that from which the compiled code was called."""
        generated = spot.generated
        caller = generated.forward if generated and generated.forward else spot
        if not generated or not caller.generated or not (graph := self._graph(caller.generated.graph)):
            return spot._replace(generated=None)
        call = linecache.getline(generated.file, generated.number)
        names = _nodes_in_comment(generated.file, generated.number) if _KERNEL_CALL.search(call) else []
        backward = self._backward(graph, caller.generated.file, generated.file) if generated.forward else {}
        # A backward kernel also lists the forward nodes that it computes again.
        members = [backward[name] for name in names if name in backward] or [
            [graph.by_name[name]] for name in names if name in graph.by_name
        ]
        if not _FUSED_KERNEL.search(call):
            members = members[-1:]  # The op itself comes last, after the views of its inputs.
        elif others := [nodes for nodes in members if nodes and not graph.nodes[nodes[0]].family]:
            members = others  # A matmul or a convolution beside them adds only a view or a cast.
        spots = [self._spot_of(graph, nodes, caller) for nodes in members if nodes]
        return _commonest(spots) if spots else caller._replace(generated=None)

    def _spot_of(self, graph: _Graph, nodes: list[int], caller: Spot) -> Spot:
        """The nodes are all on one line."""
        spot = Spot(self._modules.around_all(self._module_of(graph.details[node], caller.module) for node in nodes))
        spot = spot._replace(user=caller.user, library=caller.library)
        for filename, number in _STACK_FRAME.findall(graph.details[nodes[0]].get("stack_trace") or ""):
            owner, file = owner_and_name(filename)
            if owner == Owner.USER:
                spot = Spot(spot.module, Line(file, int(number)))
            elif owner == Owner.LIBRARY:
                spot = spot._replace(library=Line(file, int(number)))
        return spot

    def _module_of(self, details: dict[str, Any], outer: int) -> int:
        entry = outer
        for key, (source, kind) in (details.get("nn_module_stack") or {}).items():
            # Layers compiled one by one share a graph that has the ids of the first, so the path is tried first.
            module = _follow(self._modules.instances[outer], source) if outer >= 0 else None
            if type(module) is not kind:
                module = self._modules_by_id.get(key.partition("@")[0])
            if module is not None:
                entry = self._modules.enter(entry, module)
        return entry

    @cached_property
    def _modules_by_id(self) -> dict[str, torch.nn.Module]:
        return {str(id(one)): one for one in self._live_objects if issubclass(type(one), torch.nn.Module)}

    @cached_property
    def _graph_texts(self) -> dict[str, str]:
        """The graph that Inductor compiled, as text, by the name of the file that it wrote."""
        found = (one for one in self._live_objects if type(one).__name__ == "CompiledFxGraph")
        return {one.cache_key: getattr(one, "inductor_post_grad_graph_str", None) or "" for one in found}

    def _graph(self, wanted: GraphName | None) -> _Graph | None:
        if wanted is None:
            return None
        if wanted.name not in self._graphs:
            modules = (one for one in self._modules_by_id.values() if isinstance(one, torch.fx.GraphModule))
            self._graphs[wanted.name] = [
                _read_graph(one) for one in modules if one.meta.get("backend_id") == wanted.name
            ]
        graphs = [graph for graph in self._graphs[wanted.name] if graph.nodes]
        whole = max(graphs, key=lambda graph: len(graph.nodes), default=None)
        if whole is None or wanted.pieces == 1:
            return whole
        # A piece has the name of the whole graph, and shares the example values of its nodes.
        position = {id(details.get("example_value")): at for at, details in enumerate(whole.details)}
        by_start = {
            position.get(id(one.details[0].get("example_value")), -1): one for one in graphs if one is not whole
        }
        return (
            by_start[sorted(by_start)[wanted.piece]] if len(by_start) == wanted.pieces and -1 not in by_start else None
        )

    def _backward(self, graph: _Graph, forward_file: str, file: str) -> dict[str, list[int]]:
        if (id(graph), file) not in self._backward_nodes:
            texts = [self._graph_texts.get(Path(one).stem, "") for one in (forward_file, file)]
            self._backward_nodes[id(graph), file] = forward_nodes_of(graph.nodes, *texts)
        return self._backward_nodes[id(graph), file]


def _read_graph(module: Any) -> _Graph:
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    if any("original_aten" in call.meta for call in calls):  # AOTAutograd's graphs can inherit the name.
        calls = []
    nodes = []
    for call in calls:
        stack = call.meta.get("stack_trace") or ""
        frames, statements = _STACK_FRAME.findall(stack), _STATEMENT.findall(stack)
        line = ":".join(frames[-1]) if frames else None
        family = family_of(getattr(call.target, "__name__", str(call.target)))
        nodes.append(Node(call.name, line, family, statement_of(*statements[-1]) if statements else None))
    return _Graph(nodes, {call.name: at for at, call in enumerate(calls)}, [call.meta for call in calls])


def _nodes_in_comment(file: str, number: int) -> list[str]:
    for above in range(number - 1, number - MOST_LINES_AFTER_COMMENT, -1):
        text = linecache.getline(file, above)
        if comment := _SOURCE_NODES.match(text):
            return comment[1].split(", ")
        if _KERNEL_CALL.search(text) and not text.lstrip().startswith(("#", "assert")):
            break
    return []


def _follow(module: Any, source: str) -> Any:
    """The module at a source such as `L['self'].layers[0].mlp`, if that starts at `module`."""
    for name in [name for name in _ATTRIBUTE.findall(source) if name not in ("_modules", "getattr")][2:]:
        module = getattr(module, "_modules", {}).get(name)
    return module


def _commonest(spots: list[Spot]) -> Spot:
    """A fused kernel goes to the module that gave it the most ops, and of equals to the last."""
    module = Counter(spot.module for spot in reversed(spots)).most_common(1)[0][0]
    return Counter(spot for spot in reversed(spots) if spot.module == module).most_common(1)[0][0]
