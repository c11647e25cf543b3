"""Prints a program as the structures of anygpu_module.h."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.compiler.weights import is_public
from anygpu.export import declarations, literals, pictures
from anygpu.export.compiling import Compiled
from anygpu.export.device_tests import Run, Test
from anygpu.export.explore import Traced, stages_in
from anygpu.export.functions import FunctionPrinter, Needs, key_of, message
from anygpu.export.literals import NONE, Source
from anygpu.export.points import Axis
from anygpu.export.program import LARGEST_SIZE, Port, Program
from anygpu.export.shaders import Compiler
from anygpu.export.weights import WeightsFile
from anygpu.ir.dtypes import Array
from anygpu.ir.sizes import Size
from anygpu.module.module import Block, Key, Known, Loop, Rename, Scan, Stage
from anygpu.ops.known import LARGEST
from anygpu.runtime.gpu_program import SMALL_INPUT

# The runtime knows the numbers of the values of a picture's `repitch`.
_PITCHED: dict[Key, int] = {"source": 0, "width": 1, "result": 2}


def _elements(array: Array) -> list[int]:
    """As `agpu_element` reads them."""
    return [*map(int, np.ascontiguousarray(array).view(f"i{array.itemsize}").flat)]


def _symbols(stage: Stage) -> dict[str, int]:
    sizes = (x for each in stage.signature.inputs.values() for x in each.shape)
    names = (*sizes, *(x for known in stage.known for x in known.symbols.values()), stage.seed)
    return {name: n for n, name in enumerate(dict.fromkeys(x for x in names if isinstance(x, str)))}


def _range(size: Size) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    return (
        (size.low, size.high) if isinstance(size, Axis) and size.is_declared else (0, LARGEST_SIZE)
    )


class _Blocks:
    """Prints blocks whose values are numbered together."""

    def __init__(
        self,
        source: Source,
        functions: FunctionPrinter,
        stages: Mapping[Stage, Traced],
        values: dict[Key, int],
    ) -> None:
        self._source, self._functions, self._stages = source, functions, stages
        self._numbers = {stage: number for number, stage in enumerate(stages)}
        self.values, self.constants = values, dict[int, None]()
        self.own: dict[Stage, str] = {}  # the functions of stages that only one profile has
        self.results: Sequence[Key] = ()  # of the model
        self.inputs: set[Key] = set()  # of the model, which stay for another attempt

    def value(self, key: Key | None) -> int | str:
        first = len(_PITCHED)
        return NONE if key is None else self.values.setdefault(key, first + len(self.values))

    def _listed(self, keys: Iterable[Key]) -> Any:
        return self._source.indices(map(self.value, keys))

    def _operand(self, key: Key, item_size: int, shape: Iterable[int], **more: Any) -> Any:
        return {
            "value": self.value(key),
            "item_size": item_size,
            "shape": self._source.numbers(shape),
            **more,
        }

    def _known(self, known: Known, symbols: Mapping[str, int]) -> Any:
        array = known.example.array()
        bound = (
            symbols[known.symbols[at]] if at in known.symbols else NONE for at in range(array.size)
        )
        elements = self._source.numbers(_elements(array))
        return self._operand(
            known.key,
            array.itemsize,
            array.shape,
            elements=elements,
            symbols=self._source.indices(bound),
        )

    def _constant(self, key: Key, array: Array, is_private: bool) -> Any:
        is_private = is_private and not is_public(array)
        self.constants[weight := self._functions.constant(array, is_private)] = None
        elements = self._source.numbers(
            _elements(array) if array.size <= LARGEST and not is_private else ()
        )
        return self._operand(key, array.itemsize, array.shape, weight=weight, elements=elements)

    def _loop(self, loop: Loop | Scan) -> Any:
        skipped, results = (
            (2, loop.body.results[1:]) if isinstance(loop, Loop) else (0, loop.body.results)
        )
        unused = ((f"unused {len(self.values)}", n) for n in itertools.count())
        outputs: list[Key] = [
            *itertools.islice(itertools.chain(loop.outputs, unused), len(results))
        ]
        inputs, arguments, states = (
            [x for x in loop.inputs[skipped:] if x],
            loop.arguments[skipped:],
            loop.states,
        )
        stacked = []
        for x, whole, part in zip(loop.stacked, outputs[states:], results[states:], strict=True):
            assert x.empty.dtype is not None
            stacked.append(
                (
                    self._operand(whole, x.empty.dtype.itemsize, x.empty.shape),
                    self.value(part),
                    x.axis,
                    x.is_reversed,
                )
            )
        keys: list[Key | None] = [None] * 5
        scanned = []
        if isinstance(loop, Loop):
            keys = [*[*loop.inputs, None, None][:2], *loop.arguments[:2], loop.body.results[0]]
        else:
            for whole, part, *how in zip(
                inputs[states:], arguments[states:], loop.axes, loop.backwards, strict=True
            ):
                scanned.append(({"value": self.value(whole)}, self.value(part), *how))
        names = "limit", "condition", "counter", "going_in", "going_out"
        return {
            "node": message(loop.node),
            "body": self.block(loop.body),
            **dict(zip(names, map(self.value, keys), strict=True)),
            "is_counted": isinstance(loop, Loop) and loop.is_counted,
            "initial": self._listed(inputs[:states]),
            "arguments": self._listed(arguments[:states]),
            "results": self._listed(results[:states]),
            "final": self._listed(outputs[:states]),
            "scanned": self._source.array("agpu_sliced", scanned),
            "stacked": self._source.array("agpu_sliced", stacked),
        }

    def _step(self, step: object) -> Any:
        if isinstance(step, Rename):
            return {"initial": self._listed([step.source]), "final": self._listed([step.target])}
        assert isinstance(step, Loop | Scan)
        return self._loop(step)

    def _stage(self, stage: Stage, rest: str, is_outermost: bool) -> Any:
        source, signature, symbols, traced = (
            self._source,
            stage.signature,
            _symbols(stage),
            self._stages[stage],
        )
        guards, places = self._functions.sizes.sizes(
            signature.guards.sizes, symbols, signature.guards.tests
        )
        is_last = is_outermost and not (stage.rest or stage.steps)

        def result(key: Key) -> int | str:
            return self.results.index(key) if is_last and key in self.results else NONE

        inputs = (
            self._operand(
                stage.inputs[name],
                x.dtype.itemsize,
                (~symbols[n] if isinstance(n, str) else n for n in x.shape),
            )
            for name, x in signature.inputs.items()
        )
        outputs = (
            self._operand(
                key := stage.outputs[name],
                x.dtype.itemsize,
                (places[n] for n in x.shape),
                result=result(key),
            )
            for name, x in signature.outputs.items()
        )
        constants = (
            self._constant(key, x, stage not in self.own) for key, x in traced.constants.items()
        )
        refusals = (
            message(x) if n in signature.refusals else "NULL"
            for n, x in enumerate(signature.messages)
        )
        return {
            "number": self._numbers[stage],
            "function": self.own.get(stage, "NULL"),
            "symbols": len(symbols),
            "seed": symbols[stage.seed] if stage.seed else NONE,
            "inputs": source.array("agpu_operand", inputs),
            "known": source.array("agpu_operand", (self._known(x, symbols) for x in stage.known)),
            "outputs": source.array("agpu_operand", outputs),
            "constants": source.array("agpu_operand", constants),
            "guards": guards,
            "refusals": source.array("char *const", refusals),
            "steps": source.array("agpu_step", map(self._step, stage.steps)),
            "dead": self._listed(x for x in traced.dead if is_outermost and x not in self.inputs),
            "rest": rest,
        }

    def block(self, block: Block, is_outermost: bool = False) -> str:
        """C needs the rest of a stage before the stage, and a chain of them may be long."""
        blocks, printed = [block], dict[Block | None, str]({None: "NULL"})
        for each in blocks:
            blocks += [stage.rest for stage in each.stages if stage.rest]
        for each in reversed(blocks):
            stages = [self._stage(x, printed[x.rest], is_outermost) for x in each.stages]
            known = self._listed(dict.fromkeys(x.key for stage in each.stages for x in stage.known))
            printed[each] = self._source.pointer(
                "agpu_block", (known, self._source.array("agpu_stage", stages))
            )
        return printed[block]


class _Printer:
    def __init__(self, program: Program, compiler: Compiler) -> None:
        self._program, self.source = program, Source()
        self.functions = FunctionPrinter(self.source, compiler)
        self._blocks = _Blocks(self.source, self.functions, program.stages, {})
        self._blocks.results, self._blocks.inputs = (
            program.block.results,
            {x.key for x in program.inputs},
        )
        self._values = 0  # that a test has

    def _port(self, port: Port) -> Any:
        low, high = zip(*map(_range, port.shape), strict=True) if port.shape else ((0,), (0,))
        picture = port.picture and pictures.name_of(port.picture)
        texts = map(literals.string, (port.name, port.dtype.name, picture))
        pitched = _Blocks(self.source, self.functions, self._program.stages, dict(_PITCHED))
        return {
            "info": (
                *texts,
                port.dtype.itemsize,
                -1 if port.shape is None else len(port.shape),
                low,
                high,
            ),
            "value": self._blocks.value(port.key),
            "carried": NONE if port.carried is None else port.carried,
            "dxgi_format": port.picture.dxgi if port.picture else 0,
            "repitch": pitched.block(port.repitch) if port.repitch else "NULL",
        }

    def _run(self, run: Run, needs: Needs, values: dict[Key, int]) -> str:
        (stage,) = stages_in(run.block)
        blocks = _Blocks(self.source, self.functions, {stage: run.traced}, values)
        blocks.own[stage] = self.functions.function(run.planned, _symbols(stage), needs)
        printed = blocks.block(run.block)
        needs.weights |= blocks.constants
        self._values = max(self._values, len(values))
        return printed

    def _test(self, test: Test, needs: Needs) -> Any:
        values: dict[Key, int] = {}
        runs = [self._run(run, needs, values) if run else "NULL" for run in (test.run, test.rival)]
        expected = (
            (values[x.output], x.stride, self.functions.blob(x.bounds.tobytes()))
            for x in test.expected
        )
        return message(test.name), *runs, self.source.array("agpu_expected", expected)

    def _profile(self, compiled: Compiled) -> Any:
        profile, device, source = compiled.profile, compiled.needs, self.source
        needs, tested = Needs(profile.shader_model), Needs(profile.shader_model)
        functions = [
            self.functions.function(compiled.stages[x], _symbols(x), needs)
            if x in compiled.stages
            else "NULL"
            for x in self._program.stages
        ]
        tests = source.array("agpu_test", [self._test(test, tested) for test in compiled.tests])
        shaders, known = tested.shaders | tested.packer_shaders, [*self.functions.shaders]
        return {
            "name": literals.string(profile.name),
            "key": key_of(profile.name, [str(known[number]).split(",")[0] for number in shaders]),
            "api": "AGPU_D3D12" if profile.shader_model else "AGPU_VULKAN",
            "features": declarations.bits(device.features),
            **{
                x: getattr(device, x) for x in ("threads", "shared_memory", "subgroup", "registers")
            },
            "cores": profile.least_cores,
            "is_wide": compiled.is_wide,
            "matrices": source.array("agpu_matrix", map(declarations.matrix, device.matrix_shapes)),
            "functions": source.array("agpu_function *const", functions),
            "weights": source.indices(needs.weights | self._blocks.constants),
            "packer_shaders": source.indices(needs.packer_shaders),
            "test_weights": source.indices(tested.weights),
            "test_shaders": source.indices(shaders),
            "tests": tests,
        }

    def model(self, name: str, compiled: Sequence[Compiled]) -> Any:
        program, source, functions = self._program, self.source, self.functions
        inputs, outputs = (
            source.array("agpu_port", map(self._port, x)) for x in (program.inputs, program.outputs)
        )
        block = self._blocks.block(program.block, is_outermost=True)
        profiles = source.array("agpu_profile", [*map(self._profile, compiled)])
        return {
            "name": literals.string(name),
            "identity": tuple(f"{x}u" for x in functions.file.identity),
            "file_size": functions.file.size,
            "small_input": f"{SMALL_INPUT * program.is_fp16}f",
            "values": len(_PITCHED) + max(len(self._blocks.values), self._values),
            "most_places": functions.sizes.most_places,
            "most_arguments": functions.most_arguments,
            "inputs": inputs,
            "outputs": outputs,
            "block": block,
            "profiles": profiles,
            "shaders": source.array("agpu_shader", functions.shaders),
            "sources": source.array("agpu_source", functions.sources),
            "weights": source.array("agpu_weight", functions.weights),
            "scalar_functions": functions.sizes.functions(),
        }


def printed(
    name: str, program: Program, compiled: Sequence[Compiled], compiler: Compiler
) -> tuple[str, WeightsFile]:
    """The definitions of NAME.c, and the weights."""
    printer = _Printer(program, compiler)
    model = literals.item(printer.model(name, compiled))
    last = literals.wrapped(f"const anygpu_model {name}_model = {model};")
    return "\n".join([*printer.source.definitions, last, ""]), printer.functions.file
