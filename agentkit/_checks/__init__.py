"""The checks that turn silent mistakes into `AgentConfigError`."""

from agentkit._checks._build_time import build_checked as build_checked
