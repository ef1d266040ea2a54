"""Who is who, and what only two sites can read.

certificates.py has the lasting identities, credentials.py the keys of one job process, sealing.py the encryption
between two such processes, and roles.py what each admin may do.
"""
