"""This package turns texts into vectors, for memory and the relevance guard."""
