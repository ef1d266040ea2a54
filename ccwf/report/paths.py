"""The names of the files and folders in which a result lies."""

FILE_NAME = "result.json"
REPORT_NAME = "report.html"
TABLES = "report-tables"  # the folder with the CSV files of studies
LATEST = "server/latest"  # within a workspace: the models that were last read while its simulation ran
