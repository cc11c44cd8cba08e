"""The parts of `benches/run wide`."""
