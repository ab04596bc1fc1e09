"""Gives each of several nodes a host name, and an address on the loopback interface."""

import functools
import ipaddress
import os
import re
from collections.abc import Callable
from typing import Any

from . import node, scheduler

Function = Callable[..., Any]

_FIRST_ADDRESS = ipaddress.ip_address("127.1.0.1")


def own() -> str | None:
    """A lone node is this machine."""
    is_one_of_several = scheduler.active is not None and node.current().count > 1
    return node.current().name if is_one_of_several else None


def naming(original: Function) -> Function:
    return functools.wraps(original)(lambda: own() or original())


def naming_the_system(original: Function) -> Function:
    @functools.wraps(original)
    def uname() -> Any:
        found = original()
        if isinstance(found, os.uname_result):
            return os.uname_result((found[0], own() or found[1], *found[2:]))
        return found._replace(node=own() or found.node)

    return uname


def resolving(original: Function) -> Function:
    @functools.wraps(original)
    def resolve(host: Any, *args: Any, **kwargs: Any) -> Any:
        return original(_address_of(host) or host, *args, **kwargs)

    return resolve


def resolving_in_full(original: Function) -> Function:
    @functools.wraps(original)
    def resolve(host: Any) -> Any:
        return (host, [], [address]) if (address := _address_of(host)) else original(host)

    return resolve


def _address_of(host: object) -> str | None:
    match = re.fullmatch(r"node-([0-9]{1,4})", host) if own() and isinstance(host, str) else None
    return str(_FIRST_ADDRESS + int(match[1])) if match else None
