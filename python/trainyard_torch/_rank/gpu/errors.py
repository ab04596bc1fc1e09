"""The errors for what the simulated GPU cannot do, though a real one could."""

import functools

from .. import unsupported as general

_GPU = "trainyard's simulated GPU"

unsupported = functools.partial(general.unsupported, by=_GPU)
refusing = functools.partial(general.refusing, by=_GPU)


class UnsupportedAttribute(NotImplementedError, AttributeError):
    """`hasattr` gives False for it, so code that looks before it calls takes its other path."""


def missing(what: str) -> UnsupportedAttribute:
    return UnsupportedAttribute(*unsupported(what).args)
