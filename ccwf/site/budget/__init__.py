"""A site's one budget of differential privacy, over all of its jobs.

account.py   the file budget/account.json, which has a charge for each private job, and reading it
keeper.py    the daemon's part: it reserves a job's whole cost at admission, and settles it when the job is over

The job process never touches the account. It pays for each private sum in the job's own journal of sums, before the sum
sees the data, and keeps the total within the cost in the signed order. So the reservation covers all that can leave,
and the journal shows afterwards how much of it did. Only that is spent: a job that fails on a wrong column name, here
or at another site, costs nothing.
"""
