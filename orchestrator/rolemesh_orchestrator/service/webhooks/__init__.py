"""Deliver the announcements that commits leave for each webhook."""
