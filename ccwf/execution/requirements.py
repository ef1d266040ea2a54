"""A job's `requires`: whether the Python that is to run its code has those packages. Nothing is ever installed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ..errors import Error, listing

MAX_LENGTH = 200  # characters of one requirement


def requirement_fault(text: str) -> str | None:
    """Why `text` cannot be an entry of `requires`, or None if it can."""
    if len(text) > MAX_LENGTH:
        return f"an entry of requires has at most {MAX_LENGTH} characters."
    try:
        requirement = Requirement(text)
        _applies(requirement, extra="")
    except (InvalidRequirement, UndefinedComparison, UndefinedEnvironmentName):
        return f'{text!r} is not a requirement as pip writes them. Write it as in requires: ["monai>=1.4,<2"].'
    if requirement.url:
        return f"{text!r} names an address, and nothing is installed. Name a version, as in {requirement.name}>=1.4."
    return None


def check_requirements(requires: Sequence[str]) -> None:
    """Raise an Error that names each requirement which this Python does not meet. It imports none of the packages."""
    requirements = (found for found in map(Requirement, requires) if _applies(found, extra=""))
    lacking = [(found, lack) for found in requirements if (lack := next(_lacks(found, set()), None))]
    if lacking:
        unmet = [f"{found} ({lack})" for found, lack in lacking]
        extras = [f"'{found}'" for found, _ in lacking if found.name == "ccwf" and found.extras]
        remedy = f". Run pip install {' '.join(extras)}" if extras else ""
        raise Error(f"the job requires {listing(unmet, len(unmet))}{remedy}")


def named_packages(requires: Sequence[str]) -> list[str]:
    """The packages that these requirements name for this Python, whatever their versions. Faulty ones are skipped."""
    names = []
    for text in requires:
        with suppress(InvalidRequirement, UndefinedComparison, UndefinedEnvironmentName):
            if len(text) <= MAX_LENGTH and _applies(requirement := Requirement(text), extra=""):
                names.append(str(canonicalize_name(requirement.name)))
    return list(dict.fromkeys(names))


def _lacks(requirement: Requirement, seen: set[tuple[str, str]]) -> Iterator[str]:
    """What is missing of a package and of those that its extras add. `seen` has the extras that were looked at."""
    try:
        package = distribution(requirement.name)
    except PackageNotFoundError:
        yield f"{requirement.name} is not installed"
        return
    if not _is_allowed(package.version, requirement):
        yield f"{requirement.name} {package.version} is installed"
    offered = set(map(canonicalize_name, package.metadata.get_all("Provides-Extra", [])))
    for extra in sorted(map(canonicalize_name, requirement.extras)):
        if extra not in offered:
            yield f"{requirement.name} {package.version} has no extra {extra!r}"
        elif (canonicalize_name(requirement.name), extra) not in seen:
            seen.add((canonicalize_name(requirement.name), extra))
            for added in map(Requirement, package.requires or ()):
                if _applies(added, extra) and not _applies(added, extra=""):
                    yield from _lacks(added, seen)


def _is_allowed(version: str, requirement: Requirement) -> bool:
    """A prerelease counts, as it does for pip once it is installed: vendors' GPU images often hold one."""
    try:
        return requirement.specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return not requirement.specifier


def _applies(requirement: Requirement, extra: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})
