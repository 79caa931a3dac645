"""Score a workflow on labelled cases."""
