"""The reviewer's page and its API. Start at `router`."""
