"""The parts of the command benchmark."""
