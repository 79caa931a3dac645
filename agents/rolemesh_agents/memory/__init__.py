"""This package holds an agent's memory across runs. It is imported only for roles that use memory."""
