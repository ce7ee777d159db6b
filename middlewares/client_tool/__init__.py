"""Tools that run in the browser."""

from ._definitions import Definition, read_definitions
from ._middleware import ClientToolMiddleware, browser_tool, declared_tool, reserve_backend_names

__all__ = [
    "ClientToolMiddleware",
    "Definition",
    "browser_tool",
    "declared_tool",
    "read_definitions",
    "reserve_backend_names",
]
