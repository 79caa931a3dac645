"""Ended runs outside Redis: where their copies lie, how they move, and how clients read them."""
