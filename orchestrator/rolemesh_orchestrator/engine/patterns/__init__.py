"""Review, vote, debate and plan, built from tasks and graphs."""
