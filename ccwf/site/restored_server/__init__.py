"""What a site does about a server that was restored from a backup, and so has forgotten part of a job.

marks.py          notes how far each job has come, and refuses a view that goes back behind that
newest_models.py  tells the server of the models that it has forgotten (server/sites/catch_up.py asks), and keeps
                  them when the job is deleted
"""
