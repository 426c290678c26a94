"""A folder that `oarlock run` puts on PYTHONPATH. Every module here would hide a user's."""
