"""The parts of the Kafka benchmark."""
