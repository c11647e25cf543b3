"""A device whose driver builds the pipelines, and is given nothing to run."""

import anygpu
from anygpu.backends.base import Dispatch, Memory, Refusal
from anygpu.backends.idle import IdleBackend
from anygpu.backends.vulkan.adapter import adapters
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.cli.samples import parse_sizes
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.queue import Queue
from anygpu.session import samples

# The batch, a sequence's length and a picture's side, for the axes that a model leaves open.
_SIZES = [(1, 128, 224), (8, 384, 512), (1, 1, 1)]


class CompilingBackend(IdleBackend):
    """`used` has the pipelines that runs have come to, each with its kernel's name."""

    def __init__(self, real):
        super().__init__(real.info, real.capabilities)
        self.usage, self.statistics = real.usage, real.statistics
        self._real, self.used, self.refusals = real, {}, []

    def pipelines(self, shaders):
        built = self._real.pipelines(shaders)
        self.refusals += [x.reason for x in built if isinstance(x, Refusal)]
        return built

    def record(self, commands):
        self.used |= {x.pipeline: x.label for x in commands if isinstance(x, Dispatch)}
        return super().record(commands)


class _Weightless(Queue):
    def resident(self, weights):
        return dict.fromkeys(weights, self.backend.allocate(0, Memory.DEVICE))


class _Untested(Trust):
    """All results are zero here, so the meta-commands that Vulkan promises are taken to pass."""

    def fault(self, metacommand, variant=None):
        return "not tried" * metacommand.speculative


def opened():
    (adapter,) = adapters()
    backend = CompilingBackend(VulkanBackend(adapter))
    queue = _Weightless(backend)
    return anygpu.Device._of((queue, _Untested(queue))), backend


def _inputs(session, given, batch, length, side):
    def size_of(info, axis):
        size = info.shape[axis]
        if isinstance(size, int) or size in given:
            return size if isinstance(size, int) else given[size][0]
        is_picture = len(info.shape) == 4 and not isinstance(info.shape[3], int)
        if "total" in f"{size}" or "+" in f"{size}":  # a decoder's mask, over the past and the new
            return 2 * length
        return batch if axis == 0 else side if is_picture else length

    def shape_of(info):
        return given.get(info.name) or tuple(size_of(info, i) for i in range(len(info.shape or ())))

    return {x.name: samples.made_up(x, shape_of(x)) for x in session.inputs}


def rows_of(device, backend, model, precision, size_arguments=()):
    """One for each pipeline that the model dispatches, at those of the sizes that it takes."""
    backend.used.clear()
    session = anygpu.Session(model, device=device, precision=precision, fallback=False)
    given, refusals = parse_sizes(size_arguments, session.inputs), []
    for sizes in _SIZES:
        try:
            session.run(_inputs(session, given, *sizes))
        except anygpu.InputError as error:
            refusals.append(error)
    if len(refusals) == len(_SIZES):
        raise anygpu.InputError(f"{model}: {refusals[0]}. --size can give sizes that it takes")
    for pipeline, kernel in backend.used.items():
        spills, waves, _ = backend.usage(pipeline)
        row = {"model": model.name, "precision": precision, "kernel": kernel}
        yield row | {"spills": spills, "waves": waves}
