"""Which sessions we take, and what they are made with."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from anygpu.ort.capi.api import NAME
from anygpu.ort.interception import InterceptSettings

OURS, DML = NAME, "DmlExecutionProvider"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_AZURE = "AzureExecutionProvider"  # is in every wheel, and takes no node

# Programs pass one set of options to whichever provider they find, and DirectML ignores those of
# the CPU and CUDA. The last line is DirectML's own tuning, which changes no result.
_NOT_FOR_US = re.compile(
    r"arena_\w+|\w+_arena(_cfg)?|cudnn_\w+|gpu_\w+|trt_\w+|tunable_op_\w+|\w+_stream"
    r"|enable_cuda_graph|enable_skip_layer_norm_strict_mode|prefer_nhwc|use_tf32|sdpa_kernel"
    r"|fuse_conv_bias"
    r"|enable_graph_capture|enable_dynamic_graph_fusion|enable_cpu_sync_spinning"
)

Providers = dict[str, dict[str, str]]  # in order, each with its options


@dataclass(frozen=True)
class ProviderChoice:
    providers: Providers  # for ONNX Runtime
    aliases: Providers  # what the program asked for that ours stands in for

    def shown(self, names: list[str]) -> list[str]:
        """A session's real providers, as the program expects to read them."""
        return [alias for name in names for alias in (self.aliases if name == OURS else [name])]


def for_us(options: Mapping[str, str]) -> dict[str, str]:
    """Of those that a program gives DirectML."""
    return {name: x for name, x in options.items() if not _NOT_FOR_US.fullmatch(name)}


def choose(
    asked: Providers, installed: Collection[str], settings: InterceptSettings
) -> ProviderChoice | None:
    """None for a session that is not ours to take."""
    served = (DML, CUDA) if settings.all else (DML,)
    aliases = {name: options for name, options in asked.items() if name in (*served, OURS)}
    only_cpu = all(x in (CPU, _AZURE, *aliases) or x not in installed for x in asked)
    goes_first = settings.all and only_cpu
    if not aliases and not goes_first:
        return None

    ours = for_us(asked.get(DML, {})) | asked.get(OURS, {})
    providers = {OURS: ours} if goes_first else {}
    for name, options in asked.items():
        providers.update({OURS: ours} if name in aliases else {name: options})
    return ProviderChoice(providers, aliases)
