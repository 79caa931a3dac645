"""The patterns review, vote, debate and plan are nodes whose children are ordinary tasks and graphs."""
