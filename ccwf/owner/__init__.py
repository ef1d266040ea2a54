"""`ccwf owner`: the console of whoever runs a site. It works on the site's own files, and needs no server or daemon."""
