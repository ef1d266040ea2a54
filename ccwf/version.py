"""The release of ccwf. It has a module of its own, so that no part of the engine needs to import the top package."""

__version__ = "0.2.0"
