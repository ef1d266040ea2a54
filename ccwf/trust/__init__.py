"""Who is who, and what only two sites can read: certificates and sealing."""
