"""The Paddle ops that language, vision and OCR models and their training need, each beside what it means in NumPy.

A row runs one kernel and no other, so that a fault has one name. The parent process reads this table too, so `paddle`
is an argument here and not an import.
"""

from normdispatch.diagnostics.primitive_table import (
    activations,
    arithmetic,
    copies,
    images,
    losses,
    norms,
    optimizers,
)
from normdispatch.diagnostics.primitive_table.row import EMPTY, ZERO_D
from normdispatch.dtypes import HALVES

ROWS = {
    row.name: row
    for topic in (arithmetic, activations, norms, images, copies, losses, optimizers)
    for row in topic.ROWS
}

# Only their forward is tried.
VARIANTS = {
    f"{row.name}, {variant}": row._replace(name=f"{row.name}, {variant}", gradients=None, variant=variant)
    for variant in (*HALVES, ZERO_D, EMPTY)
    for row in ROWS.values()
    if variant in HALVES or row.takes_any_shape
}
