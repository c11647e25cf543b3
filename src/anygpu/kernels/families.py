"""All the built-in kernels. A warm start never imports them."""

from anygpu.kernels.attention import cooperative as _cooperative_attention
from anygpu.kernels.attention import fragment as _fragment_attention
from anygpu.kernels.attention import portable as _portable_attention
from anygpu.kernels.attention import split as _split_attention
from anygpu.kernels.coupling import coupling as _coupling
from anygpu.kernels.custom import launch as _custom
from anygpu.kernels.elementwise import elementwise as _elementwise
from anygpu.kernels.forest import forest as _forest
from anygpu.kernels.linear_attention import linear_attention as _linear_attention
from anygpu.kernels.matrix import cooperative as _cooperative_matrix
from anygpu.kernels.matrix import depthwise as _depthwise
from anygpu.kernels.matrix import dot as _dot
from anygpu.kernels.matrix import fragment as _fragment_matrix
from anygpu.kernels.matrix import scalar as _scalar_matrix
from anygpu.kernels.matrix import vector as _vector
from anygpu.kernels.matrix import vector_fragments as _vector_fragments
from anygpu.kernels.nucleus import nucleus as _nucleus
from anygpu.kernels.recurrent import recurrent as _recurrent
from anygpu.kernels.reduce import reduce as _reduce
from anygpu.kernels.resample import resample as _resample
from anygpu.kernels.rows import rows as _rows
from anygpu.kernels.rows import spread as _spread_rows
from anygpu.kernels.sample import sample as _sample
from anygpu.kernels.scan import scan as _scan
from anygpu.kernels.scatter import scatter as _scatter
from anygpu.kernels.sort import sort as _sort
from anygpu.kernels.suppress import suppress as _suppress
from anygpu.kernels.triangular import substitute as _substitute

# Importing a family registers it.
FAMILIES = (
    _cooperative_attention,
    _fragment_attention,
    _portable_attention,
    _split_attention,
    _coupling,
    _custom,
    _elementwise,
    _forest,
    _linear_attention,
    _cooperative_matrix,
    _depthwise,
    _dot,
    _fragment_matrix,
    _scalar_matrix,
    _vector,
    _vector_fragments,
    _nucleus,
    _recurrent,
    _reduce,
    _resample,
    _rows,
    _spread_rows,
    _sample,
    _scan,
    _scatter,
    _sort,
    _suppress,
    _substitute,
)
