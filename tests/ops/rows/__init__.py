"""A row for each function of `ops`: how to call it, a reference, and their inputs.

A row's name is the function's, with any variant after a space.
"""

from tests.ops.rows import elementwise, gradients, images, integers, layers, moving

ROWS = {
    name: row
    for family in (elementwise, gradients, images, integers, layers, moving)
    for name, row in family.ROWS.items()
}
