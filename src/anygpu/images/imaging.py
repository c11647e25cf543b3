"""Runs a model with pictures at either end."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from anygpu import files
from anygpu.activity import Progress
from anygpu.errors import InputError, OutOfMemoryError, TooLarge
from anygpu.images import delivery, tiling
from anygpu.images.convention import Metadata, Scope, looks_like_images
from anygpu.images.format import ImageFormat
from anygpu.images.inputs import Feeder, ImageInput, Pictures
from anygpu.images.jobs import Data, Executor, Job, Log
from anygpu.images.outlet import Packing
from anygpu.images.outputs import ImageOutput
from anygpu.images.picture import Picture
from anygpu.images.placement import Placement, place
from anygpu.images.tiling import Grid, Planes
from anygpu.images.video import PACKED
from anygpu.module.interface import Interface, TensorInfo
from anygpu.onnx.fields import Field
from anygpu.onnx.loading import LoadedModel
from anygpu.runtime.memory.tensor import as_array

Formats = ImageFormat | Mapping[str, ImageFormat] | None

_MOST_STRAY = 0.01  # of an output's values


def _by_name(model: Interface, formats: Formats) -> Mapping[str, ImageFormat]:
    if formats is None or isinstance(formats, ImageFormat):
        return {}
    if not isinstance(formats, Mapping) or not all(
        isinstance(x, ImageFormat) for x in formats.values()
    ):
        raise InputError(f"images is an ImageFormat, or a dict of them by name, not {formats!r}")
    names = [*model.required, *(info.name for info in model.outputs)]
    if unknown := [name for name in formats if name not in names]:
        raise InputError(f"images names {unknown[0]!r}, but the model has only {names}")
    return formats


class Imaging:
    def __init__(
        self,
        model: LoadedModel,
        formats: Formats,
        of_outputs: ImageFormat | None,
        custom: Collection[tuple[str, str]],
    ) -> None:
        if not isinstance(of_outputs, ImageFormat | None):
            raise InputError(f"output_images is an ImageFormat, not {of_outputs!r}")
        self._model, self._custom = model, custom
        interface = model.interface
        named, metadata = _by_name(interface, formats), Metadata(interface.metadata)
        shared = formats if isinstance(formats, ImageFormat) else None
        self._named = named
        self.inputs = {
            name: ImageInput(info, named.get(name, shared), metadata)
            for name, info in interface.inputs.items()
        }
        for each in self.inputs.values():
            if each.info.name in named:
                _ = each.feeder  # so that a format that does not fit is refused now
        # Weights that are listed as inputs, and lists of boxes, can have a picture's shape too.
        layouts = [axes for name in interface.required if (axes := self.inputs[name].axes)]
        last = bool(layouts) and max(layouts, key=lambda axes: axes.batched).channels_last
        self.outputs: dict[Any, ImageOutput] = {}
        for info in interface.outputs:
            format = named.get(info.name, of_outputs or shared or ImageFormat())
            scope: Scope = "tensor" if info.name in named else "outputs" if of_outputs else "model"
            self.outputs[info.name] = ImageOutput(model, info, format, scope, metadata, last)

    def follow(self, name: str, start: Field) -> list[Field | None] | None:
        from anygpu.onnx.locality import fields_of

        graph = self._model.parsed().ir.graph
        return fields_of(
            graph, next(x for x in graph.inputs if x.name == name), start, self._custom
        )

    def described(self, info: TensorInfo) -> TensorInfo:
        is_image = info.name in self._named or looks_like_images(info.dtype, info.shape)
        return replace(info, kind="image") if is_image and info.kind == "tensor" else info

    def run(self, executor: Executor, job: Job, destinations: Mapping[str, Any], log: Log) -> Data:
        """The data may have `Pictures`. Outputs that have `destinations` go there as pictures."""
        if not destinations and Pictures not in map(type, job.data.values()):
            return executor.run(job, log)
        packings = {
            key: delivery.packing_for(self.outputs[key].what, destination)
            for key, destination in destinations.items()
        }
        run = _Run(self, executor, job, packings, log)
        if paths := [path for x in destinations.values() for path in delivery.paths_in(x)]:
            read = {x.file for pictures in run.pictures.values() for x in pictures.items if x.file}
            files.check_overwrites(paths, [*self._model.files.paths.values(), *read])
        results = run.all()
        listed = any(pictures.listed for pictures in run.pictures.values())
        profiles = (
            [] if run.only is None else [x.colour_profile for x in run.pictures[run.only].items]
        )
        for key, destination in destinations.items():
            what, warn = self.outputs[key].what, log.assumptions.append
            results[key] = delivery.deliver(what, results[key], destination, profiles, listed, warn)
        return results

    def converted(self, executor: Executor, job: Job, log: Log) -> Job:
        """The job with conversions in place of its pictures."""
        return _Run(self, executor, job, {}, log).together()[0]


class _Run:
    def __init__(
        self,
        imaging: Imaging,
        executor: Executor,
        job: Job,
        packings: Mapping[str, Packing],
        log: Log,
    ) -> None:
        self._inputs, self._outputs, self._executor = imaging.inputs, imaging.outputs, executor
        self._follow = imaging.follow
        self._job, self._packings, self._log = job, packings, log
        self._progress = log.progress or Progress()
        self.pictures = {f"{key}": x for key, x in job.data.items() if isinstance(x, Pictures)}
        self.only = next(iter(self.pictures)) if len(self.pictures) == 1 else None
        self._others = {key: x for key, x in job.data.items() if key not in self.pictures}

    def all(self) -> Data:
        """An output that is a picture comes as a list of planes for each picture."""
        key = self.only
        if key is None or self._job.carried:
            return self._once(*self.together())
        items, convention = self.pictures[key].items, self._inputs[key].feeder.convention
        if len(items) == 1:
            return self._in_turn(key, items)[0]

        # Other inputs could not be split to go with each picture.
        alone = not self._others
        sizes = {place(picture.size, convention).input_size for picture in items}
        apart = alone and (convention.axes.batch == 1 or len(sizes) > 1)
        if not apart and convention.format.fit != "tile":
            try:
                return self._once(*self.together())
            except (TooLarge, OutOfMemoryError):
                is_fixed = not alone or isinstance(convention.axes.batch, int)
                if is_fixed or self._follow(key, Field(4, 0)) is None:
                    raise
        self._join_on_host()
        return tiling.joined(self._in_turn(key, items), self._outputs)

    def _in_turn(self, key: str, pictures: Sequence[Picture]) -> list[Data]:
        convention = self._inputs[key].feeder.convention
        if convention.format.fit == "tile":
            grid = tiling.asked_grid(convention)
            self._progress.expect(sum(len(tiling.tiles_of(x, convention, grid)) for x in pictures))
            return [self._in_tiles(key, picture, grid) for picture in pictures]
        self._progress.expect(len(pictures))
        return [self._one(key, picture) for picture in pictures]

    def _join_on_host(self) -> None:
        self._log.targets = {}

    def together(self) -> tuple[Job, Sequence[Placement]]:
        """Each input's pictures as one batch, and the placements of the last."""
        batches = {}
        placements: list[Placement] = []
        for key, pictures in self.pictures.items():
            feeder = self._inputs[key].feeder
            if feeder.convention.format.fit == "tile":
                raise InputError("only `run` can tile, with one image input and with no state")
            placements = [place(picture.size, feeder.convention) for picture in pictures.items]
            batches[key] = feeder, pictures.items, placements
        return self._fed(batches), placements

    def _one(self, key: str, picture: Picture) -> Data:
        feeder = self._inputs[key].feeder
        placements = [place(picture.size, feeder.convention)]
        try:
            return self._once(
                self._fed({key: (feeder, [picture], placements)}), placements, [picture]
            )
        except (TooLarge, OutOfMemoryError) as error:
            return self._in_smaller_tiles(key, picture, error)

    def _in_tiles(self, key: str, picture: Picture, grid: Grid) -> Data:
        feeder = self._inputs[key].tile_feeder
        self._join_on_host()

        def run(tile: Picture, placement: Placement) -> Data:
            return self._once(self._fed({key: (feeder, [tile], [placement])}), [placement], [tile])

        return tiling.in_tiles(run, picture, feeder.convention, grid, self._outputs)

    def _in_smaller_tiles(self, key: str, picture: Picture, error: Exception) -> Data:
        convention = self._inputs[key].feeder.convention
        for grid in tiling.exact_grids(picture, convention, functools.partial(self._follow, key)):
            done, more = self._progress.done, len(tiling.tiles_of(picture, convention, grid)) - 1
            self._progress.expect(more)
            try:
                results = self._in_tiles(key, picture, grid)
            except (TooLarge, OutOfMemoryError):
                self._progress.total += self._progress.done - done - more
                continue
            except InputError:  # the outputs are no pictures
                break
            self._log.assumptions.append(
                f"the picture is too large for the device, so it runs in tiles of {grid.side} "
                f"pixels that overlap by {grid.overlap}, which give the same result"
            )
            return results
        raise error

    def _fed(
        self, batches: Mapping[str, tuple[Feeder, Sequence[Picture], Sequence[Placement]]]
    ) -> Job:
        data, before = dict(self._others), []
        for key, (feeder, pictures, placements) in batches.items():
            _check_batch(self._inputs[key].info.name, feeder, placements)
            conversion, tables = feeder(self._executor, pictures, placements)
            data |= tables
            before.append(conversion)
            self._log.assumptions += feeder.convention.assumptions
        counts = [len(pictures) for _, pictures, _ in batches.values()] or self._batches_of_arrays()
        several = max(counts, default=1) > 1
        after = [self._outputs[key].conversion(x, several) for key, x in self._packings.items()]
        return Job(data, self._job.carried, tuple(before), tuple(after))

    def _batches_of_arrays(self) -> list[int]:
        given = (x for key, x in self._others.items() if key in self._inputs)
        return [x.shape[0] for x in given if len(getattr(x, "shape", ())) == 4]

    def _once(
        self, job: Job, placements: Sequence[Placement], pictures: Sequence[Picture] | None = None
    ) -> Data:
        results = self._executor.run(job, self._log)
        for (key, packing), conversion in zip(self._packings.items(), job.after, strict=True):
            output = self._outputs[key]
            planes = {name: as_array(results.pop(x)) for name, x in conversion.results.items()}
            output.recall(conversion)
            self._note(output, planes.pop("stray", 0))
            results[key] = split = [
                Planes({name: plane[number] for name, plane in planes.items()})
                for number in range(len(planes["pixels"]))
            ]
            if self.only is not None and len(split) == len(placements):
                sources = pictures or self.pictures[self.only].items
                for each in zip(split, sources, placements, strict=True):
                    self._keep_alpha(self._inputs[self.only], output, packing, *each)
        if pictures is not None:
            self._progress.step()
        return results

    def _note(self, output: ImageOutput, stray: float) -> None:
        assert output.convention is not None
        self._log.assumptions += output.convention.assumptions
        if stray > _MOST_STRAY:
            low, high = output.convention.low, output.convention.high
            self._log.assumptions.append(
                f"{output.what} goes far outside {low:g}..{high:g}, or is not numbers, "
                "and is clipped; its range may be another"
            )

    def _keep_alpha(
        self,
        source: ImageInput,
        output: ImageOutput,
        packing: Packing,
        planes: Planes,
        picture: Picture,
        placement: Placement,
    ) -> None:
        """A result with the proportions and the colours of its input gets its transparency."""
        assert output.convention is not None
        alpha, count = picture.alpha, output.convention.count
        (height, width, _), (wide, high) = planes["pixels"].shape, placement.input_size
        has_room = packing.format is None or PACKED.get(packing.format, [None])[-1] is not None
        is_alike = count == source.feeder.convention.count < 4 and width * high == height * wide
        if alpha is not None and has_room and is_alike:
            enlarged = placement._enlarged((width, height))
            conversion, tables = source.alpha_feeder(self._executor, [alpha], [enlarged])
            (plane,) = self._executor.convert(conversion, tables, self._log).values()
            planes["alpha"] = plane[0]


def _check_batch(name: str, feeder: Feeder, placements: Sequence[Placement]) -> None:
    batch = feeder.convention.axes.batch
    if isinstance(batch, int) and batch != len(placements):
        raise InputError(
            f"input {name!r} takes {batch} pictures at once, but got {len(placements)}"
        )
    if len(sizes := {x.input_size for x in placements}) > 1:
        raise InputError(
            f"input {name!r} got pictures of the sizes {sorted(sizes)}, which make no batch; "
            "give its ImageFormat a size"
        )
