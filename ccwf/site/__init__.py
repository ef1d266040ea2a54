"""A site's daemon, which decides which jobs run at the site, runs them, and hands out their models.

The rules by which it decides, and the checks against them, are in protocol/policy.py.
"""
