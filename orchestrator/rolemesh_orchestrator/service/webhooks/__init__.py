"""This package delivers the webhook events that commits leave in each webhook's outbox."""
