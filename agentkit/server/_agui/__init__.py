"""The AG-UI route. Start at `router`, then `run`."""
