"""The provider of one ONNX Runtime session."""

import ctypes
import warnings
from collections.abc import Mapping

from anygpu import ending
from anygpu.errors import FallbackWarning
from anygpu.onnx.support import CONTROL_FLOW
from anygpu.ort.capi import graphs
from anygpu.ort.capi.api import NAME, VERSION, api, put, words
from anygpu.ort.capi.callbacks import Structures, callback, constant
from anygpu.ort.capi.graphs import Node
from anygpu.ort.capi.termination import ActiveRuns
from anygpu.ort.loader import returns_zero
from anygpu.ort.provider import compiled, memory, partition, whole_run
from anygpu.ort.provider.group import FusedGroup, SearchGroup
from anygpu.ort.provider.options import options_of
from anygpu.ort.provider.weights import Weights
from anygpu.ort.tally import TALLY
from anygpu.runtime.device import choice, opening
from anygpu.runtime.device.device import Device
from anygpu.session.report import Fallback, explain


class _FusionOptions(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint32), ("drop_constant_initializers", ctypes.c_bool))


class ExecutionProvider:
    def __init__(self, given: Mapping[str, str], weights: Weights, is_saved: bool) -> None:
        """If `is_saved`, ONNX Runtime writes a compiled model."""
        self.options, self._weights, self.is_saved = options_of(given), weights, is_saved
        self.failure: Exception | None = None  # ONNX Runtime only logs one while it partitions
        self._nodes = 0  # of the main graph
        self._has_all = False
        self._kind = FusedGroup  # of the groups in the graph that was last offered
        self._no_gpu: str | None = None
        self._taken = 0
        self._declined: list[Fallback] = []
        self._unsaved: dict[tuple[str, ...], Fallback] = {}  # by their outputs
        self._has_run = False
        self._runs = ActiveRuns()
        shaders, priority = self.options.shaders, self.options.priority
        try:
            adapter = choice.choose(self.options.device, opening.wishes((), shaders, priority))
        except choice.NoGpu as reason:
            adapter, self._no_gpu = None, str(reason)
        name = "cpu" if adapter is None else adapter.info.id
        self.device = Device(name, shaders=shaders, priority=priority)
        ending.has_loaded_native_code()

    def claim(self, graph: int) -> list[list[Node]]:
        """ONNX Runtime asks about a node's subgraphs before the graph that has the node."""
        nodes, opsets = graphs.nodes_of(graph), graphs.opsets_of(graph)
        if self.device.info is choice.CPU:  # nobody else can run a compiled model's nodes
            return partition.groups_of(nodes, [*map(compiled.is_ours, nodes)])
        handle = api.get(api.Graph_GetParentNode, graph)
        parent = graphs.node_of(handle) if handle else None
        if parent and partition.can_take(parent, opsets, self._weights):
            return []  # it will come as a part of its node
        if parent and self.is_saved:  # ONNX Runtime cannot save a subgraph with fused nodes
            self._leave(nodes)
            return []
        in_search = parent and (parent.domain, parent.op) not in CONTROL_FLOW
        self._kind = SearchGroup if in_search else FusedGroup
        taken = [partition.can_take(node, opsets, self._weights) for node in nodes]
        if self.is_saved:
            taken = self._savable(nodes, taken)
        if not parent:
            self._nodes = len(nodes) if all(taken) else 0
            left = [x for x, ours in zip(nodes, taken, strict=True) if not ours]
            self._declined = [
                x for node in left for x in partition.fallbacks(node, opsets, self._weights)
            ]
        else:
            self._nodes = 0  # an earlier look at the main graph no longer holds
        return partition.groups_of(nodes, taken)

    def _leave(self, nodes: list[Node]) -> None:
        reason = "it belongs with a subgraph, which we take only once the saved model is loaded"
        for x in nodes:
            self._unsaved[*map(graphs.name_of, x.outputs)] = Fallback(x.name or x.op, x.op, reason)

    def _savable(self, nodes: list[Node], taken: list[bool]) -> list[bool]:
        """ONNX Runtime saves no type for a fused node's result that only a subgraph reads."""
        pairs = list(zip(nodes, taken, strict=True))
        read = {graphs.name_of(x) for node, ours in pairs if not ours for x in node.captured}
        left = [x for x, ours in pairs if ours and read & {*map(graphs.name_of, x.outputs)}]
        self._leave(left)
        handles = {node.handle for node in left}
        return [ours and node.handle not in handles for node, ours in pairs]

    def compile(self, graph: int, fused: int) -> FusedGroup:
        count = api.get(api.Graph_GetNumNodes, graph)
        self._taken, self._has_all = self._taken + count, count == self._nodes
        return self._kind(graph, fused, self.device, self.options, self._runs, self._weights)

    def saved(self, graph: int, fused: int) -> int:
        return compiled.node_for(graph, fused, self._weights.read)

    def start_run(self, options: int) -> None:
        if self.failure is not None:
            raise self.failure
        if not self._has_run:
            self._has_run = True
            self._announce()
        is_terminated = self._runs.start(options)
        if self._has_all:
            whole_run.start(is_terminated)

    def end_run(self) -> None:
        memory.thread.needs_host_blocks = False
        try:
            whole_run.end()
        finally:
            self._runs.end()

    def _announce(self) -> None:
        self._declined += self._unsaved.values()
        TALLY.sessions += 1
        TALLY.devices.add(self.device.info.id)
        TALLY.nodes += self._taken
        TALLY.declined.update(fallback.op for fallback in self._declined)
        if self._no_gpu is not None:
            message = f"{NAME} {'uses the CPU' if self._taken else 'takes no node'}"
            message += f", because there is no GPU: {self._no_gpu}"
        elif self._declined:
            message = f"{NAME}: {explain(self._declined)}"
        else:
            return
        warnings.warn(message, FallbackWarning, stacklevel=1)


def _get_capability(this: int, graph: int, support: int) -> None:
    provider: ExecutionProvider = PROVIDERS[this]
    try:
        groups = provider.claim(graph)
    except Exception as error:
        provider.failure = error
        raise
    fusion = ctypes.byref(_FusionOptions(VERSION, not provider.is_saved))
    for group in groups:
        handles = (ctypes.c_size_t * len(group))(*(node.handle for node in group))
        api.check(api.EpGraphSupportInfo_AddNodesToFuse(support, handles, len(group), fusion))


def _compile(this: int, subgraphs: int, fused: int, count: int, infos: int, contexts: int) -> None:
    provider: ExecutionProvider = PROVIDERS[this]
    pairs = list(zip(words(subgraphs, count), words(fused, count), strict=True))
    groups = [provider.compile(*pair) for pair in pairs]
    for number, pair in enumerate(pairs if provider.is_saved else ()):
        put(contexts, provider.saved(*pair), number)
    for number, group in enumerate(groups):
        put(infos, GROUPS.new(group), number)


def _release_groups(this: int, infos: int, count: int) -> None:
    for info in words(infos, count):
        GROUPS.release(info)


GROUPS: Structures = Structures(
    "OrtNodeComputeInfo",
    lambda: {
        "CreateState": returns_zero(),
        "Compute": callback(lambda this, state, context: GROUPS[this].compute(context)),
        "ReleaseState": returns_zero(),
    },
)
PROVIDERS: Structures = Structures(
    "OrtEp",
    lambda: {
        "GetName": constant(NAME),
        "GetCapability": callback(_get_capability),
        "Compile": callback(_compile),
        "ReleaseNodeComputeInfos": callback(_release_groups, has_status=False),
        "OnRunStart": callback(lambda this, options: PROVIDERS[this].start_run(options)),
        "OnRunEnd": callback(lambda this, options, synchronise: PROVIDERS[this].end_run()),
    },
)
