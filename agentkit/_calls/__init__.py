"""A tool call: its arguments, its record as the run sees it, and the gate on its tool."""
