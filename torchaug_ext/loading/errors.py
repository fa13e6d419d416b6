"""Carries exceptions from the code that loads a batch to the caller who receives it, and cancels loading."""

import threading
from collections.abc import Iterable, Iterator
from typing import NoReturn

from torchaug_ext import _compat

_thread_state = threading.local()


class CapturedError:
    """An exception of this process."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def reraise(self) -> NoReturn:
        """Raise and release the exception. Its traceback refers to this object, and that cycle would keep workers."""
        raise self._errors.pop()


class RemoteError:
    """The exception that is being handled, in a form that can be sent to another process."""

    def __init__(self) -> None:
        self._wrapper = _compat.ExceptionWrapper(where="in a Loader worker process")

    def reraise(self) -> None:
        """Raise an exception of the same type, whose message holds the original traceback."""
        try:
            self._wrapper.reraise()
        except Exception as error:
            error.__traceback__ = None  # torch's frame refers to the exception, which is a cycle too
            raise


class LoadingCancelled(BaseException):
    """Ends the batch of a thread whose loader has stopped."""


def set_cancellation_event(event: threading.Event) -> None:
    """Make this thread stop fetching samples once `event` is set."""
    _thread_state.cancellation_event = event


def iterate_until_cancelled[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, and raise `LoadingCancelled` if this thread's loader has stopped."""
    event = getattr(_thread_state, "cancellation_event", None)
    for item in items:
        if event and event.is_set():
            raise LoadingCancelled
        yield item
