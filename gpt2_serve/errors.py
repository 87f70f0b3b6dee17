"""Every error that reaches a user, each with a stable code."""

import reprlib
from collections.abc import Sequence

QUOTE_LIMIT = 200
MOST_FAULTS = 20  # in one message
MOST_NAMES = 10  # of models, in one message

_brief = reprlib.Repr()  # reads only the start of a large value
_brief.maxstring = QUOTE_LIMIT
_brief.maxlevel = 3


def quote(value: object) -> str:
    """Shows a user's value in a message: escaped, on one line, and bounded."""
    text = _brief.repr(value)
    return text if len(text) <= QUOTE_LIMIT else text[: QUOTE_LIMIT - 3] + "..."


class ServeError(Exception):
    status = 500
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)  # both, so that it survives pickling
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


class StartupError(ServeError):
    """The settings, the model or the machine do not let the server start. The message is one line."""

    code = "startup_failed"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(" ".join(message.split()), param)


class InternalError(ServeError):
    def __init__(
        self, message: str = "The server failed. Its log has the cause.", param: str | None = None
    ) -> None:
        super().__init__(message, param)


class GenerationFailed(ServeError):
    code = "generation_failed"


class InvalidRequest(ServeError):
    status = 400
    code = "invalid_request"


class ContextLengthExceeded(InvalidRequest):
    code = "context_length_exceeded"


class LimitExceeded(InvalidRequest):
    code = "limit_exceeded"


class DeadEnd(InvalidRequest):
    """The request's options allow no next token."""

    code = "dead_end"


class Unauthorized(InvalidRequest):
    status = 401
    code = "invalid_api_key"


class OriginRefused(InvalidRequest):
    status = 403
    code = "origin_not_allowed"


class HostRefused(InvalidRequest):
    status = 403
    code = "host_not_allowed"


class NotFound(InvalidRequest):
    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class MethodNotAllowed(InvalidRequest):
    status = 405
    code = "method_not_allowed"


class SenderStalled(InvalidRequest):
    status = 408
    code = "request_timeout"


class Conflict(InvalidRequest):
    status = 409
    code = "conflict"


class BodyTooLarge(InvalidRequest):
    status = 413
    code = "body_too_large"


class HeadersTooLarge(InvalidRequest):
    status = 431
    code = "headers_too_large"


class Overloaded(ServeError):
    status = 429
    code = "overloaded"


class Unavailable(ServeError):
    status = 503
    code = "unavailable"


class ShuttingDown(Unavailable):
    code = "shutting_down"


class TimedOut(Unavailable):
    """A call passed its deadline."""


class ReplicaLost(Unavailable):
    """The replica died or broke while it held a call, which another may be able to finish."""


class ReplicaBroken(ReplicaLost):
    """The replica had broken before the call came, and is about to be replaced."""


class ModelChanged(Unavailable):
    """The replica has other weights than the caller was told of."""


class ModelUnavailable(Unavailable):
    """A model that loads on demand could not. The message names it."""

    code = "model_unavailable"


def joined(faults: Sequence[InvalidRequest]) -> InvalidRequest:
    """Returns one error that tells of all the faults. It has the first's code and param."""
    messages = list(dict.fromkeys(fault.message for fault in faults))
    if len(messages) > MOST_FAULTS:
        messages[MOST_FAULTS:] = ["There are more faults."]
    return type(faults[0])(" ".join(messages), faults[0].param)


def refuse(faults: Sequence[InvalidRequest]) -> None:
    if faults:
        raise joined(faults)


def device_failed(error: BaseException) -> bool:
    """Returns whether an error leaves the GPU unusable.

    Any CUDA error may, but for a lack of memory or a failed capture.
    """
    # From PyTorch, Triton and the BLAS, for NVIDIA's cards and for AMD's.
    signs = ("CUDA error", "[CUDA]", "CUBLAS_STATUS", "HIP error", "[HIP]", "HIPBLAS_STATUS")
    harmless = ("out of memory", "ALLOC_FAILED", "captur")
    message = str(error)
    return any(sign in message for sign in signs) and not any(sign in message for sign in harmless)


def over_limit(what: str, value: int, limit: int, param: str) -> LimitExceeded | None:
    return LimitExceeded(f"{what} is {value}, and the limit is {limit:d}.", param) if value > limit else None


def check_limit(what: str, value: int, limit: int, param: str) -> None:
    if fault := over_limit(what, value, limit, param):
        raise fault


def over_setting(what: str, value: int, settings: object, name: str, param: str) -> LimitExceeded | None:
    """As `over_limit`, for the limit in the setting `name`, which the message gives."""
    if value <= (limit := getattr(settings, name)):
        return None
    return LimitExceeded(f"{what} is {value}, and the limit is {limit:d} (the setting {name}).", param)


def check_setting(what: str, value: int, settings: object, name: str, param: str) -> None:
    if fault := over_setting(what, value, settings, name, param):
        raise fault


def bad_ids(ids: Sequence[int], vocab_size: int, param: str) -> InvalidRequest | None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            return InvalidRequest(
                f"{param} holds token id {quote(token)}, but ids run from 0 to {vocab_size - 1}.", param
            )
    return None


def check_ids(ids: Sequence[int], vocab_size: int, param: str) -> None:
    if fault := bad_ids(ids, vocab_size, param):
        raise fault


def served_name(asked: str, names: Sequence[str]) -> str:
    """Returns the name that is asked for, or else the first whose last part it is."""
    if asked in names:
        return asked
    for name in names:
        if asked == name.rpartition("/")[2]:
            return name
    some = " or ".join(names) if len(names) <= MOST_NAMES else "one that /v1/models lists"
    raise ModelNotFound(f"The model {quote(asked)} is not served here. Use {some}, or name none.", "model")


def too_long(param: str, index: int, text: str, count: int, limit: int) -> ContextLengthExceeded:
    return ContextLengthExceeded(
        f"The embedding model reads {limit} tokens, but {param}[{index}] has {count}: {quote(text)}. "
        "Shorten it, or set truncate to true.",
        param,
    )
