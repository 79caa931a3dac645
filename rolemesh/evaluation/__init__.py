"""This package scores a workflow on labelled cases, for `rolemesh eval`."""
