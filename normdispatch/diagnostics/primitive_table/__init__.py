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

ROWS = {
    row.name: row
    for topic in (arithmetic, activations, norms, images, copies, losses, optimizers)
    for row in topic.ROWS
}
