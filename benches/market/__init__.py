"""The marketplace example and its peer, for the benchmarks of sagas."""
