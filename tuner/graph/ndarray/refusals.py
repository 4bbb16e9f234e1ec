"""The errors for what cannot be traced. Each names the call and the user's line."""

from typing import Any

from tuner.errors import ArgumentTypeError
from tuner.graph.ndarray.call_site import CallSite


class _Refusal(ArgumentTypeError):
    def __reduce__(self) -> tuple[Any, ...]:
        return ArgumentTypeError, self.args


class UnsupportedError(_Refusal):
    def __init__(
        self, call: str, advice: str = "write it with other functions, or call it outside", site: CallSite | None = None
    ) -> None:
        super().__init__(f"{call} cannot be traced ({site or CallSite.of_user()}); {advice}")


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works."""


class NoValuesError(_Refusal):
    """NumPy or Python asked for a tensor's values. They do not say for which call, so the user's source names it."""

    def __init__(self) -> None:
        super().__init__(
            "a traced tensor has no values yet, so it cannot become an array or a Python number. Use x.astype for a "
            "cast, np.take(array, x) for array[x], np.zeros for an array to assign to, and tuner.jit(model) to call a "
            "model"
        )
        self.site = CallSite.of_user()

    def located(self) -> UnsupportedError:
        return UnsupportedError(self.site.source or "a call", str(self), self.site)
