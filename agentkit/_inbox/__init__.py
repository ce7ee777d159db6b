"""Where staff decide, and where nothing waits for ever."""
