"""What `trainyard-run` says of a run: as text, as JSON and as a page."""
