"""Starting Python for a job's code as a site says: in a sandbox, through a launcher, or in another environment."""
