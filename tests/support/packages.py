"""Packages that exist only as the metadata that an installer leaves."""


def install(directory, name, version, *fields):
    """Make `importlib.metadata` find the package wherever `directory` is on the import path."""
    info = directory / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(
        "\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields])
    )
