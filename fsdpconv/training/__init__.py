"""The way back into training: a result under the names that a trainer loads, with its optimizer's state."""
