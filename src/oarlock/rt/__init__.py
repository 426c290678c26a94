"""Native routines that all programs share."""
