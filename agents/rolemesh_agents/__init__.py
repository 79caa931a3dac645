"""The role worker and the attempts that it runs."""
