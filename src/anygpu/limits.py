"""The limits beyond which a model or a run is refused. Each lies well above real use."""

MOST_FILE_BYTES = 2**31 - 1  # Protocol Buffers' own; larger models keep their weights beside
MOST_NODES = 1_000_000  # once every call of a function has been replaced by its body
MOST_NESTING = 30  # subgraphs within subgraphs; a file can hold few more
MOST_CALL_DEPTH = 100  # functions that call functions
MOST_RANK = 32
MOST_NUMPY_RANK = 64  # operators add axes of their own on the way

# Far more than memory holds, since a value that is fused, like attention's scores, is never stored.
MOST_ELEMENTS = 2**42
MOST_HOST_ELEMENTS = 2**34  # NumPy stores or at least visits them all
MOST_TABLE_ELEMENTS = 2**28  # of what an operator computes from its settings, such as mel filters
MOST_PIXELS = 2**31  # of a picture once it is resized for a model
MOST_TARGETS = 1_000_000  # of an ensemble of trees
MOST_UNROLLED = 2**17  # steps or parts of one operator, each of which becomes nodes of its own

MOST_COUNTED_ITERATIONS = 10_000_000  # of a Loop, times those of the counted Loops around it
MOST_OPEN_ITERATIONS = 1_000_000  # of a Loop that a condition may end


def loop_refusal(loop: str, counted: bool) -> str:
    if not counted:
        return f"{loop} has not ended after {MOST_OPEN_ITERATIONS:,} iterations, which is the limit"
    limit = f"{MOST_COUNTED_ITERATIONS:,} iterations, those of the loops around it counted in"
    return f"{loop} would not end within the limit of {limit}"
