"""The syntax of NVFlare's configuration files: JSON, HOCON and YAML, and the variables in them."""
