"""The jobs. Each wires the layers below it together."""
