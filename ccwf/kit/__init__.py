"""A participant's folder: how it is provisioned, opened and configured."""
