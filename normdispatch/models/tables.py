"""Looking a library's class up in a table that describes its source."""

from normdispatch.models.rebinding import is_defined_in
from normdispatch.models.rule import Skip
from normdispatch.nn.class_swap import LayerClass


def full_name(cls: LayerClass) -> str:
    """The key of a table. Names let us know a library without importing it."""
    return f"{cls.__module__}.{cls.__qualname__}"


def foreign_forward(cls: LayerClass) -> Skip | None:
    """A table says nothing about a `forward` that is no longer the library's."""
    if is_defined_in(cls.forward, cls.__module__):
        return None
    return Skip(f"other code has replaced {cls.__name__}.forward, so its arithmetic may differ")
