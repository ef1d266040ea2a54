"""Reading configuration files, such as job.yaml and settings.yaml, with errors that name the file and the line."""
