"""The headline metrics and the report page."""
