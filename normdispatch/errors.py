"""The errors and the warning that normdispatch raises, and the wording that they share."""

STRIDE_FLAG = "FLAGS_use_stride_kernel"
CURE_FOR_VIEWS = "`normdispatch run your_script.py`, or nd.enable(), supplies the kernels that views need."

_LONGEST_REASON = 400


class DispatchWarning(RuntimeWarning):
    """A kernel or plugin was passed over. Results are still right, but may come more slowly."""


class KernelError(RuntimeError):
    """A kernel failed, and strict mode or the choice of backends forbids a fallback."""


class NoKernelError(KernelError):
    """None of the allowed backends can serve the call."""


class SyncError(OSError):
    """The ranks of a sync batch norm could not exchange their statistics.

    Paddle turns any error of a backward into a plain OSError, so `except OSError` catches it in both directions.
    """


class SettingError(ValueError):
    """A setting has a value that is not valid. One from a plugin reaches the user too, and does not skip the plugin."""


class ScriptError(ValueError):
    """The doctor cannot examine this script. The message says why."""


class UnallocatedTensorError(ValueError):
    """An input has a shape but no memory."""


def printable(text: object) -> str:
    """One bounded line without control characters, for text that comes from a plugin or a device."""
    line = " ".join(str(text).split())
    if len(line) > _LONGEST_REASON:
        line = line[:_LONGEST_REASON] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def describe_exception(error: BaseException) -> str:
    try:
        # Paddle may put a C++ stack before the cause, and to_static a Python one.
        message = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
        if message.startswith("In transformed code"):
            message = message.rpartition(f"{type(error).__name__}: ")[2]
    except Exception:
        message = ""
    return printable(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """Vendor runtimes report it under several exception types, so the text counts too."""
    text = describe_exception(error).lower()
    return isinstance(error, MemoryError) or any(
        phrase in text for phrase in ("out of memory", "out_of_memory", "resourceexhausted")
    )
