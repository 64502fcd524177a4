"""Models that are healthy or broken in float16, to measure `diagnose` and `repair` by."""
