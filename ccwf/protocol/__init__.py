"""What the server, sites, admins and job processes say to each other. It holds types and checks, and does no I/O."""
