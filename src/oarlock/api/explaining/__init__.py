"""`explain`: times one call, and reports on it as text or as a page."""
