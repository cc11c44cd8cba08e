"""The parts of the scale benchmark."""
