"""The server's database of jobs. A simulation's workspace holds one too, from which its result can be rebuilt."""
