"""A console that is given its commands: the prompt, the loop, tables, and text that is safe for a terminal."""
