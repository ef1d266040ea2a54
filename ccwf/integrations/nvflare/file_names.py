"""The names of the files that configure a job in NVFlare's layout."""

SUFFIXES = (".json", ".conf", ".yml", ".yaml")  # in NVFlare's order of precedence
META_FILES = tuple(f"meta{suffix}" for suffix in SUFFIXES)
CONFIG_PREFIX = "config_fed_"  # followed by `server` or `client`, in the directory config/ of an app
