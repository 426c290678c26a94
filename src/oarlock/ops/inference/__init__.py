"""Infers the types of the results of a call of a Paddle op."""
