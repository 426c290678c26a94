"""`verify`: runs a call eagerly and compiled, and finds where the two part."""
