"""Networks that others trained, each with the table that maps its keys to ours."""
