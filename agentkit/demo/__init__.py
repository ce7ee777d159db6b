"""The `agentkit demo` command. Nothing in this package is public."""
