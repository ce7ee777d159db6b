"""An audit trail in declared state."""

from ._entries import append_entries, append_writes, bound_of
from ._middleware import REFUSES_MODEL_CALLS, AuditMiddleware, AuditState, entries_outside_a_run
from ._sink import JsonLinesSink
from ._table import audit_table

__all__ = [
    "REFUSES_MODEL_CALLS",
    "AuditMiddleware",
    "AuditState",
    "JsonLinesSink",
    "append_entries",
    "append_writes",
    "audit_table",
    "bound_of",
    "entries_outside_a_run",
]
