"""The checks that turn silent mistakes into `AgentConfigError`. Start at `build_checked`."""
